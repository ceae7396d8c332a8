"""Our own statements on DBOS's tables, in PostgreSQL's dialect."""

import uuid
from contextlib import closing

import psycopg
import pytest

from builder_service.queue.builds import Submission
from builder_service.queue.client import Queue
from builder_service.queue.database import version_label
from service_core.options.build import BuildOptions

pytestmark = pytest.mark.fleet


def test_jobs_are_adopted_disowned_and_pruned(postgres):
    url = postgres.new_database(f"queue_{uuid.uuid4().hex}")
    submission = Submission(source="random:tiny-t5", revision="", name="a:b", options=BuildOptions(), priority=0)
    with closing(Queue(url)) as queue, psycopg.connect(url, autocommit=True) as database:
        queue.submit("a", submission)
        database.execute("UPDATE dbos.workflow_status SET application_version = NULL")
        queue.database.adopt_jobs()
        assert database.execute("SELECT application_version FROM dbos.workflow_status").fetchone() == (version_label(),)

        database.execute("UPDATE dbos.workflow_status SET status = 'PENDING', executor_id = 'one'")
        for worker, owner in (("other", "one"), ("one", "nobody")):
            queue.database.disown("a", worker)
            assert [status.executor_id for status in queue.running()] == [owner]

        database.execute("""INSERT INTO dbos.streams (workflow_uuid, key, value, "offset") VALUES ('a', 'k', '', 0)""")
        queue.cancel("a")
        database.execute("UPDATE dbos.workflow_status SET completed_at = completed_at - 60000")
        queue.prune(3600)
        assert queue.find("a")
        queue.prune(30)
        for table in ("dbos.workflow_status", "dbos.streams", "enginehouse_claims"):
            assert database.execute(f"SELECT count(*) FROM {table}").fetchone() == (0,)

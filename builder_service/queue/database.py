"""The queue's database: DBOS's tables and, beside them, ours for heartbeats and claims."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa
from dbos import DBOS
from dbos import error as dbos_errors

from service_core.errors import FailedPrecondition, InvalidArgument, ResourceExhausted, ServiceError, Unavailable
from service_core.store.files import locked

# The tables' format. Raising it keeps earlier releases from starting on the queue.
QUEUE_VERSION = 1
# A worker takes jobs up to its own version. Those of version 1 pass over options that they do not know; later ones
# refuse them. So a new option needs no new version.
JOB_VERSION = 2
APPLICATION = "enginehouse"
WORKFLOW = "build"
EVENTS = "events"
POLL_SECONDS = 0.1
_SCHEMA_LOCK = 0x656E67696E65

_tables = sa.MetaData()
_format = sa.Table("enginehouse_format", _tables, sa.Column("version", sa.Integer, primary_key=True))
_workers = sa.Table(
    "enginehouse_workers",
    _tables,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("beat", sa.BigInteger, nullable=False),
)
_claims = sa.Table(
    "enginehouse_claims",
    _tables,
    sa.Column("subject", sa.Text, primary_key=True),
    sa.Column("holder", sa.Text, nullable=False),
)


def version_label(job_version: int = JOB_VERSION) -> str:
    """DBOS's `application_version`. Its default follows the source text, and would strand builds at every upgrade."""
    return f"jobs-v{job_version}"


def queue_name(gpu: str | None) -> str:
    return f"builds-{gpu}" if gpu else "builds"


class Database:
    """Every call blocks."""

    def __init__(self, url: str) -> None:
        """Open the queue, and create it if need be."""
        logging.getLogger("dbos").setLevel(logging.WARNING)
        self.url = url
        address = _address(url)
        self._label = address.set(query={}).render_as_string(hide_password=True)
        sqlite = address.drivername == "sqlite"
        options = {"timeout": 30} if sqlite else {"connect_timeout": 10}
        self._engine = sa.create_engine(address, pool_pre_ping=True, connect_args=options)
        # DBOS has no call for what we change in these two. Its version is pinned.
        schema = None if sqlite else "dbos"
        columns = ("workflow_uuid", "status", "executor_id", "application_version")
        self._jobs = sa.table("workflow_status", *map(sa.column, columns), schema=schema)
        self._versions = sa.table(
            "application_versions", sa.column("version_name"), sa.column("version_timestamp"), schema=schema
        )
        with self.errors():
            if sqlite:
                with locked(Path(f"{address.database}.lock")):
                    self._prepare()
            else:
                self._prepare()

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            with self.driver_errors():
                yield
        except (dbos_errors.DBOSException, OSError) as error:
            raise self._explain(error) from error

    @contextmanager
    def driver_errors(self) -> Iterator[None]:
        """For use inside a workflow, where DBOS steers by its own exceptions."""
        try:
            yield
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            raise self._explain(getattr(error, "orig", error)) from error

    def beat(self, worker: str) -> None:
        with self._transaction() as connection:
            update = _workers.update().where(_workers.c.id == worker).values(beat=_workers.c.beat + 1)
            if not connection.execute(update).rowcount:
                connection.execute(_workers.insert().values(id=worker, beat=0))

    def beats(self) -> dict[str, int]:
        with self._transaction() as connection:
            return {row.id: row.beat for row in connection.execute(_workers.select())}

    def remove_workers(self, workers: list[str]) -> None:
        with self._transaction() as connection:
            connection.execute(_workers.delete().where(_workers.c.id.in_(workers)))

    def claim(self, subject: str, holder: str) -> str:
        """Take `subject` if nobody has it. Return who has it now."""
        while True:
            with self.errors(), suppress(sa.exc.IntegrityError), self._engine.begin() as connection:
                connection.execute(_claims.insert().values(subject=subject, holder=holder))
                return holder
            if other := self.holder(subject):
                return other

    def holder(self, subject: str) -> str | None:
        with self._transaction() as connection:
            holder: str | None = connection.scalar(sa.select(_claims.c.holder).where(_claims.c.subject == subject))
        return holder

    def subjects(self, holder: str) -> list[str]:
        with self._transaction() as connection:
            return list(connection.scalars(sa.select(_claims.c.subject).where(_claims.c.holder == holder)))

    def release(self, subject: str, holder: str) -> None:
        with self._transaction() as connection:
            connection.execute(_claims.delete().where(_claims.c.subject == subject, _claims.c.holder == holder))

    def remove_claims(self, subjects: list[str], holders: Sequence[str] = ()) -> None:
        with self._transaction() as connection:
            connection.execute(_claims.delete().where(_claims.c.subject.in_(subjects) | _claims.c.holder.in_(holders)))

    def disown(self, build_id: str, worker: str) -> None:
        """Make a running build look like a dead worker's."""
        job = self._jobs.c
        with self._transaction() as connection:
            own = (job.workflow_uuid == build_id, job.status == "PENDING", job.executor_id == worker)
            connection.execute(self._jobs.update().where(*own).values(executor_id="nobody"))

    def adopt_jobs(self) -> None:
        """DBOS gives a worker only the jobs of its own version, so relabel the waiting ones of earlier versions."""
        job = self._jobs.c
        earlier = job.application_version.in_([version_label(number) for number in range(1, JOB_VERSION)])
        waiting = (job.status == "ENQUEUED", earlier | job.application_version.is_(None))
        with self._transaction() as connection:
            connection.execute(self._jobs.update().where(*waiting).values(application_version=version_label()))

    def allow_rollback(self) -> None:
        """Mark our version as the oldest, so that a worker of 0.1 still gets its jobs after a rollback.

        Those jobs have no version label, and DBOS gives unlabelled jobs only to its latest version.
        """
        with self._transaction() as connection:
            own = self._versions.c.version_name == version_label()
            connection.execute(self._versions.update().where(own).values(version_timestamp=0))

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        with self.errors(), self._engine.begin() as connection:
            yield connection

    def _explain(self, error: Exception) -> ServiceError:
        cause = str(error).partition("\n")[0]
        if "disk is full" in cause:
            return ResourceExhausted("DISK_FULL", f"No room on the disk of {self._label}. Free some and try again.")
        return Unavailable("QUEUE_UNAVAILABLE", f"Cannot use the job queue {self._label}: {cause}")

    def _prepare(self) -> None:
        with self._engine.begin() as connection:
            if connection.dialect.name == "postgresql":
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
            _format.create(connection, checkfirst=True)
            found = connection.scalar(sa.select(sa.func.max(_format.c.version)))
            if found is None or found < QUEUE_VERSION:
                connection.execute(_format.delete())
                connection.execute(_format.insert().values(version=QUEUE_VERSION))
            elif found > QUEUE_VERSION:
                raise FailedPrecondition(
                    "FORMAT_TOO_NEW",
                    f"The job queue {self._label} has format version {found}, and this Enginehouse reads up to "
                    f"version {QUEUE_VERSION}. Upgrade Enginehouse.",
                )
            _tables.create_all(connection)
        DBOS.migrate(self.url)


def _address(url: str) -> sa.URL:
    if url.startswith("sqlite:///"):
        return sa.make_url(url)
    if url.startswith(("postgresql://", "postgres://")):
        with suppress(sa.exc.ArgumentError, ValueError):
            return sa.make_url(url).set(drivername="postgresql+psycopg")
    # The text may hold a password, so it is not repeated.
    raise InvalidArgument("INVALID_QUEUE", "--queue must look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE.")

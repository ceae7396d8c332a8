import os
import tempfile
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.builder.support import Builder
from tests.fleet.servers import BUCKET, CREDENTIALS, HOST, Postgres, Proxy, Seaweed


# Their folders are not pytest's: PostgreSQL's user must reach them, and a socket's path must be short.
@pytest.fixture(scope="session")
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(folder))
        yield server
        server.crash()


@pytest.fixture(scope="session")
def seaweed():
    with tempfile.TemporaryDirectory() as folder:
        server = Seaweed(Path(folder))
        try:
            server.wait_until_ready()
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="module")
def bucket_url(seaweed):
    """A bucket that this process and its children can reach."""
    variables = CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://{HOST}:{seaweed.port}", "NO_PROXY": HOST}
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        yield f"s3://{BUCKET}"


@pytest.fixture
def s3_url(bucket_url):
    """An unused prefix."""
    return f"{bucket_url}/{uuid.uuid4().hex}"


@pytest.fixture
def proxy(seaweed, bucket_url, monkeypatch):
    """Stands between the store and whatever opens it from now on."""
    with closing(Proxy(seaweed.port)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "4")  # so that a short outage outlasts the retries
        yield proxy


class Fleet:
    """Each process has a home of its own, as on a machine of its own."""

    def __init__(self, folder, stack, queue, store):
        self._folder, self._stack = folder, stack
        self.settings = {"queue": queue, "store": store, "takeover_seconds": 8}

    def api(self, **settings):
        return self._start("builder_service", worker=False, **settings)

    def worker(self, **settings):
        return self._start("builder_service.worker", **settings)

    def logs(self):
        return "".join(path.read_text() for path in self._folder.glob("*/log"))

    def _start(self, module, **settings):
        process = Builder(self._folder / uuid.uuid4().hex[:8], module, **self.settings | settings)
        self._stack.callback(process.kill)
        return process


@pytest.fixture
def fleet(postgres, s3_url, tmp_path):
    with ExitStack() as stack:
        yield Fleet(tmp_path / "fleet", stack, postgres.new_database(f"queue_{uuid.uuid4().hex}"), s3_url)

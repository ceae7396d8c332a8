import pytest

from tests.builder.support import Builder


@pytest.fixture(scope="package")
def builder(tmp_path_factory):
    """Apart from the session's, since these tests plant faults in it, block its queue and collect its garbage."""
    with Builder(tmp_path_factory.mktemp("builder") / "état 100%25?", metrics_listen="127.0.0.1:0") as builder:
        yield builder


@pytest.fixture
def client(builder):
    return builder.client

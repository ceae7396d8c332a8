import contextlib
import functools
import itertools

import pytest

from tests.runtime.support import runtime


@pytest.fixture(scope="session")
def artifacts(client):
    """Two artifacts without weights, `first` and `second`, which differ in their `max_seq_len`."""
    lengths = {"first": 2048, "second": 2000}
    jobs = {name: client.build("random:tiny-llama", name, max_seq_len=lengths[name], verify=False) for name in lengths}
    return {name: job.wait() for name, job in jobs.items()}


@pytest.fixture
def start(client, artifacts, tmp_path):
    """`start(**settings)` gives a runtime with the echo executor, for this test alone."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:
        begin = functools.partial(runtime, client.home / "store")
        yield lambda **settings: stack.enter_context(begin(tmp_path / str(next(numbers)), **settings))


@pytest.fixture(scope="session")
def echo(client, artifacts, tmp_path_factory):
    """A shared runtime with the echo executor, which serves `first`."""
    with runtime(client.home / "store", tmp_path_factory.mktemp("echo")) as echo:
        echo.load("first")
        yield echo

"""One builder and one runtime for the whole test session, and tiny models served on them."""

import itertools
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

import enginehouse

# Each served model holds a worker process, so the least recently used ones make way.
_MOST_SERVED = 8


@dataclass(frozen=True)
class Served:
    name: str
    folder: Path
    artifact: enginehouse.Artifact


def wait_until(condition, timeout=120, interval=0.05):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still false after {timeout} s: {condition}"
        time.sleep(interval)
    return value


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    """Has `.home`, `.builder_address`, `.runtime_address`, and the processes as `.builder` and `.runtime`."""
    with enginehouse.local(tmp_path_factory.mktemp("home"), runtime={"http_listen": "127.0.0.1:0"}) as client:
        yield client


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """`source(family, **config)` gives the folder of a tiny model. It is shared: do not change it."""
    from tests.support.tiny_models import tiny_model

    folders = {}

    def source(family, **config):
        key = repr((family, sorted(config.items())))
        if key not in folders:
            folders[key] = tiny_model(family, tmp_path_factory.mktemp(family), **config)
        return folders[key]

    return source


@pytest.fixture(scope="session")
def serve(client, source):
    """`serve(family, config={}, load={}, **build_options)` gives a `Served`. Equal calls share one model.

    Call it in each test, and use names of your own for adapters. Builds skip verification unless told otherwise.
    """
    numbers = itertools.count()
    built, loaded = {}, []

    def serve(family="llama", *, config=None, load=None, **options):
        options = {"dtype": "float32", "verify": False, **options}
        key = repr((family, config, load, sorted(options.items())))
        if key not in built:
            name, folder = f"{family}-{next(numbers)}", source(family, **(config or {}))
            built[key] = Served(name, folder, client.build(folder, name, **options).wait())
        served = built[key]
        if served.name in loaded:
            loaded.remove(served.name)
        else:
            client.load(served.name, **(load or {}))
        loaded.append(served.name)
        if len(loaded) > _MOST_SERVED:
            client.unload(loaded.pop(0))
        return served

    return serve

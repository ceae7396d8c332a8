"""No runtime that starts on a shared home misses an update that was lost there."""

from contextlib import ExitStack

import pytest

from runtime_service.updates.ledger import Entry, Ledger
from service_core.processes.scratch import own_folder

KEY = ("m", "m@first")


@pytest.fixture
def start(tmp_path):
    """Gives a runtime's ledger, whose `end` stands for the end of its process."""
    with ExitStack() as all_running:

        def start():
            running = all_running.enter_context(ExitStack())
            ledger = Ledger(tmp_path / "updates", running.enter_context(own_folder(tmp_path / "runtime")))
            ledger.end = running.close
            return ledger

        yield start


def update(ledger, version, tensor, key=KEY):
    ledger.write(entry := Entry(*key, version, frozenset({tensor})))
    ledger.entries[key] = entry


def lost(ledger):
    return {key: entry.tensors for key, entry in ledger.entries.items()}


def test_each_successor_knows_the_updates_of_all_that_ended(start):
    one, other, lagging = start(), start(), start()
    update(one, "1", "a")
    update(other, "2", "b")
    update(lagging, "3", "c", earlier := ("m", "m@earlier"))
    assert lost(start()) == {}
    for ledger in (one, other, lagging):
        ledger.end()
    first = start()
    assert lost(first) == {KEY: {"a", "b"}, earlier: {"c"}}
    # One successor's new weights are not the next one's.
    update(first, "4", "d")
    assert lost(start()) == {KEY: {"a", "b"}, earlier: {"c"}}


def test_a_load_clears_the_record_only_for_its_own_runtime_and_those_that_had_ended(start):
    crashed = start()
    update(crashed, "1", "a")
    crashed.end()
    loaded, other = start(), start()
    loaded.forget(KEY)
    loaded.end()
    assert lost(start()) == {}
    other.end()
    assert lost(start()) == {KEY: {"a"}}


def test_restarts_keep_the_latest_version_and_leave_no_more_files(start, tmp_path):
    for version in "123":
        ledger = start()
        update(ledger, version, "a")
        ledger.end()
    assert start().entries[KEY].version == "3"
    assert len(list(tmp_path.glob("updates/*.json"))) == 2

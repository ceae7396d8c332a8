import pytest

from model_executors.native.speculation.tuner import Tuner
from tests.native.conftest import device, oracle  # noqa: F401


@pytest.fixture
def untimed(monkeypatch):
    """`auto` goes by acceptance and its formula alone, and not by how busy the machine is."""
    monkeypatch.setattr(Tuner, "_time", lambda tuner, work, seconds: None)

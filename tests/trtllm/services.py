"""A builder and a runtime that have TensorRT-LLM, or its double, for the whole test session."""

import pytest

import enginehouse
from tests.trtllm import double


@pytest.fixture(scope="session")
def engine_client(tmp_path_factory):
    with double.installed():
        client = enginehouse.local(tmp_path_factory.mktemp("engine-home"))
    with client:
        yield client

import shutil

import pytest

from tests.chat.templates import TEMPLATES, add_marks
from tests.support.tiny_tokenizers import write_byte_level

# It opens the reasoning for the model, unless told not to.
_OPENS_REASONING = "{% if add_generation_prompt and enable_thinking is not false %}<think>\n{% endif %}"


@pytest.fixture(scope="session")
def agent_build(client, source, tmp_path_factory):
    folder = shutil.copytree(source("llama", max_position_embeddings=2048), tmp_path_factory.mktemp("agent") / "model")
    write_byte_level(folder, 280)
    add_marks(folder, TEMPLATES["hermes+think"] + _OPENS_REASONING)
    job = client.build(folder, "agent", dtype="float32", verify=False, max_seq_len=2048)
    job.wait()
    return job


@pytest.fixture(scope="module")
def agent(client, agent_build):
    """The name of a model with random weights, whose dialect is hermes+think."""
    client.load("agent", "agent", dialect="auto")
    yield "agent"
    client.unload("agent")

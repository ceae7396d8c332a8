import pytest

from tests.trtllm.engines import build


@pytest.fixture(autouse=True)
def patient_guides(monkeypatch):
    """The wait for a mask goes by the clock, so a busy machine would make a simple grammar look too complex."""
    monkeypatch.setattr("model_executors.trtllm.guiding._MOST_WAIT_SECONDS", 120)


@pytest.fixture(scope="package")
def plain(source, tmp_path_factory):
    """A float32 Llama, which has no fused attention."""
    return build(source("llama"), tmp_path_factory.mktemp("plain") / "artifact", max_batch_size=2, max_beam_width=2)


@pytest.fixture(scope="package")
def fused(source, tmp_path_factory):
    """A float16 Qwen3, which has paged prefill, with LoRA and prompt tables."""
    options = {"dtype": "float16", "max_batch_size": 8, "max_lora_rank": 4, "max_virtual_tokens": 4}
    return build(
        source("qwen3"), tmp_path_factory.mktemp("fused") / "artifact", lora_targets=["attn_q", "mlp_gate"], **options
    )


@pytest.fixture(scope="package")
def pair(source, tmp_path_factory):
    return build(source("t5"), tmp_path_factory.mktemp("pair") / "artifact", max_input_len=32, max_seq_len=100)

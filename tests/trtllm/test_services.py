"""From a source to a stream, through both services."""

import re

import pytest

import enginehouse
from tests.adapters.peft_models import make_lora
from tests.native.oracle import Oracle
from tests.support.tiny_models import reference_model
from tests.trtllm import double
from tests.trtllm.double import double_only

pytestmark = pytest.mark.slow

PROMPT = list(range(10, 30))


def streamed(client, name):
    return [token for delta in client.stream(name, PROMPT, max_tokens=8, temperature=0) for token in delta.token_ids]


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("t5", {}), pytest.param("llama", {"tp": 2}, marks=pytest.mark.slow)],
)
def test_build_publish_load_stream(engine_client, source, family, options):
    job = engine_client.build(source(family), "whole", dtype="float32", max_seq_len=128, max_input_len=100, **options)
    artifact = job.wait()
    assert (artifact.verification.kind, artifact.verification.backend) == ("compared", "trtllm")
    assert artifact.target.trtllm_version.startswith("1.2.")
    assert any(event.stage == "compile" and "[TRT-LLM]" in event.message for event in job.watch())
    model = engine_client.load("whole", allow_sleep=True)
    if family == "llama":
        assert engine_client.sleep("whole").asleep_in == "disk"
        with pytest.raises(enginehouse.Error, match="trtllm backend cannot update"):
            engine_client.update_weights("whole", reference_model(source(family)).state_dict())
    tokens = streamed(engine_client, "whole")
    engine_client.unload("whole")
    assert (model.backend, artifact.target.gpu in model.backend_reason) == ("trtllm", True)
    assert tokens == Oracle(reference_model(source(family))).tokens(PROMPT, 8)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoder_takes_its_adapter_merged(engine_client, source, tmp_path, family):
    tuned = make_lora(source(family), tmp_path).merge_and_unload()
    engine_client.build(source(family), "merged", dtype="float32", backend="trtllm", merge_lora=tmp_path).wait()
    engine_client.load("merged")
    tokens = streamed(engine_client, "merged")
    engine_client.unload("merged")
    assert tokens == Oracle(tuned).tokens(PROMPT, 8) != Oracle(reference_model(source(family))).tokens(PROMPT, 8)


@pytest.mark.parametrize(
    ("family", "options", "named"), [("t5", {"max_lora_rank": 4}, "LoRA"), ("blip2", {}, "prompt tables")]
)
def test_what_the_library_cannot_do_is_built_for_native(engine_client, source, family, options, named):
    assert engine_client.build(source(family), "fallback", verify=False, **options).wait().target is None
    with pytest.raises(enginehouse.Error, match=named):
        engine_client.build(source(family), "fallback", backend="trtllm", verify=False, **options).wait()


@double_only
def test_an_engine_that_does_not_fit_gives_way_to_native(engine_client, source):
    options = {"dtype": "float32", "max_seq_len": 64, "max_batch_size": 20_000, "verify": False}
    job = engine_client.build(source("llama"), "unfit", **options)
    artifact = job.wait()
    assert (artifact.target, [file.path for file in artifact.files if "engine" in file.path]) == (None, [])
    assert any(re.match("The backend is native: .*OutOfMemory", event.message) for event in job.watch())
    with pytest.raises(enginehouse.Error, match="OutOfMemory"):
        engine_client.build(source("llama"), "unfit", backend="trtllm", **options).wait()


@double_only
def test_on_a_full_gpu_and_on_another_kind_the_checkpoint_is_served_instead(source, tmp_path):
    with double.installed(free_mib=2000):
        client = enginehouse.local(tmp_path)
    with client:
        assert client.build(source("llama"), "unfit", dtype="float32", verify=False).wait().target
        assert re.match("trtllm could not load it: .*do not fit", client.load("unfit").backend_reason)
        client.unload("unfit")
        job = client.build(source("llama"), "verified", dtype="float32")
        assert job.wait().verification.backend == "native"
        assert any(re.match("The backend is native: .*do not fit", event.message) for event in job.watch())

    with double.installed(capability="8.9"):
        client = enginehouse.local(tmp_path)
    with client:
        with pytest.raises(enginehouse.Error, match=r"sm90.*sm89"):
            client.load("unfit", backend="trtllm")
        model = client.load("unfit")
        assert (model.backend, "sm90" in model.backend_reason) == ("native", True)
        assert streamed(client, "unfit") == Oracle(reference_model(source("llama"))).tokens(PROMPT, 8)


@double_only
def test_a_load_that_does_not_fit_gives_way_to_native(engine_client, source):
    engine_client.build(source("llama"), "whole", dtype="float32", max_seq_len=128, max_input_len=100).wait()
    assert engine_client.load("whole").backend == "trtllm"
    with pytest.raises(enginehouse.Error, match="kv_cache_tokens is 64"):
        engine_client.load("whole", backend="trtllm", kv_cache_tokens=64)
    model = engine_client.load("whole", kv_cache_tokens=64)
    tokens = streamed(engine_client, "whole")
    engine_client.unload("whole")
    assert model.backend == "native"
    assert re.match("trtllm could not load it: .*kv_cache_tokens is 64", model.backend_reason)
    assert tokens == Oracle(reference_model(source("llama"))).tokens(PROMPT, 8)


def test_a_build_waits_for_a_worker_with_its_gpu(engine_client, source):
    here = engine_client.build(source("llama"), "routed", verify=False).wait().target.gpu
    elsewhere = engine_client.build(source("llama"), "routed", verify=False, priority=9, engine={"gpu": "sm70"})
    assert engine_client.build(source("llama"), "routed", verify=False, engine={"gpu": here}).wait().target.gpu == here
    assert elsewhere.get().state == "queued"
    assert elsewhere.cancel().state == "cancelled"


@double_only
def test_without_the_library_an_explicit_build_fails_at_once(client, source):
    with pytest.raises(enginehouse.Error, match="pip install") as refusal:
        client.build(source("llama"), "explicit", backend="trtllm")
    assert refusal.value.reason == "TRTLLM_UNAVAILABLE"

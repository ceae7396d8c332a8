"""The gate passes right conversions, and stops wrong ones."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from builder_service.verify.comparison import compare
from builder_service.verify.gate import verify
from builder_service.verify.reference import Original, Reference
from builder_service.verify.reference_model import load_model
from builder_service.verify.samples import Sample, Subject
from builder_service.verify.text import verify_text
from service_core.store.load_sample import Probe
from tests.builder.support import build_failure, variant
from tests.convert.helpers import convert
from tests.convert.test_logits import CASES
from tests.support.marks import quick
from tests.support.tiny_models import FAMILIES, reference_model

DTYPES = ("float32", "float16", "bfloat16")
_MAIN_FAMILIES = ("llama", "gpt2", "t5")


def assert_passed(verification, dtype):
    assert (verification.kind, verification.backend) == ("compared", "native")
    assert verification.positions >= 32
    if dtype == "float32":
        assert verification.max_error < 1e-3
        assert verification.top1_agreement == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_right_build_passes(client, source, dtype):
    assert_passed(client.build(source("llama"), "llama", dtype=dtype).wait().verification, dtype)


def verified(folder, artifact, dtype):
    conversion = convert(folder, artifact, dtype=dtype)
    references = conversion.source.text_references
    subject = Subject(folder=artifact, backend="native", limits=conversion.limits, device="cpu")
    return verify(subject, Original(folder, None, references.pretrained), None, print), references


@pytest.mark.parametrize("case", quick(list(dict.fromkeys([*FAMILIES, *CASES])), "gpt2", "t5"))
def test_every_family_and_variant_passes_in_float32(source, tmp_path, case):
    family, config = CASES.get(case, (case, {}))
    verification, references = verified(source(family, **config), tmp_path / "artifact", "float32")
    assert_passed(verification, "float32")
    assert verify_text(tmp_path / "artifact", references)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", quick(FAMILIES, "gpt2", "t5"))
def test_every_family_passes_in_16_bits(source, tmp_path, family, dtype):
    assert_passed(verified(source(family), tmp_path / "artifact", dtype)[0], dtype)


# The least that two tensors differ by in these models.
_BIASES = ["layers.1.attention.o_proj.bias", "layers.1.mlp.down_proj.bias"]


@pytest.mark.parametrize(
    ("family", "pair", "dtype"),
    [
        ("llama", ["layers.0.attention.k_proj.weight", "layers.0.attention.v_proj.weight"], "float32"),
        ("gpt2", _BIASES, "float32"),
        # Its float32 conversion is what shows the fault, as for any 16-bit build of this size.
        ("gpt2", _BIASES, "bfloat16"),
        pytest.param("gpt2", _BIASES, "float16", marks=pytest.mark.slow),
    ],
)
def test_two_swapped_tensors_publish_nothing(client, source, tmp_path, family, pair, dtype):
    error = build_failure(client, variant(source(family), tmp_path / "model", swap=pair), "swapped", dtype=dtype)
    assert error.reason == "VERIFICATION_FAILED"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_fault_in_one_dtype_alone_is_caught(client, source, tmp_path, dtype):
    pair = ["layers.0.cross_attention.q_proj.weight", "layers.1.cross_attention.q_proj.weight"]
    error = build_failure(client, variant(source("t5"), tmp_path / "model", swap=pair, dtype=dtype), "x", dtype=dtype)
    assert "The artifact does not match" in str(error)


@pytest.mark.parametrize(("rows", "phase"), [(slice(0, 3), "prefill"), (slice(3, 5), "cached decoding")])
def test_a_fault_in_one_phase_alone_is_caught(source, rows, phase):
    reference = Reference(Original(source("llama"), None), in_float32=True, long_rope=False)
    logits = reference_model(source("llama"))(torch.tensor([[5, 17, 200, 33, 8]])).logits[0].detach()
    sample = Sample(probe=Probe(prompt=[5, 17, 200]), generated=[33, 8, 9], logits=logits)
    assert compare([sample], reference).mismatch("native", "float32") is None
    logits[rows] *= 1.01
    assert phase in compare([sample], reference).mismatch("native", "float32")


def test_float16_overflow_suggests_bfloat16(client, source, tmp_path):
    folder = variant(source("llama"), tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    # Every weight fits float16, and the activations do not.
    for part in ("up_proj", "down_proj"):
        tensors[f"model.layers.0.mlp.{part}.weight"] *= 1000
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    error = build_failure(client, folder, "large", dtype="float16")
    assert error.reason == "NON_FINITE_LOGITS"
    assert "bfloat16" in str(error)
    assert client.build(folder, "large", dtype="bfloat16").wait().verification.kind == "compared"


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_large_reference_computes_in_float32_from_its_stored_weights(source, tmp_path, family):
    reference_model(source(family), torch.bfloat16).save_pretrained(tmp_path)
    ids = [5, 17, 200, 33]
    sample = Sample(
        probe=Probe(prompt=ids, source=ids if family == "t5" else None), generated=[1], logits=torch.empty(4)
    )
    inputs = {"decoder_input_ids": torch.tensor([ids])} if family == "t5" else {}
    expected = reference_model(tmp_path)(torch.tensor([ids]), **inputs).logits[0]
    reference = Reference(Original(tmp_path, None), in_float32=False, long_rope=False)
    torch.testing.assert_close(reference.logits(sample, torch.float32), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", _MAIN_FAMILIES)
def test_a_forked_build_verifies_on_the_gpu(client, source, family, dtype):
    assert client.build(source(family), family, dtype=dtype, backend="native").wait().verification.kind == "compared"


def test_the_smallest_limits_can_be_verified(client, source):
    artifact = client.build(source("llama"), "small", max_batch_size=1, max_seq_len=4).wait()
    assert artifact.verification.kind == "compared"


def test_quantization_loss_is_reported_and_can_be_bounded(client, source):
    loss = client.build(source("llama"), "int4", quantization="int4").wait().verification.loss
    assert 0 < client.build(source("llama"), "int8", quantization="INT8").wait().verification.loss < loss / 10
    error = build_failure(client, source("llama"), "bounded", quantization="int4", max_loss=loss / 2)
    assert error.reason == "LOSS_TOO_HIGH"
    assert client.build(source("llama"), "bounded", quantization="int4", max_loss=loss * 2).wait()


def test_random_weights_get_a_smoke_test(client):
    artifact = client.build("random:tiny-t5").wait()
    assert (artifact.name, artifact.verification.kind, artifact.verification.loss) == ("tiny-t5", "smoke", None)
    assert build_failure(client, "random:tiny-t5", "bounded", max_loss=1).reason == "LOSS_UNKNOWN"


def _verify_command(builder, *arguments):
    command = [sys.executable, "-m", "builder_service.verify", "--home", builder.home, "--json", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, json.loads(done.stdout)


def test_the_command_names_a_missing_artifact(builder):
    code, report = _verify_command(builder, "absent")
    assert (code, report["error"]["reason"]) == (1, "ARTIFACT_NOT_FOUND")


@pytest.mark.slow
def test_the_command_gives_the_tokens_of_transformers(builder, client, source):
    import transformers

    folder, prompt = source("llama"), "Well, hello"
    client.build(folder, "checked").wait()
    code, report = _verify_command(builder, "checked", "--prompt", prompt, "--max-tokens", "5")

    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder).encode(prompt)])
    expected = reference_model(folder).generate(ids, max_new_tokens=5, do_sample=False, eos_token_id=None)
    assert (code, report["passed"]) == (0, True)
    assert [answer["token_ids"] for answer in report["prompts"]] == [expected[0, -5:].tolist()]


@pytest.mark.slow
def test_the_command_fails_a_wrong_artifact_and_a_changed_source(builder, client, source, tmp_path):
    folder = variant(
        source("llama"), tmp_path / "model", swap=["layers.0.mlp.gate_proj.weight", "layers.0.mlp.up_proj.weight"]
    )
    client.build(folder, "wrong", verify=False).wait()
    code, report = _verify_command(builder, "wrong")
    assert (code, report["passed"]) == (1, False)
    assert any(answer["first_difference"] is not None for answer in report["prompts"])

    (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")
    assert _verify_command(builder, "wrong")[1]["error"]["reason"] == "SOURCE_CHANGED"


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-t5/t5-small", "google/flan-t5-small"],
)
def test_real_models_pass_in_bfloat16(client, model):
    artifact = client.build(model, dtype="bf16").wait()
    assert artifact.verification.kind == "compared"
    assert len(artifact.source.revision) == 40
    again = client.build(model, "again", dtype="bf16", revision=artifact.source.revision)
    assert (again.wait().digest, again.get().cached) == (artifact.digest, True)


def test_the_reference_takes_no_kernels_from_the_hub(source, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    assert not getattr(load_model(source("llama"), None, torch.float32, False), "use_kernels", False)

"""Checkpoints from the formats' own libraries give those libraries' logits."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from builder_service.convert import plan_conversion
from builder_service.sources.quantized import layouts
from builder_service.verify import gate
from builder_service.verify.reference import Original
from builder_service.verify.reference_model import load_model
from builder_service.verify.samples import Subject
from model_executors.native.model import load_transformer
from model_executors.native.model.group import Group
from model_formats.spec.weight_formats import Packed
from service_core.errors import FailedPrecondition
from service_core.options.build import BuildOptions
from tests.adapters.peft_models import GREEDY, assert_matches, make_lora
from tests.convert.helpers import edit_json, edit_weights
from tests.model.running import all_logits
from tests.quantized.samples import IDS, SAMPLES, VOCABULARY, converted, error, library_logits, logits, sample
from tests.support.marks import quick

CPU = torch.device("cpu")
NAMES = sorted(path.name for path in SAMPLES.iterdir())
# These libraries computed in 16 bits, or expanded the weights to them.
TOLERANCES = {"gptq": 4e-3, "awq": 4e-3}
ON_EXPERTS = {"target_modules": ["o_proj"], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
# transformers expands this one, and then rounds no inputs.
WEIGHT_ONLY = ("fp8-block",)


def size(folder):
    return sum(tensor.nbytes for path in folder.glob("*.safetensors") for tensor in load_file(path).values())


@pytest.mark.parametrize("name", quick(NAMES, "ct-fp8-block", "ct-nvfp4", "gptq-4-act-order", "awq", "modelopt-awq"))
def test_the_librarys_logits_from_an_artifact_of_the_sources_size(name, tmp_path):
    folder = sample(name, tmp_path / "source")
    conversion = converted(folder, tmp_path, weight_only=name in WEIGHT_ONLY)
    tolerance = TOLERANCES.get(name.partition("-")[0], 1e-5)
    assert error(logits(tmp_path), library_logits(name)) < tolerance
    if name.startswith("bnb"):
        assert any("expanded to floats" in note for note in conversion.notes)
    else:
        own = plan_conversion(folder, BuildOptions())
        own.write(tmp_path / "own")
        assert not any("expanded" in note for note in own.notes)
        # TensorRT-LLM's form stores a tied head again.
        head = own.tensors[""]["head.weight"].nbytes * (tmp_path / "own/checkpoint/config.json").exists()
        assert size(tmp_path / "own/checkpoint") - head < 1.1 * size(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("qnemo")])
@torch.no_grad()
def test_the_reference_expands_to_the_same_model(name, tmp_path):
    folder = sample(name, tmp_path / "source")
    expected = load_model(folder, None, torch.float32, False)(torch.tensor([IDS])).logits[0]
    converted(folder, tmp_path / "packed", weight_only=True)
    assert error(logits(tmp_path / "packed"), expected) < 1e-5
    # As in release 0.1, "none" keeps dense static FP8, which rounds its inputs too.
    kept = name in ("ct-fp8-static", "modelopt-fp8")
    assert converted(folder, tmp_path / "floats", quantization="none").spec.decoder.quantized == kept
    assert kept or error(logits(tmp_path / "floats"), expected) < 1e-5


class Ranks(Group):
    """Threads that sum as ranks do."""

    def __init__(self, rank, parts, barrier):
        self.rank, self.size, self._parts, self._barrier = rank, len(parts), parts, barrier

    def sum(self, x):
        self._parts[self.rank] = x
        self._barrier.wait()
        total = sum(self._parts)
        self._barrier.wait()
        return total


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gptq-4-act-order", "gptq-experts", "gptq-mixed", "ct-nvfp4", "ct-fp8-experts", "fp8-block", "qnemo-awq"]
)
def test_four_ranks_that_cut_through_groups_equal_one(name, tmp_path):
    converted(sample(name, tmp_path / "source"), tmp_path, weight_only=name == "fp8-block", tp=4)
    parts, barrier = [None] * 4, threading.Barrier(4, timeout=60)

    def run(rank):
        model = load_transformer(tmp_path / "checkpoint", CPU, max_positions=64, group=Ranks(rank, parts, barrier))
        model.logits = model.logits if rank == 0 else lambda hidden: hidden
        return all_logits(model, [IDS])[0][:, :VOCABULARY]

    with ThreadPoolExecutor(4) as pool:
        together, *_ = pool.map(run, range(4))
    assert error(together, logits(tmp_path)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq-mixed", "ct-fp8-dynamic"])
def test_transformers_own_modules_take_packed_weights(name, tmp_path):
    folder = sample(name, tmp_path / "source")
    conversion = converted(folder, tmp_path, implementation="transformers")
    assert any(isinstance(format, Packed) for format in conversion.spec.decoder.weight_formats)
    assert error(logits(tmp_path), library_logits(name)) < TOLERANCES.get(name.partition("-")[0], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq-4-act-order", "ct-fp8-static"])
def test_a_build_is_compared_and_serves(name, client, tmp_path):
    verification = client.build(sample(name, tmp_path / "source"), name, dtype="float32").wait().verification
    assert verification.kind == "compared"
    assert "matches transformers in float32" in verification.reason
    assert (verification.loss > 1e-6) == ("fp8" in name)
    client.load(name)
    result = client.generate(name, IDS, max_tokens=1, context_logits=True)
    client.unload(name)
    assert error(torch.tensor(result.context_logits), library_logits(name)) < TOLERANCES["gptq"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings"), [("modelopt-awq", {}), ("gptq-experts", ON_EXPERTS)])
def test_an_adapter_on_packed_weights_on_two_ranks(name, settings, client, tmp_path):
    folder, floats = sample(name, tmp_path / "source"), tmp_path / "floats"
    load_model(folder, None, torch.float32, False).save_pretrained(floats)
    expected = make_lora(floats, tmp_path / "lora", **settings)
    client.build(folder, "packed-lora", dtype="float32", max_lora_rank=8, lora_targets=["all"], verify=False).wait()
    client.load("packed-lora", ranks=2, device="cpu")
    client.put_lora("packed-lora", "tuned", tmp_path / "lora")
    result = client.generate("packed-lora", IDS, lora="tuned", **GREEDY)
    client.unload("packed-lora", adapters="drop")
    assert_matches(result, expected, IDS)


@torch.no_grad()
def test_what_earlier_releases_of_the_libraries_wrote(tmp_path):
    """llm-compressor's `actorder: group`; and AutoGPTQ's own config file, and its biases of zeros."""
    ordered, old = sample("ct-w4a16", tmp_path / "ordered"), sample("gptq-8-v2", tmp_path / "old")
    down = "model.layers.0.mlp.down_proj"
    index = (torch.arange(128) * 37 % 128 // 32).int()
    edit_weights(ordered, lambda tensors: tensors.update({f"{down}.weight_g_idx": index}))
    converted(ordered, tmp_path / "a")
    expected = load_model(ordered, None, torch.float32, False)(torch.tensor([IDS])).logits[0]
    assert error(logits(tmp_path / "a"), expected) < 1e-5 < error(expected, library_logits("ct-w4a16"))

    edit_json(old / "config.json", "quantization_config")
    edit_weights(old, lambda tensors: tensors.update({f"{down}.bias": torch.zeros(64)}))
    converted(old, tmp_path / "b")
    assert error(logits(tmp_path / "b"), library_logits("gptq-8-v2")) < TOLERANCES["gptq"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("gptq-experts", "float16"), ("ct-mixed", "bfloat16")])
def test_verification_holds_packed_weights_to_the_dtypes_tolerance(name, dtype, tmp_path):
    folder = sample(name, tmp_path / "source")

    def verified():
        conversion = plan_conversion(folder, BuildOptions(dtype=dtype, max_seq_len=64))
        conversion.write(tmp_path / "artifact")
        subject = Subject(folder=tmp_path / "artifact", backend="native", limits=conversion.limits)
        return gate.verify(subject, Original(folder, None), None, lambda line: None)

    assert f"matches transformers in {dtype}" in verified().reason
    # A converter that takes a byte's halves in the wrong order.
    read = layouts._bytes
    wrong = mock.patch.object(layouts, "_bytes", lambda words: read(words) >> 4 | read(words) << 4)
    with wrong, pytest.raises(FailedPrecondition, match="does not match the source model"):
        verified()


@pytest.mark.slow
@torch.no_grad()
def test_an_adapter_is_merged_into_the_expanded_weights(tmp_path):
    folder = sample("awq", tmp_path / "source")
    load_model(folder, None, torch.float32, False).save_pretrained(tmp_path / "floats")
    expected = make_lora(tmp_path / "floats", tmp_path / "lora")(torch.tensor([IDS])).logits[0]
    converted(folder, tmp_path / "merged", merge_lora=str(tmp_path / "lora"))
    assert error(logits(tmp_path / "merged"), expected) < 1e-5

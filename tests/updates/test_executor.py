"""An updated model computes what the trainer does, and bit for bit what a build of its weights does."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from builder_service.sources.random import SHAPES
from enginehouse.state_dicts import safetensors
from model_executors.commands import CommitWeights, StageArtifact, StageTensors
from model_executors.native.model import load_transformer
from model_executors.native.model.parts import Parts
from model_executors.native.updates import weights
from model_executors.native.updates.borrowed import require_room
from model_executors.protocol import Decoding, Request
from model_formats.checkpoint.reader import open_stack
from model_formats.checkpoint.spec_file import read_stack_spec
from model_formats.checkpoint.writer import write_stack
from model_formats.tensor_files import LazyTensor
from service_core.errors import ServiceError
from tests.formats import nemo_writer as nemo
from tests.model.running import all_logits
from tests.native.driving import Driver
from tests.quantized.samples import sample
from tests.support.marks import quick
from tests.support.tiny_models import reference_model
from tests.updates.support import TOKENS, Running, take, trainers_logits

NEEDS_5 = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="needs transformers 5")
# Between them they have every kind of block, and every tensor that is derived from a stored one.
FAMILIES = ["llama", "t5", "gpt2", "gpt-oss", "deepseek-v3", "qwen3-next", "nemotron-h", "gemma4", "bart"]


def assert_trainers(running, model):
    torch.testing.assert_close(running.logits(), trainers_logits(model), atol=2e-4, rtol=0)


@pytest.fixture(params=["replacing", "overwriting"])
def either_way(request, monkeypatch):
    """The CPU replaces a matrix's packed form. A GPU overwrites it, which these small ones allow here too."""
    if request.param == "overwriting":
        plain = Parts.__init__
        monkeypatch.setattr(Parts, "__init__", lambda self, device: plain(self, torch.device("cuda")))


@pytest.mark.parametrize("family", quick(FAMILIES, "llama"))
def test_all_tensors(family, source, tmp_path):
    running, trained = Running(source(family), tmp_path), reference_model(source(family, seed=1))
    # That one is a constant, and no trainer changes it.
    if family == "gemma4":
        take(trained, reference_model(source(family)), "layer_scalar")
    running.update(trained.state_dict())
    assert_trainers(running, trained)


@NEEDS_5
@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_modules_of_transformers(family, source, tmp_path):
    running = Running(source(family), tmp_path, implementation="transformers")
    model, other = reference_model(source(family, seed=1)), reference_model(source(family))
    running.update(model.state_dict())
    assert_trainers(running, model)
    running.update(take(model, other, "0.self_attn.k_proj", "1.input_layernorm"))
    assert_trainers(running, model)


def test_some_tensors_of_one_product_after_others(source, tmp_path, either_way):
    running, model = Running(source("qwen2"), tmp_path), reference_model(source("qwen2"))
    for seed, words in [
        (1, ["q_proj.weight"]),
        (1, ["v_proj.bias", "up_proj"]),
        (2, ["k_proj", "embed"]),
        (2, ["norm"]),
    ]:
        running.update(take(model, reference_model(source("qwen2", seed=seed)), *words))
        assert_trainers(running, model)


@pytest.mark.slow
def test_some_experts_under_the_names_of_the_files(source, tmp_path):
    running = Running(source("mixtral"), tmp_path)
    old, new = (load_file(source("mixtral", **seed) / "model.safetensors") for seed in ({}, {"seed": 1}))
    for word in ("experts.1.w1", "experts.2."):
        running.update(chosen := {name: tensor for name, tensor in new.items() if word in name})
        old |= chosen
    (mixed := tmp_path / "mixed").mkdir()
    (mixed / "config.json").write_bytes((source("mixtral") / "config.json").read_bytes())
    torch.save(old, mixed / "pytorch_model.bin")
    assert_trainers(running, reference_model(mixed))


@pytest.mark.parametrize(
    "options",
    quick(["fp8-dynamic", "int8", "int4", "bfloat16"], "fp8-dynamic"),
)
def test_rounding_is_the_builds(options, source, tmp_path, either_way):
    options = {"dtype": options} if options == "bfloat16" else {"quantization": options}
    running, built = (Running(source("llama", **seed), tmp_path, **options) for seed in ({}, {"seed": 1}))
    state = reference_model(source("llama", seed=1)).state_dict()
    running.update({name: tensor for name, tensor in state.items() if "q_proj" in name})
    running.update({name: tensor for name, tensor in state.items() if "q_proj" not in name})
    assert torch.equal(running.logits(), built.logits())


@pytest.mark.slow
def test_matrices_that_the_cpu_repacks(source, tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "tie_word_embeddings": True}
    running = Running(source("llama", **wide), tmp_path)
    # Values of 16 bits are held in another form than others.
    for dtype in (torch.bfloat16, torch.float32):
        trained = reference_model(source("llama", seed=1, **wide), dtype).float()
        running.update(trained.state_dict())
        torch.testing.assert_close(running.logits(), trainers_logits(trained), atol=2e-3, rtol=0)


@pytest.mark.slow
def test_static_fp8_keeps_its_input_scales(source, tmp_path, either_way):
    running, built = (Running(source("llama", **seed), tmp_path, quantization="fp8") for seed in ({}, {"seed": 1}))
    scales = {name: one for name, one in open_stack(running.folder / "checkpoint").items() if "input_scale" in name}
    checkpoint = built.folder / "checkpoint"
    write_stack(checkpoint, read_stack_spec(checkpoint), open_stack(checkpoint) | scales)

    expected = all_logits(load_transformer(checkpoint, torch.device("cpu"), max_positions=64), TOKENS)[0]
    state = reference_model(source("llama", seed=1)).state_dict()
    running.update(state)
    assert torch.equal(running.logits(), expected)
    # One matrix of a product takes the scale that the others have.
    running.update({name: tensor for name, tensor in state.items() if "k_proj" in name})
    assert torch.equal(running.logits(), expected)


@pytest.mark.slow
def test_megatron_names(source, tmp_path):
    running = Running(source("llama"), tmp_path)
    plan, tensors = nemo.converted(source("llama", seed=1))
    running.update({f"module.{name}": one for name, one in nemo.megatron_state(plan.spec.decoder, tensors).items()})
    assert_trainers(running, reference_model(source("llama", seed=1)))


@pytest.mark.slow
def test_a_tied_head(source, tmp_path, either_way):
    running = Running(source("llama", tie_word_embeddings=True), tmp_path)
    model = reference_model(source("llama", tie_word_embeddings=True))
    running.update(take(model, reference_model(source("llama", seed=1)), "embed_tokens"))
    assert_trainers(running, model)
    with pytest.raises(ServiceError, match="equal values"):
        running.update(reference_model(source("llama", seed=1)).state_dict())
    assert_trainers(running, model)


def test_a_refused_update_changes_nothing(source, tmp_path):
    running, state = (
        Running(source("llama"), tmp_path, dtype="float16"),
        reference_model(source("llama", seed=1)).state_dict(),
    )
    before, last = running.logits(), "model.layers.1.mlp.down_proj.weight"
    for reason, wrong in {
        "UNKNOWN_TENSOR": {"model.layers.2.mlp.down_proj.weight": state[last]},
        "WRONG_SHAPE": {last: state[last].T},
        "NOT_FINITE": {last: state[last] * 1e6},
    }.items():
        with pytest.raises(ServiceError) as caught:
            running.update(state | wrong)
        assert caught.value.reason == reason
        assert torch.equal(running.logits(), before)


@pytest.mark.slow
def test_calibrated_matrices_are_refused(source, tmp_path):
    running = Running(source("llama"), tmp_path, quantization="int4-gptq", calibration_prompts=("One, two, three.",))
    with pytest.raises(ServiceError, match=r"layers\.0\.attention\.q_proj.* were calibrated"):
        running.update(reference_model(source("llama", seed=1)).state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["awq", "ct-fp8-dynamic"])
def test_matrices_that_the_source_packed_are_refused(name, tmp_path):
    running = Running(sample(name, tmp_path / name), tmp_path, max_seq_len=32)
    matrix = torch.ones(running.executor._model.hidden_size).diag()
    with pytest.raises(ServiceError, match=r"q_proj .* rounded by the source's makers"):
        running.update({"model.layers.0.self_attn.q_proj.weight": matrix})


def test_no_prefix_crosses_an_update_or_a_swap(source, tmp_path):
    running, other = Running(source("llama"), tmp_path), Running(source("llama", seed=1), tmp_path)

    def answer(one):
        request = Request(id=1, prompt=list(range(5, 55)), decoding=Decoding(max_tokens=4, logprobs=0))
        return Driver(one.executor).run(request)[0].logprobs[0]

    first = answer(running)
    assert answer(running) == pytest.approx(first, abs=1e-4) and running.executor.stats().cached_tokens
    running.stage(StageArtifact(str(other.folder)))
    assert answer(running) == pytest.approx(first, abs=1e-4)
    running.executor.perform(CommitWeights())
    assert answer(running) == answer(other)
    running.update(reference_model(source("llama")).state_dict())
    assert answer(running) == first


@pytest.mark.slow
def test_lent_tensors_may_change_once_they_are_staged_and_are_not_kept(source, tmp_path, monkeypatch):
    """Host memory stands in for the device's, and any size for a large one."""
    running, model = Running(source("llama"), tmp_path), reference_model(source("llama", seed=1))
    lent = {name: LazyTensor.of(tensor.clone()) for name, tensor in model.state_dict().items()}
    (tmp_path / "model.safetensors").write_bytes(b"".join(safetensors({})))
    with monkeypatch.context() as patched:
        patched.setattr(weights, "borrowed_tensors", lambda *_: lent)
        patched.setattr(weights, "require_room", lambda *_: None)
        patched.setattr(weights, "_KEPT_LOAN_BYTES", 256)
        running.stage(StageTensors(str(tmp_path / "model.safetensors"), shared=True))
    for tensor in lent.values():
        tensor.read().zero_()
    running.executor.perform(CommitWeights())
    assert_trainers(running, model)
    other = reference_model(source("llama", seed=2))
    running.update(take(model, other, "o_proj", "gate_proj", "up_proj"))
    assert_trainers(running, model)
    with pytest.raises(ServiceError, match=r"k_proj.* came by CUDA IPC"):
        running.update({name: tensor for name, tensor in other.state_dict().items() if "q_proj" in name})


@pytest.mark.parametrize(("size", "needed"), [(1, 2), (16, 24)])
def test_lent_tensors_need_room_for_a_copy_and_for_the_steps(size, needed, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (needed << 30, 80 << 30))
    require_room(torch.device("cuda:0"), size << 30)
    with pytest.raises(ServiceError, match=f"needs {needed}.0 GiB") as caught:
        require_room(torch.device("cuda:0"), (size << 30) + 1)
    assert caught.value.reason == "SHARING_UNAVAILABLE"


@pytest.mark.slow
def test_a_random_model_takes_llamas_names(tmp_path):
    running = Running("random:tiny-llama", tmp_path)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**SHAPES["tiny-llama"]))
    running.update(model.state_dict())
    assert_trainers(running, model)


@NEEDS_5
@pytest.mark.slow
@pytest.mark.parametrize(("family", "word"), [("flan-t5", "lm_head"), ("mixtral", "gate.weight"), ("mixtral", "down")])
def test_a_tensor_without_those_that_a_family_knows_its_naming_by(family, word, source, tmp_path):
    running, model = Running(source(family), tmp_path), reference_model(source(family))
    running.update(take(model, reference_model(source(family, seed=1)), word))
    assert_trainers(running, model)


@NEEDS_5
@pytest.mark.slow
def test_a_tower_and_a_pooler_are_refused(tmp_path):
    from tests.pictures.tiny import write_source
    from tests.pooling.tiny import tiny

    write_source("llava", tmp_path / "llava")
    running = Running(tmp_path / "llava", tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "llava", dtype=torch.float32)
    state = {name: tensor.mul_(1.1) for name, tensor in model.state_dict().items()}
    with pytest.raises(ServiceError, match=r"only the text half.*vision_tower"):
        running.update(state)
    running.update({name: tensor for name, tensor in state.items() if "language_model" in name or "lm_head" in name})
    assert_trainers(running, model)

    folder = tiny("bert", tmp_path / "bert")
    with pytest.raises(ServiceError, match="Only a model that generates"):
        Running(folder, tmp_path).update(load_file(folder / "model.safetensors"))

"""A model saved as NeMo saves it converts to what its Hugging Face form converts to."""

import shutil

import pytest
import torch
from msgspec.structs import replace

from model_formats.spec.rope import LinearScaling, Llama3Scaling
from model_formats.trtllm.config import uniform
from tests.formats import nemo_writer as nemo
from tests.formats.nemo_writer import SAMPLES, converted

LLAMA = {"normalization": "RMSNorm", "activation": "fast-swiglu", "position_embedding_type": "rope"}
LLAMA3_ROPE = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
FALCON = {"name": "megatron_falcon_gpt", "position_embedding_type": "rope"}
# The Hugging Face family and config, the NeMo config that says the same, and the TensorRT-LLM class.
MODELS = {
    "gpt": ("gpt2", {}, {"openai_gelu": True}, "GPT"),
    "gpt, fused gelu": ("gpt2", {}, {"bias_activation_fusion": True}, "GPT"),
    "starcoder": ("starcoder", {"activation_function": "gelu"}, {}, "GPT"),
    "starcoder2": (
        "starcoder2",
        {"sliding_window": 8},
        {"openai_gelu": True, "position_embedding_type": "rope", "window_size": [7, 0]},
        "GPT",
    ),
    "gptnext": (
        "nemotron",
        {},
        {
            "normalization": "layernorm1p",
            "activation": "squared-relu",
            "position_embedding_type": "rope",
            "rotary_percentage": 0.5,
        },
        "GPT",
    ),
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}, LLAMA, "Llama"),
    "llama 3.1": (
        "llama",
        {"rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}},
        LLAMA | {"scale_positional_embedding": True, "scale_factor": 4, "old_context_len": 64},
        "Llama",
    ),
    "mixtral": ("mixtral", {}, LLAMA | {"num_moe_experts": 4, "rotary_base": 1e6}, "Llama"),
    "gemma": (
        "gemma",
        {},
        LLAMA
        | {
            "activation": "geglu",
            "openai_gelu": True,
            "apply_embedding_scaling": True,
            "layernorm_zero_centered_gamma": True,
        },
        "Gemma",
    ),
    "falcon 7b": ("falcon", {}, FALCON | {"mcore_customization_config": {"parallel_attention": True}}, "Falcon"),
    "falcon 40b": (
        "falcon",
        {"new_decoder_architecture": True, "num_kv_heads": 2},
        FALCON | {"mcore_customization_config": {"new_decoder_architecture": True, "parallel_attention": True}},
        "Falcon",
    ),
}


class Case:
    def __init__(self, name, source, folder):
        family, hf_config, keys, self.architecture = MODELS[name]
        self.folder, self.hf_folder = folder, source(family, **hf_config)
        plan, self.tensors = converted(self.hf_folder)
        self.spec = plan.spec.decoder
        self.state = nemo.megatron_state(self.spec, self.tensors, centred=name in ("gptnext", "gemma"))
        self.config = nemo.nemo1_config(self.spec, **keys)

    def check(self, pack=lambda folder: folder, **keys):
        nemo.write_config(self.folder, self.config | keys)
        plan, tensors = converted(pack(self.folder), tokenizer=str(self.hf_folder))
        assert plan.spec.decoder == replace(self.spec, architecture=f"{self.architecture}ForCausalLM")
        torch.testing.assert_close(tensors, self.tensors, atol=1e-7, rtol=0)

    def prefixed(self, state):
        return {f"model.{key}": tensor for key, tensor in state.items()}


@pytest.fixture
def case(source, tmp_path):
    return lambda name: Case(name, source, tmp_path / "model")


@pytest.mark.parametrize("name", MODELS)
def test_every_model_type(name, case):
    model = case(name)
    nemo.write_torch_dist(model.folder / "model_weights", model.prefixed(nemo.stacked(model.state)))
    model.check()


@pytest.mark.parametrize("name", ["gpt", "mixtral"])
@pytest.mark.parametrize("stack", [nemo.stacked, dict], ids=["layer axis", "numbered layers"])
def test_zarr_with_chunks_that_overhang(name, stack, case):
    model = case(name)
    nemo.write_zarr(model.folder / "model_weights", model.prefixed(stack(model.state)))
    model.check()


@pytest.mark.parametrize("name", ["gpt", "llama", "mixtral", "gemma"])
@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (2, 2)])
def test_rank_folders(name, tp, pp, case):
    model = case(name)
    nemo.write_ranks(model.folder, nemo.rank_states(model.spec, model.state, tp, pp))
    model.check(tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp)


@pytest.mark.parametrize("variant", ["plain", "megatron_legacy", "separate gate"])
def test_models_from_before_megatron_core(variant, case):
    model = case("llama")
    states = {name: nemo.pre_mcore(state) for name, state in nemo.rank_states(model.spec, model.state, 2, 1).items()}
    for state in states.values():
        for key, tensor in list(state.items()):
            if variant == "megatron_legacy" and "query_key_value" in key:
                state[key] = tensor.unflatten(0, (2, 3, -1)).transpose(0, 1).flatten(0, 2)
            if variant == "separate gate" and "dense_h_to_4h" in key:
                state[key], state[key.replace("to_4h", "to_4h_2")] = tensor.chunk(2)
    nemo.write_ranks(model.folder, states)
    activation = "swiglu" if variant == "separate gate" else "fast-swiglu"
    model.check(mcore_gpt=False, megatron_legacy=variant == "megatron_legacy", activation=activation)


@pytest.mark.parametrize(("mode", "top"), [("w", "."), ("w:gz", "."), ("w", "my model")])
def test_archives(mode, top, case, tmp_path):
    model = case("gpt")
    nemo.write_ranks(model.folder, {"": model.state})
    model.check(pack=lambda folder: nemo.pack(folder, tmp_path / "modèle 1.nemo", mode, top))


@pytest.mark.parametrize("longer", ["max_position_embeddings", "encoder_seq_length"])
def test_a_position_table_has_the_length_of_either_key(longer, case):
    model = case("gpt")
    nemo.write_ranks(model.folder, {"": model.state})
    model.check(**{"max_position_embeddings": 512, longer: 2048})


def test_a_folder_of_links(tmp_path):
    for name in ("context", "weights"):
        (tmp_path / name).symlink_to(SAMPLES / "llama" / "nemo2" / name)
    torch.testing.assert_close(converted(tmp_path)[1], converted(SAMPLES / "llama" / "nemo2")[1], atol=0, rtol=0)


def test_a_folder_that_holds_one_archive(tmp_path):
    shutil.copy(SAMPLES / "llama" / "zarr.nemo", tmp_path)
    (tmp_path / "README.md").write_text("A model card.")
    torch.testing.assert_close(converted(tmp_path)[1], converted(SAMPLES / "llama" / "nemo2")[1], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        ("bf16-mixed", "bfloat16"),
        (16, "float16"),
        ("16-mixed", "float16"),
        (32, "float32"),
        ("${trainer.precision}", "bfloat16"),
    ],
)
def test_dtype_follows_precision(precision, dtype, tmp_path):
    plan, _ = converted(nemo.unpacked_sample("llama/zarr.nemo", tmp_path, precision=precision))
    assert plan.dtype == dtype


def test_nemo2_options(tmp_path):
    target = {"_target_": "nemo.collections.llm.gpt.model.llama.Llama32Config1B", "scale_factor": 32}
    spec = converted(nemo.nemo2_sample(tmp_path / "a", **target))[0].spec.decoder
    assert uniform(spec).rope.scaling == Llama3Scaling(
        factor=32, low_freq_factor=1, high_freq_factor=4, original_max_positions=8192
    )
    folder = nemo.nemo2_sample(
        tmp_path / "b",
        {"_target_": "nemo.collections.llm.gpt.model.gemma.GemmaModel"},
        activation_func={"_target_": "nemo.collections.llm.fn.activation.openai_gelu"},
        seq_len_interpolation_factor=2,
        rotary_interleaved=True,
    )
    spec = converted(folder)[0].spec.decoder
    assert (spec.architecture, spec.embedding_scale, uniform(spec).activation) == ("GemmaForCausalLM", 8.0, "gelu_tanh")
    assert (spec.dtype, uniform(spec).rope.scaling, uniform(spec).rope.style) == (
        "bfloat16",
        LinearScaling(factor=2),
        "gptj",
    )


def test_padding_rows_are_never_generated():
    plan, _ = converted(SAMPLES / "llama" / "torch_dist.nemo")
    assert (plan.generation.end_ids, plan.generation.suppressed_ids) == ((2,), tuple(range(420, 512)))

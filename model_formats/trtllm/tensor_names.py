"""The names that our tensors have in TensorRT-LLM's rank files, and which of them it stores as one."""

from model_formats.checkpoint.layout import stage_names
from model_formats.spec.stack import Layer, StackSpec
from model_formats.spec.tensors import split_layer
from model_formats.trtllm.architectures import ARCHITECTURES
from model_formats.trtllm.config import uniform

_OUTER = {
    "embedding": "transformer.vocab_embedding",
    "position_embedding": "transformer.position_embedding",
    "embedding_norm": "transformer.ln_embed",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
}
_MATRICES = {"q_proj": "q", "k_proj": "k", "v_proj": "v", "o_proj": "dense", "up_proj": "fc", "down_proj": "proj"}
# Its `gate` is the half that does not go through the activation.
_GATED_MATRICES = _MATRICES | {"gate_proj": "fc", "up_proj": "gate"}
_MODULES = {
    "attention_norm": "input_layernorm",
    "cross_attention_norm": "cross_attention_layernorm",
    "mlp_norm": "post_layernorm",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
}
_SCALES = {
    "weight_scale": "weights_scaling_factor",
    "input_scale": "activation_scaling_factor",
    "kv_scale": "kv_cache_scaling_factor",
}
_RELATIVE_BIAS = "relative_bias.weight"


def with_matrix_names(layer: Layer, name: str) -> str:
    """A name in `layer`, with TensorRT-LLM's word for its matrix: `mlp.down_proj.bias` gives `mlp.proj.bias`."""
    matrices = _GATED_MATRICES if layer.feed_forward and layer.feed_forward.gated else _MATRICES
    return ".".join(matrices.get(part, part) for part in name.split("."))


def stage_tensors(spec: StackSpec, stage: int, implicit_relative: bool = False) -> dict[str, list[str]]:
    """Each stored name of a pipeline stage, with the tensors that it holds.

    Several tensors are joined by rows, unless they are scales: those are equal, and stored once.
    """
    flat, architecture = uniform(spec), ARCHITECTURES[spec.architecture]
    modules = _MODULES | architecture.module_names(flat)
    joined = {f"attention.{part}": "attention.qkv" for part in "qkv"}
    if spec.encoder_hidden_size == spec.hidden_size:
        joined |= {f"cross_attention.{part}": "cross_attention.qkv" for part in "qkv"}
    if architecture.joins_mlp(flat):
        joined["mlp.gate"] = "mlp.fc"
    stored: dict[str, list[str]] = {}
    local_layers: dict[int, int] = {}
    for name in stage_names(spec, stage):
        layer, rest = split_layer(name)
        if layer is not None:
            module, _, suffix = with_matrix_names(spec.layers[layer], rest).rpartition(".")
            path = ".".join(modules.get(part, part) for part in joined.get(module, module).split("."))
            local = local_layers.setdefault(layer, len(local_layers))
            parts = stored.setdefault(f"transformer.layers.{local}.{path}.{_SCALES.get(suffix, suffix)}", [])
            parts.insert(0 if module == "mlp.gate" else len(parts), name)
        elif name != _RELATIVE_BIAS:
            module, _, suffix = name.rpartition(".")
            stored[f"{_OUTER[module]}.{suffix}"] = [name]
    if spec.relative:
        attention = modules.get("attention", "attention")
        stored |= {
            f"transformer.layers.{i}.{attention}.rel_attn_table": [_RELATIVE_BIAS] for i in local_layers.values()
        }
        if spec.causal and not implicit_relative:
            stored["rel_attn_table"] = [_RELATIVE_BIAS]
    return stored

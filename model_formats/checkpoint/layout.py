"""Where each tensor lies in the rank files: under which name, joined with which others, and which slice of it."""

from typing import NamedTuple

from model_formats.spec.stack import StackSpec
from model_formats.spec.tensors import TensorInfo, split_layer, stack_tensors
from model_formats.trtllm.architectures import ARCHITECTURES

_FIRST_STAGE = {
    "embedding": "transformer.vocab_embedding",
    "position_embedding": "transformer.position_embedding",
    "embedding_norm": "transformer.ln_embed",
}
_LAST_STAGE = {"final_norm": "transformer.ln_f", "head": "lm_head"}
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


class Slice(NamedTuple):
    """One rank's share of a tensor along `axis`. Past the tensor's end, the share is padded with zeros."""

    axis: int
    start: int
    length: int


def rank_file(spec: StackSpec, stage: int, tp_rank: int) -> str:
    return f"rank{stage * spec.sharding.tp + tp_rank}.safetensors"


def stage_layers(spec: StackSpec, stage: int) -> range:
    """The first stages take one layer more where the layers do not divide evenly."""
    size, surplus = divmod(spec.num_layers, spec.sharding.pp)
    start = stage * size + min(stage, surplus)
    return range(start, start + size + (stage < surplus))


def stage_tensors(spec: StackSpec, stage: int, implicit_relative: bool = False) -> dict[str, list[str]]:
    """Each stored name of a pipeline stage, with the tensors that it holds.

    Several tensors are joined by rows, unless they are scales: those are equal, and stored once.
    """
    layers = stage_layers(spec, stage)
    outer = (_FIRST_STAGE if stage == 0 else {}) | (_LAST_STAGE if stage == spec.sharding.pp - 1 else {})
    modules = _MODULES | ARCHITECTURES[spec.architecture].module_names(spec)
    stored: dict[str, list[str]] = {}
    for name in stack_tensors(spec):
        layer, rest = split_layer(name)
        *path, suffix = rest.split(".")
        if layer is None and path[0] in outer:
            stored[f"{outer[path[0]]}.{suffix}"] = [name]
        elif layer is not None and layer in layers:
            module = ".".join(modules.get(part, part) for part in _joined(spec, path))
            parts = stored.setdefault(
                f"transformer.layers.{layer - layers[0]}.{module}.{_SCALES.get(suffix, suffix)}", []
            )
            parts.insert(0 if path[-1] == "gate" else len(parts), name)
    if spec.relative:
        attention = modules.get("attention", "attention")
        stored |= {f"transformer.layers.{i}.{attention}.rel_attn_table": [_RELATIVE_BIAS] for i in range(len(layers))}
        if spec.causal and not implicit_relative:
            stored["rel_attn_table"] = [_RELATIVE_BIAS]
    return stored


def is_scale(name: str) -> bool:
    return name.rpartition(".")[2] in _SCALES


def rank_slice(spec: StackSpec, name: str, info: TensorInfo, tp_rank: int) -> Slice:
    if info.axis is None:
        return Slice(0, 0, info.shape[0])
    shares = spec.sharding.tp
    if name.rsplit(".", 2)[-2] in ("k", "v") and spec.num_kv_heads < shares:
        # Neighbouring ranks keep copies of the same key-value head.
        tp_rank, shares = tp_rank * spec.num_kv_heads // shares, spec.num_kv_heads
    length = -(-info.shape[info.axis] // shares)
    return Slice(info.axis, tp_rank * length, length)


def stored_shape(spec: StackSpec, parts: list[str], infos: dict[str, TensorInfo]) -> tuple[int, ...]:
    shape = list(infos[parts[0]].shape)
    if not is_scale(parts[0]):
        slices = [rank_slice(spec, part, infos[part], 0) for part in parts]
        shape[slices[0].axis] = sum(share.length for share in slices)
    return tuple(shape)


def sharding_complaints(spec: StackSpec) -> list[str]:
    tp, pp = spec.sharding.tp, spec.sharding.pp
    sizes = {"attention heads": spec.num_heads, "units of the MLP": spec.intermediate_size}
    if spec.sharding.embedding_axis == 1:
        sizes["columns of the embedding"] = spec.hidden_size
    complaints = [f"tp={tp} does not divide the {size} {what}" for what, size in sizes.items() if size % tp]
    if spec.num_kv_heads != spec.num_heads and spec.num_kv_heads % tp and tp % spec.num_kv_heads:
        complaints.append(f"tp={tp} must divide the {spec.num_kv_heads} key-value heads or be a multiple of them")
    if pp > spec.num_layers:
        complaints.append(f"pp={pp} is more than the {spec.num_layers} layers")
    return complaints


def _joined(spec: StackSpec, path: list[str]) -> list[str]:
    """The stored module that a module is a part of."""
    same_inputs = path[0] == "attention" or spec.encoder_hidden_size == spec.hidden_size
    if path[-1] in ("q", "k", "v") and same_inputs:
        return [path[0], "qkv"]
    if path[-1] == "gate" and ARCHITECTURES[spec.architecture].joins_mlp(spec):
        return ["mlp", "fc"]
    return path

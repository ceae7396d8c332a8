"""The tensors that a stack has, under names that are the same for every architecture.

With H the hidden size and V the vocabulary:

    embedding [V, H]    position_embedding [positions, H]    relative_bias [heads, buckets]    head [V, H]
    token_type_embedding [types, H]    pooler.<i>.*    as `pooler.py` lists them
    stem.0 [H, mel bins * 3]    stem.1 [H, H * 3]    convolutions of width 3
    embedding_norm, final_norm, layers.<i>.<block>_norm, layers.<i>.<block>_output_norm [H]
    layers.<i>.<block>.*    as each kind of block lists them    layers.<i>.gain [1]

Each takes the suffix `.weight`, and `.bias` where the spec says so. A matrix's format may add others.
"""

from model_formats.spec.attention import Attention
from model_formats.spec.base import Residual, TensorInfo, Tensors
from model_formats.spec.stack import Layer, StackSpec
from model_formats.spec.weight_formats import WeightFormat


def stack_tensors(spec: StackSpec) -> dict[str, TensorInfo]:
    """Every tensor of the stack, in the order in which the model uses them."""
    tensors = dict(_embeddings(spec))
    distinct = {layer: layer_tensors(spec, layer) for layer in set(spec.layers)}
    for index, layer in enumerate(spec.layers):
        tensors |= {f"layers.{index}.{name}": info for name, info in distinct[layer].items()}
    tensors |= dict(_output(spec))
    return spec.draft_head.tensors(tensors) if spec.draft_head else tensors


def layer_tensors(spec: StackSpec, layer: Layer) -> dict[str, TensorInfo]:
    residual = Residual(spec.hidden_size, spec.dtype, spec.encoder_hidden_size)
    shares_norm = spec.parallel_residual == "shared_norm" and layer.mixer is not None
    tensors: dict[str, TensorInfo] = {}
    for block in layer.blocks:
        if not (block.reads_residual or (shares_norm and block is layer.feed_forward)):
            tensors.update(_norm(spec, f"{block.name}_norm"))
        tensors |= {f"{block.name}.{name}": info for name, info in block.tensors(residual)}
    if spec.norm_position == "sandwich":
        for outer in filter(None, (layer.mixer, layer.feed_forward, layer.embedding)):
            tensors.update(_norm(spec, f"{outer.name}_output_norm"))
    if layer.gain:
        tensors["gain.weight"] = TensorInfo((1,), "float32")
    return tensors


def matrix_formats(spec: StackSpec) -> dict[str, WeightFormat]:
    """By the name in the stack of each matrix that can have a format."""
    infos = stack_tensors(spec)
    blocks = (
        (f"layers.{index}.{block.name}", block) for index, layer in enumerate(spec.layers) for block in layer.blocks
    )
    formats = {f"{prefix}.{name}": matrix.format for prefix, block in blocks for name, matrix in block.matrices.items()}
    return {name: format for name, format in formats.items() if f"{name}.weight" in infos}


def split_layer(name: str) -> tuple[int | None, str]:
    """`layers.3.mlp.up_proj.weight` gives (3, "mlp.up_proj.weight"); a name outside the layers gives (None, name)."""
    if not name.startswith("layers."):
        return None, name
    _, index, rest = name.split(".", 2)
    return int(index), rest


def _embeddings(spec: StackSpec) -> Tensors:
    axis = spec.sharding.embedding_axis
    # An encoder of sound reads no tokens. Its one row pads a batch.
    yield "embedding.weight", TensorInfo((1 if spec.mel_bins else spec.vocab_size, spec.hidden_size), spec.dtype, axis)
    if spec.learned_positions:
        yield "position_embedding.weight", TensorInfo((spec.max_positions, spec.hidden_size), spec.dtype, axis)
    if spec.token_types:
        yield "token_type_embedding.weight", TensorInfo((spec.token_types, spec.hidden_size), spec.dtype)
    for index, channels in enumerate((spec.mel_bins, spec.hidden_size) if spec.mel_bins else ()):
        yield f"stem.{index}.weight", TensorInfo((spec.hidden_size, channels * 3), spec.dtype)
        yield f"stem.{index}.bias", TensorInfo((spec.hidden_size,), spec.dtype)
    if spec.relative:
        heads = spec.blocks(Attention)[0].num_heads
        yield "relative_bias.weight", TensorInfo((heads, spec.relative.num_buckets), spec.dtype, 0)
    if spec.embedding_norm:
        yield from _norm(spec, "embedding_norm")
    if spec.hf_model:
        yield from spec.hf_model.tensors(spec.dtype)


def _output(spec: StackSpec) -> Tensors:
    if spec.final_norm:
        yield from _norm(spec, "final_norm")
    if spec.pooler:
        yield from spec.pooler.tensors(spec.hidden_size)
    elif spec.causal:
        yield "head.weight", TensorInfo((spec.vocab_size, spec.hidden_size), spec.dtype, 0)
    if spec.head_bias:
        yield "head.bias", TensorInfo((spec.vocab_size,), spec.dtype, 0)


def _norm(spec: StackSpec, name: str) -> Tensors:
    for suffix in ("weight", "bias") if spec.norm == "layer" else ("weight",):
        yield f"{name}.{suffix}", TensorInfo((spec.hidden_size,), spec.dtype)

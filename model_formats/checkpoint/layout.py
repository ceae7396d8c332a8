"""Which rank file holds which slice of each tensor."""

from collections.abc import Callable
from typing import NamedTuple

from model_formats.spec.base import TensorInfo
from model_formats.spec.stack import StackSpec
from model_formats.spec.tensors import split_layer, stack_tensors

_LAST_STAGE = ("final_norm.", "head.")

# Gives each stored name of a pipeline stage, with the tensors that it holds.
Naming = Callable[[StackSpec, int], dict[str, list[str]]]


class Slice(NamedTuple):
    """One rank's shard of a tensor along `axis`. Past the tensor's end, the shard is padded with zeros."""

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


def stage_names(spec: StackSpec, stage: int) -> list[str]:
    """The tensors of one pipeline stage."""
    layers = stage_layers(spec, stage)

    def belongs(name: str) -> bool:
        if (layer := split_layer(name)[0]) is not None:
            return layer in layers
        return stage == (spec.sharding.pp - 1 if name.startswith(_LAST_STAGE) else 0)

    return list(filter(belongs, stack_tensors(spec)))


def own_names(spec: StackSpec, stage: int) -> dict[str, list[str]]:
    """The `Naming` of a stack that TensorRT-LLM cannot describe. A tied head is stored once."""
    skipped = "head.weight" if spec.tied_head else None
    return {name: [name] for name in stage_names(spec, stage) if name != skipped}


def is_scale(name: str) -> bool:
    return name.endswith("_scale")


def rank_slice(info: TensorInfo, ranks: int, rank: int) -> Slice:
    if info.axis is None:
        return Slice(0, 0, info.shape[0])
    pieces = min(ranks, info.pieces or ranks)
    length = -(-info.shape[info.axis] // pieces)
    return Slice(info.axis, rank * pieces // ranks * length, length)


def stored_shape(spec: StackSpec, parts: list[str], infos: dict[str, TensorInfo]) -> tuple[int, ...]:
    shape = list(infos[parts[0]].shape)
    if len(parts) == 1 or not is_scale(parts[0]):
        slices = [rank_slice(infos[part], spec.sharding.tp, 0) for part in parts]
        shape[slices[0].axis] = sum(shard.length for shard in slices)
    return tuple(shape)

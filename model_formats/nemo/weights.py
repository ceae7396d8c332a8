"""The tensors of a NeMo checkpoint in any layout, each layer and expert under its own canonical name."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from model_formats.nemo.archive import Archive
from model_formats.nemo.chunks import ChunkedTensor
from model_formats.nemo.names import LAYER, canonical_name
from model_formats.nemo.ranks import rank_files, read_ranks
from model_formats.nemo.torch_dist import read_torch_dist
from model_formats.nemo.zarr import read_zarr
from model_formats.tensor_files import LazyTensor
from model_formats.tensor_files.safetensors_file import read_safetensors
from service_core.errors import InvalidArgument

# How the SDK sends a model that is in memory.
_STATE_DICT = "model.safetensors"
_STACKED_EXPERTS = ".mlp.experts.experts."
# 100 layers of 512 experts, with two matrices in 8 chunks each, have fewer.
_MAX_SLICES = 1_000_000


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, LazyTensor]
    # How many ranks' slices were laid end to end. In a gated `linear_fc1`, each has its own two halves.
    slices: int = 1
    # The pipeline stages that were found as rank folders; None for the other layouts.
    stages: int | None = None
    # In a distributed checkpoint, into how many chunks each tensor's rows are cut.
    row_chunks: Mapping[str, int] = field(default_factory=dict)


def read_weights(archive: Archive) -> Weights:
    for name in ("model_weights", "weights"):
        folder = archive.under(name)
        if folder.names:
            stacked = _distributed(folder)
            if sum(_slices(key, tensor) for key, tensor in stacked.items()) > _MAX_SLICES:
                raise InvalidArgument(
                    "ARCHIVE_TOO_LARGE", f"{folder.label} stacks over {_MAX_SLICES:,} tensors, the limit."
                )
            chunked = dict(_unstacked(stacked))
            counts = {key: len({chunk.offsets[:1] for chunk in tensor.chunks}) for key, tensor in chunked.items()}
            return Weights({key: tensor.lazy() for key, tensor in chunked.items()}, row_chunks=counts)
    if _STATE_DICT in archive.names:
        tensors = read_safetensors(archive.data(_STATE_DICT), archive.describe(_STATE_DICT))
        return Weights({canonical_name(key): tensor for key, tensor in tensors.items()})
    stages = rank_files(archive)
    if not stages:
        raise InvalidArgument(
            "NO_WEIGHTS", f"{archive.label} has none of model_weights/, weights/, model_weights.ckpt and rank folders."
        )
    return Weights(
        read_ranks(archive, stages), slices=len(stages[0]), stages=len(stages) if "/" in stages[0][0] else None
    )


def gated_half(tensor: Tensor, index: int, slices: int) -> Tensor:
    """Of a gated `linear_fc1`: the rows that go through the activation (0), or those that multiply it (1)."""
    return tensor.reshape(slices, 2, -1, *tensor.shape[1:])[:, index].flatten(0, 1)


def _distributed(folder: Archive) -> dict[str, ChunkedTensor]:
    backend = folder.json("metadata.json").get("sharded_backend")
    if backend not in ("torch_dist", "zarr"):
        raise InvalidArgument(
            "UNSUPPORTED_LAYOUT", f"{folder.label} has sharded_backend {backend!r}; torch_dist and zarr are supported."
        )
    return read_torch_dist(folder) if backend == "torch_dist" else read_zarr(folder)


def _slices(key: str, tensor: ChunkedTensor) -> int:
    """At most how many pieces `_unstacked` cuts its chunks into."""
    name = canonical_name(key)
    axes = _stacks_layers(name) + name.count(_STACKED_EXPERTS.rstrip("."))
    return sum(math.prod(part.shape[: min(axes, part.ndim - 1)]) for _, part in tensor.chunks)


def _stacks_layers(name: str) -> bool:
    return name.startswith("decoder.layers.") and not LAYER.fullmatch(name)


def _unstacked(tensors: dict[str, ChunkedTensor]) -> Iterator[tuple[str, ChunkedTensor]]:
    for key, tensor in tensors.items():
        name = canonical_name(key)
        if tensor.can_unstack() and _stacks_layers(name):
            pattern = "decoder.layers."
            replacement = "decoder.layers.{}."
        elif tensor.can_unstack() and _STACKED_EXPERTS in name:
            pattern = _STACKED_EXPERTS
            replacement = ".mlp.experts.{}."
        else:
            yield name, tensor
            continue
        parts = enumerate(tensor.unstack())
        yield from _unstacked({name.replace(pattern, replacement.format(index), 1): part for index, part in parts})

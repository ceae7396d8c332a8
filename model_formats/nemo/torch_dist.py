"""PyTorch's distributed checkpoint: a pickled index, and files that hold one `torch.save` for each chunk."""

import math
from typing import Any

import torch

from model_formats.nemo.archive import Archive, member_name
from model_formats.nemo.chunks import Chunk, ChunkedTensor, is_weight
from model_formats.tensor_files import LazyTensor
from model_formats.tensor_files.buffers import BufferFile, check_shape, damaged, truncated
from model_formats.tensor_files.pickles import Record, read_pickle
from model_formats.tensor_files.torch_file import read_torch_file

_INDEX = ".metadata"
_INERT = (
    "torch.distributed",
    "torch.serialization._get_layout",
    "megatron.core",
    "nemo.lightning",
    "collections",
    "pathlib",
)


def read_torch_dist(folder: Archive) -> dict[str, ChunkedTensor]:
    label = folder.describe(_INDEX)
    index = read_pickle(BufferFile(folder.data(_INDEX)), label, _INERT)
    try:
        places = {
            (key.state["fqn"], key.state.get("offset")): place.state
            for key, place in index.state["storage_data"].items()
        }
        tensors = {
            key: _tensor(folder, key, entry, places)
            for key, entry in index.state["state_dict_metadata"].items()
            if entry.name.endswith(".TensorStorageMetadata") and is_weight(key)
        }
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(label, f"it is not a checkpoint index ({type(error).__name__}: {error})") from None
    for key, tensor in tensors.items():
        if not tensor.is_covered():
            raise damaged(label, f"the chunks of {key} do not cover it")
    return tensors


def read_objects(folder: Archive) -> dict[str, memoryview]:
    """What is no tensor, by key: each a file of `torch.save`."""
    label = folder.describe(_INDEX)
    index = read_pickle(BufferFile(folder.data(_INDEX)), label, _INERT)
    objects = {}
    try:
        for key, place in index.state["storage_data"].items():
            if index.state["state_dict_metadata"][key.state["fqn"]].name.endswith(".BytesStorageMetadata"):
                start, length = _sizes((place.state["offset"], place.state["length"]))
                data = folder.data(member_name(place.state["relative_path"], label))
                objects[str(key.state["fqn"])] = data[start : start + length]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(label, f"it is not a checkpoint index ({type(error).__name__}: {error})") from None
    return objects


def _sizes(values: Any) -> tuple[int, ...]:
    if not all(type(value) is int and value >= 0 for value in values):
        raise ValueError("a size is not a whole number")
    return tuple(values)


def _tensor(folder: Archive, key: str, entry: Record, places: dict[Any, Any]) -> ChunkedTensor:
    shape, properties = _sizes(entry.state["size"]), entry.state["properties"].state
    check_shape(shape)
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{key} has no element type")
    chunks = []
    for chunk in entry.state["chunks"]:
        offsets, sizes = _sizes(chunk.state["offsets"]), _sizes(chunk.state["sizes"])
        if not len(offsets) == len(sizes) == len(shape):
            raise ValueError(f"a chunk of {key} has the wrong number of axes")
        if math.prod(sizes):
            chunks.append(Chunk(offsets, _chunk(folder, key, places[key, offsets], sizes, dtype)))
    return ChunkedTensor(shape, dtype, chunks)


def _chunk(folder: Archive, key: str, place: dict[str, Any], shape: tuple[int, ...], dtype: torch.dtype) -> LazyTensor:
    name = member_name(place["relative_path"], folder.describe(_INDEX))
    start, length = _sizes((place["offset"], place["length"]))
    label = folder.describe(name)
    if place.get("transform_descriptors"):
        raise ValueError(f"{key} is compressed, which is not supported")
    if math.prod(shape) * dtype.itemsize > length:
        raise ValueError(f"a chunk of {key} is larger than its bytes")
    if start + length > len(folder.data(name)):
        raise truncated(label, f"it ends inside {key}")

    def load() -> torch.Tensor:
        stored = read_torch_file(folder.data(name)[start : start + length], label)
        if not isinstance(stored, LazyTensor) or (stored.dtype, math.prod(stored.shape)) != (dtype, math.prod(shape)):
            raise damaged(label, f"a chunk of {key} is not what the index describes")
        return stored.read().reshape(shape)

    return LazyTensor(shape, dtype, load)

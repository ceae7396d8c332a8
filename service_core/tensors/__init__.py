"""Tensors of checkpoint files, read lazily and without running anything that a file names."""

from pathlib import Path

from service_core.tensors.buffers import map_file
from service_core.tensors.lazy import LazyTensor, concatenate
from service_core.tensors.safetensors_file import read_safetensors
from service_core.tensors.torch_file import named_tensors, read_torch_file

__all__ = ["LazyTensor", "concatenate", "open_tensors"]


def open_tensors(path: Path) -> dict[str, LazyTensor]:
    """The tensors of a safetensors or `torch.save` file. Only its index is read now."""
    data = map_file(path)
    if path.suffix == ".safetensors" or bytes(data[8:9]) == b"{":
        return read_safetensors(data, path.name)
    return named_tensors(read_torch_file(data, path.name), path.name)

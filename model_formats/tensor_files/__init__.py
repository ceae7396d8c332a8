"""Tensors of checkpoint files, read lazily and without running anything that a file names."""

from pathlib import Path

from model_formats.tensor_files.buffers import map_file
from model_formats.tensor_files.lazy import LazyTensor, concatenate
from model_formats.tensor_files.safetensors_file import read_safetensors
from model_formats.tensor_files.torch_file import named_tensors, read_torch_file

__all__ = ["LazyTensor", "concatenate", "open_tensors"]


def open_tensors(path: Path) -> dict[str, LazyTensor]:
    """The tensors of a safetensors or `torch.save` file. Only its index is read now."""
    data = map_file(path)
    if path.suffix == ".safetensors" or bytes(data[8:9]) == b"{":
        return read_safetensors(data, path.name)
    return named_tensors(read_torch_file(data, path.name), path.name)

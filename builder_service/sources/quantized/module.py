"""One module's tensors in a source. Each is checked as it is taken, so that a bad one is named."""

import math
from collections.abc import Mapping

import torch

from model_formats.tensor_files import LazyTensor
from service_core.errors import InvalidArgument

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Module:
    def __init__(self, name: str, stored: Mapping[str, LazyTensor]) -> None:
        self.name, self._stored = name, stored
        self.taken: set[str] = set()

    def __contains__(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self._stored

    def take(self, suffix: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> LazyTensor:
        """In any of these shapes, if some are given."""
        name = f"{self.name}.{suffix}"
        if (tensor := self._stored.get(name)) is None:
            raise InvalidArgument("MISSING_TENSOR", f"{self.name} is quantized, but {name} is missing.")
        if tensor.dtype not in dtypes:
            raise self.misfit(suffix, f"has the type {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        if shapes and tensor.shape not in shapes:
            raise self.misfit(suffix, f"has the shape {list(tensor.shape)}, not {list(shapes[0])}")
        self.taken.add(name)
        return tensor

    def matrix(self, suffix: str, *dtypes: torch.dtype) -> LazyTensor:
        tensor = self.take(suffix, dtypes)
        if tensor.ndim != 2 or not math.prod(tensor.shape):
            raise self.misfit(suffix, f"has the shape {list(tensor.shape)}, and only matrices are read quantized")
        return tensor

    def scalar(self, suffix: str) -> LazyTensor:
        """[1] in float32, and positive."""
        tensor = self.take(suffix, FLOATS, (1,), (), (1, 1)).to(torch.float32).reshape(1)
        if not 0 < (value := tensor.read().item()) < math.inf:
            raise InvalidArgument("INVALID_CHECKPOINT", f"{self.name}.{suffix} is {value}, which is no scale.")
        return tensor

    def drop(self, *suffixes: str) -> None:
        """Tensors that cannot change the result."""
        self.taken.update(f"{self.name}.{suffix}" for suffix in suffixes)

    def misfit(self, suffix: str, problem: str) -> InvalidArgument:
        return InvalidArgument(
            "WRONG_SHAPE", f"{self.name}.{suffix} does not fit the quantization config: it {problem}."
        )

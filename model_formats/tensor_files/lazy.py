"""A tensor whose shape and type are known before any of its bytes are read."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Transform = Callable[[torch.Tensor], torch.Tensor]
_COMPARED_ROWS = 1024


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """Nothing is cached. What `read` returns may be a view of a mapped file: never change it in place."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], torch.Tensor]
    load_slices: Callable[[], Iterator[torch.Tensor]] | None = None

    @classmethod
    def stacked(
        cls, shape: Sequence[int], dtype: torch.dtype, slices: Callable[[], Iterator[torch.Tensor]]
    ) -> "LazyTensor":
        """From its slices along the first axis, such as a layer's experts."""
        return cls(tuple(shape), dtype, lambda: torch.stack(list(slices())), slices)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "LazyTensor":
        return cls(tuple(tensor.shape), tensor.dtype, lambda: tensor)

    @classmethod
    def zeros(cls, shape: Sequence[int], dtype: torch.dtype) -> "LazyTensor":
        return cls(tuple(shape), dtype, lambda: torch.zeros(tuple(shape), dtype=dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        """On the CPU, and not necessarily contiguous."""
        return self.load()

    def slices(self) -> Iterator[torch.Tensor]:
        """Along the first axis. Those of a stacked or concatenated tensor are made one at a time."""
        return self.load_slices() if self.load_slices else iter(self.read())

    def is_copy_of(self, other: "LazyTensor") -> bool:
        """Training or a build may have rounded either one to its type."""
        if self.shape != other.shape or not self.dtype.is_floating_point:
            return False
        pairs = zip(self.read().split(_COMPARED_ROWS), other.read().split(_COMPARED_ROWS), strict=True)
        return all(ours.to(theirs.dtype).equal(theirs) or theirs.to(ours.dtype).equal(ours) for ours, theirs in pairs)

    def map(
        self, transform: Transform, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
    ) -> "LazyTensor":
        """Apply any computation when read. State the result's shape and type if they change."""
        return LazyTensor(
            self.shape if shape is None else tuple(shape), dtype or self.dtype, lambda: transform(self.read())
        )

    def view(self, rearrange: Transform) -> "LazyTensor":
        """Apply indexing, reshaping or transposing when read; a dry run now finds the result's shape."""
        return self.map(rearrange, rearrange(torch.empty(self.shape, dtype=self.dtype, device="meta")).shape)

    def __getitem__(self, index: Any) -> "LazyTensor":
        return self.view(lambda tensor: tensor[index])

    def narrow(self, dim: int, start: int, length: int) -> "LazyTensor":
        return self.view(lambda tensor: tensor.narrow(dim, start, length))

    def split(self, sizes: Sequence[int], dim: int = 0) -> list["LazyTensor"]:
        return [self.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]

    def chunk(self, parts: int, dim: int = 0) -> list["LazyTensor"]:
        if self.shape[dim] % parts:
            raise ValueError(f"axis {dim} of {self.shape} has no {parts} equal parts")
        return self.split([self.shape[dim] // parts] * parts, dim)

    def reshape(self, *shape: int) -> "LazyTensor":
        return self.view(lambda tensor: tensor.reshape(shape))

    def transpose(self, first: int = 0, second: int = 1) -> "LazyTensor":
        return self.view(lambda tensor: tensor.transpose(first, second))

    def to(self, dtype: torch.dtype) -> "LazyTensor":
        return self if dtype == self.dtype else self.map(lambda tensor: tensor.to(dtype), dtype=dtype)


def concatenate(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    """Join along an axis. Narrow the parts before joining them, not after: a read copies them all."""
    first = parts[0]
    if len(parts) == 1:
        return first
    dim %= first.ndim
    if len({(part.ndim, part.shape[:dim], part.shape[dim + 1 :]) for part in parts}) > 1:
        raise ValueError(f"shapes {[part.shape for part in parts]} cannot be joined on axis {dim}")
    shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
    dtype = first.dtype
    for part in parts:
        dtype = dtype if part.dtype == dtype else torch.promote_types(dtype, part.dtype)

    def load() -> torch.Tensor:
        return torch.cat([part.read().to(dtype) for part in parts], dim)

    def load_slices() -> Iterator[torch.Tensor]:
        for pieces in zip(*(part.slices() for part in parts), strict=True):
            yield torch.cat([piece.to(dtype) for piece in pieces], dim - 1)

    return LazyTensor(shape, dtype, load, load_slices if dim else None)

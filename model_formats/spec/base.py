"""What all parts of a spec have in common."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from service_core.options.build import Dtype


class Strict(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An unknown field may change the result, so it is refused. Defaults are not written, so they never change."""


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    # The name of a torch dtype.
    dtype: str
    # The axis that tensor parallelism splits; None if every rank has the whole tensor.
    axis: int | None = None
    # The most pieces that this axis can be cut into. With more ranks, neighbours keep copies of one piece.
    pieces: int | None = None


Tensors = Iterator[tuple[str, TensorInfo]]


class Residual(NamedTuple):
    """What a block needs to know of its stack."""

    hidden_size: int
    dtype: Dtype
    encoder_hidden_size: int | None


def out_of_range(**sizes: tuple[int, int]) -> list[str]:
    """Complaints about each (size, limit)."""
    return [
        f"the model's {name} is {size}, outside the supported 1 to {limit}"
        for name, (size, limit) in sizes.items()
        if not 1 <= size <= limit
    ]

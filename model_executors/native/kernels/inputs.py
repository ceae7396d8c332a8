"""What a packed matrix asks of its input before the product. Adapters read the input as it was."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

# A dynamic scale maps the largest magnitude to this. Int8 has half of its 255 steps on each side.
LARGEST = {"fp8": 448.0, "int8": 127.5, "nvfp4": 6.0}


@dataclass(frozen=True, slots=True)
class Inputs:
    """In this order. Where experts differ in a tensor, it has a row for each."""

    smoothing: Tensor | None = None  # [in] in float32: multiplies the input
    order: Tensor | None = None  # [columns] in int64: the input that each column of the weight reads
    rounding: Literal["fp8", "int8", "nvfp4"] | None = None
    # [1] in float32: the static scale; for NVFP4, that of the groups' scales. None where each token has its own.
    scale: Tensor | None = None
    group: int | None = None  # columns that share a dynamic scale; None for all

    @property
    def by_expert(self) -> bool:
        return any(tensor is not None and tensor.ndim > 1 for tensor in (self.smoothing, self.order, self.scale))

    @property
    def only_dynamic(self) -> bool:
        """Whether it asks for nothing but rounding, by scales that come from the input itself."""
        plain = self.smoothing is None and self.order is None and self.scale is None
        return plain and self.rounding in ("fp8", "int8")

    def arranged(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        """Smoothed and ordered. If `by_expert`, it gets a row for each entry of `experts`."""
        if self.by_expert and experts is not None and len(x) != experts.numel():
            x = x[:, None].expand(*experts.shape, -1).flatten(0, 1)
        if self.smoothing is not None:
            x = (x * for_rows(self.smoothing, experts)).to(x.dtype)
        if self.order is not None:
            x = torch.gather(x, 1, for_rows(self.order, experts).expand(len(x), -1))
        return x


# How a kernel may round its result for the product that reads it: to FP8 by a static scale, or as `Inputs` that are
# `only_dynamic` say.
Cast = float | Inputs | None


def static_scale(cast: Cast) -> float | None:
    """For a kernel that leaves dynamic rounding to the product."""
    return None if isinstance(cast, Inputs) else cast


def for_rows(tensor: Tensor, experts: Tensor | None) -> Tensor:
    """A tensor of `Inputs` as one row, or as a row for each entry of `experts`."""
    return tensor[None] if tensor.ndim == 1 or experts is None else tensor.index_select(0, experts.flatten())

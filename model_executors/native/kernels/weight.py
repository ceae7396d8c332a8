"""A projection's matrix in each of the forms that the kernels read."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from model_formats.spec.weight_formats import FP8_MAX

FP8 = torch.float8_e4m3fn
# Int4 columns share a scale and an offset in groups of this many, stored as 16 words of 8 nibbles.
# Nibble `j` of word `i` is column `16 * j + i`, so that one shift of a row of words gives adjacent columns.
GROUP = 128
GROUP_WORDS = 16
# Packing works on float32 copies, so it takes this many rows at a time.
_PACKED_ROWS = 4096


@dataclass(frozen=True, slots=True)
class Weight:
    """With experts, every tensor has one more axis in front."""

    values: Tensor  # [out, in] in `dtype`, FP8 or int8; or int4 as int32 words [out, groups * 16]
    dtype: torch.dtype  # of the input and the output
    columns: int
    bias: Tensor | None = None
    # FP8 and int8: [out] in float32; for FP8, one number repeated that includes `input_scale`.
    # Int4: [out, groups, 2] in float16: the step between nibbles, and the value of nibble 0.
    scale: Tensor | None = None
    input_scale: float | None = None  # FP8: the input is divided by this and cast
    halves: torch.ScriptObject | None = None  # on the CPU: holds the values, to be multiplied by `scale` [out]

    @property
    def rows(self) -> int:
        return self.values.shape[-2]

    def dequantize(self) -> Tensor:
        """The float32 matrix that multiplies the input, after the input's cast if it has one."""
        if self.scale is None:
            return self.values.float()
        if self.values.dtype != torch.int32:
            return self.values.float() * self.scale[..., None]
        words = self.values.unflatten(-1, (-1, 1, GROUP_WORDS))
        nibbles = ((words >> _nibble_shifts(words.device)) & 15).flatten(-2)
        step, offset = self.scale.float().chunk(2, -1)
        matrix: Tensor = nibbles * step + offset
        return matrix.flatten(-2)[..., : self.columns]


def to_fp8(x: Tensor, scale: float) -> Tensor:
    return (x.float() * (1 / scale)).clamp_(-FP8_MAX, FP8_MAX).to(FP8)


def dense_weight(matrix: Tensor, bias: Tensor | None = None) -> Weight:
    return Weight(matrix, matrix.dtype, matrix.shape[-1], bias)


def fp8_weight(
    values: Tensor, scale: Tensor, input_scale: float, dtype: torch.dtype, bias: Tensor | None = None
) -> Weight:
    """`scale` is [1], or [experts, 1]."""
    row_scales = (scale.float() * input_scale).expand(values.shape[:-1]).contiguous()
    return Weight(values, dtype, values.shape[-1], bias, row_scales, input_scale=input_scale)


def int8_weight(matrix: Tensor, bias: Tensor | None = None) -> Weight:
    return _packed(matrix, bias, _to_int8)


def int4_weight(matrix: Tensor, bias: Tensor | None = None) -> Weight:
    return _packed(matrix, bias, _to_int4)


def _packed(matrix: Tensor, bias: Tensor | None, pack: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Weight:
    pieces = [pack(rows.float()) for rows in matrix.flatten(0, -2).split(_PACKED_ROWS)]
    values, scale = (torch.cat(parts).unflatten(0, matrix.shape[:-1]) for parts in zip(*pieces, strict=True))
    return Weight(values, matrix.dtype, matrix.shape[-1], bias, scale)


def _to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scale = (rows.abs().amax(1) / 127).clamp_(min=torch.finfo(torch.float32).tiny)
    return (rows / scale[:, None]).round_().to(torch.int8), scale


def _to_int4(rows: Tensor) -> tuple[Tensor, Tensor]:
    groups = functional.pad(rows, (0, -rows.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    offset = groups.amin(2, keepdim=True).half()
    step = ((groups.amax(2, keepdim=True) - offset) / 15).clamp_(min=2**-24).half()
    nibbles = ((groups - offset) / step).round_().clamp_(0, 15).int().unflatten(2, (-1, GROUP_WORDS))
    words = (nibbles << _nibble_shifts(rows.device)).sum(2, dtype=torch.int32)
    return words.flatten(1), torch.cat([step, offset], 2)


def _nibble_shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 32, 4, dtype=torch.int32, device=device)[:, None]

"""A projection's matrix in each of the forms that the kernels read."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from model_executors.native.kernels.four_bit import (
    BLOCK,
    GROUPS,
    Coding,
    FourBit,
    decode,
    e2m1_numbers,
    pack_codes,
    pack_groups,
)
from model_executors.native.kernels.inputs import Cast, Inputs
from model_formats.spec.weight_formats import FP8_MAX, MXFP4_GROUP, NVFP4_GROUP, Codes

FP8 = torch.float8_e4m3fn
# Columns that share a step and an offset in `int4_weight`.
_INT4_GROUP = 128
# Rounding works on float32 copies, so it takes this many rows at a time.
_ROUNDED_ROWS = 4096


@dataclass(frozen=True, slots=True)
class Groups:
    """The scales of a weight that holds each code in a byte: signed for integers, and unsigned for floats."""

    codes: Codes
    size: int | None  # adjacent columns that share a scale; None for a whole row
    scales: Tensor  # [out, groups] in float32; they include the weight's `input_scale`, if it has one
    zeros: Tensor | None = None  # [out, groups] in int8
    blocks: Tensor | None = None  # [out / 128, groups]: `scales`, if every 128 rows share them

    def expanded(self, values: Tensor) -> Tensor:
        def by_column(tensor: Tensor) -> Tensor:
            return tensor.repeat_interleave(self.size, -1)[..., : values.shape[-1]] if self.size else tensor

        if self.codes == "nvfp4":
            numbers = e2m1_numbers(values)
        else:
            numbers = (values.view(FP8) if self.codes == "fp8" else values).float()
        return (numbers if self.zeros is None else numbers.sub_(by_column(self.zeros))).mul_(by_column(self.scales))


@dataclass(frozen=True, slots=True)
class Panels:
    """Goes with values that are laid out for `llvm/matmul.py`."""

    rows: int
    kernel: Callable[..., None]
    scratch_bytes: int  # for each token


@dataclass(frozen=True, slots=True)
class Weight:
    """With experts, every tensor has one more axis in front."""

    values: Tensor  # [out, in] in `dtype`, FP8 or int8; or words of 4-bit codes
    dtype: torch.dtype  # of the input and the output
    columns: int  # `inputs` may make them more than the map has inputs
    bias: Tensor | None = None
    # FP8 and int8: [out] in float32; for FP8, one number repeated that includes `input_scale`.
    # 4 bits: the words of each group.
    scale: Tensor | None = None
    input_scale: float | None = None  # FP8: the input is divided by this and cast
    halves: torch.ScriptObject | None = None  # on the CPU: holds the values, to be multiplied by `scale` [out]
    four_bit: FourBit | None = None
    groups: Groups | None = None  # in place of `scale`
    inputs: Inputs | None = None
    panels: Panels | None = None

    @property
    def rounds_inputs(self) -> bool:
        return self.input_scale is not None or (self.inputs is not None and self.inputs.rounding is not None)

    @property
    def input_cast(self) -> Cast:
        return self.inputs if self.inputs is not None and self.inputs.only_dynamic else self.input_scale

    @property
    def rows(self) -> int:
        layout = self.four_bit or self.panels
        return layout.rows if layout else self.values.shape[-2]

    def dequantize(self) -> Tensor:
        """The float32 matrix that multiplies the input, after the input's cast if it has one."""
        if self.groups is not None:
            return self.groups.expanded(self.values)
        if self.scale is None:
            return self.values.float()
        if self.four_bit is None:
            return self.values.float() * self.scale[..., None]
        return decode(self.values, self.scale, self.four_bit)[..., : self.columns]

    def narrowed(self, start: int, end: int) -> "Weight":
        """A copy of some columns. With 4 bits, it begins where the block of `start` does."""
        values, scale = self.values[..., start:end], self.scale
        if self.four_bit and scale is not None:
            blocks = slice(start // BLOCK, -(-end // BLOCK))
            start = blocks.start * BLOCK
            values, scale = self.values[..., blocks, :, :], _compact(scale[..., blocks, :, :])
        return replace(self, values=_compact(values), scale=scale, columns=end - start)


def has_fp8(device: torch.device) -> bool:
    """The CPU rounds to any type, and computes in floats."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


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
    values, scale = _rounded(matrix, _to_int8)
    return Weight(values, matrix.dtype, matrix.shape[-1], bias, scale)


def dynamic_int8_weight(matrix: Tensor, bias: Tensor | None = None) -> Weight:
    """Each token's input is rounded too."""
    values, scale = _rounded(matrix, _to_int8)
    groups = Groups("int8", None, scale[..., None])
    return Weight(values, matrix.dtype, matrix.shape[-1], bias, groups=groups, inputs=Inputs(rounding="int8"))


def int4_weight(matrix: Tensor, bias: Tensor | None = None) -> Weight:
    """Rounds each group to 16 even steps from its least value to its greatest."""
    codes, groups = _rounded(matrix, _to_int4)
    return _four_bit_weight(codes, groups, "offset", _INT4_GROUP, matrix.dtype, bias)


def zero_point_weight(
    codes: Tensor, steps: Tensor, zeros: Tensor, group: int, dtype: torch.dtype, bias: Tensor | None = None
) -> Weight:
    """`(codes - zeros) * steps`, as GPTQ and AWQ have it.

    Codes are bytes [out, in]. Steps and zero points are [out, groups], and are held in float16.
    """
    held = next((size for size in reversed(GROUPS) if group % size == 0), BLOCK if steps.shape[-1] == 1 else None)
    if held is None:
        raise ValueError(f"A group of 4-bit weights must be a multiple of {GROUPS[0]} columns, not {group}")
    groups = torch.stack([steps.half(), zeros.half()], -1).repeat_interleave(-(-group // held), -2)
    return _four_bit_weight(codes, groups[..., : -(-codes.shape[-1] // held), :], "zero", held, dtype, bias)


def mxfp4_weight(codes: Tensor, exponents: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Weight:
    """Bytes of one E2M1 code each [out, in], and an E8M0 byte for every 32 columns."""
    return _four_bit_weight(codes, exponents[..., None], "mxfp4", MXFP4_GROUP, dtype, bias)


def nvfp4_weight(codes: Tensor, scales: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Weight:
    """Bytes of one E2M1 code each [out, in], and a scale for every 16 columns, which is held in float16."""
    pairs = functional.pad(scales.half(), (0, scales.shape[-1] % 2)).unflatten(-1, (-1, 2))
    return _four_bit_weight(codes, pairs, "nvfp4", 2 * NVFP4_GROUP, dtype, bias)


def _four_bit_weight(
    codes: Tensor, groups: Tensor, coding: Coding, group: int, dtype: torch.dtype, bias: Tensor | None
) -> Weight:
    rows, columns = codes.shape[-2:]
    form = FourBit(coding, group, rows)
    return Weight(pack_codes(codes), dtype, columns, bias, pack_groups(groups, group), four_bit=form)


def _rounded(matrix: Tensor, round_rows: Callable[[Tensor], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    pieces = [round_rows(rows.float()) for rows in matrix.flatten(0, -2).split(_ROUNDED_ROWS)]
    values, scale = (torch.cat(parts).unflatten(0, matrix.shape[:-1]) for parts in zip(*pieces, strict=True))
    return values, scale


def _to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scale = (rows.abs().amax(1) / 127).clamp_(min=torch.finfo(torch.float32).tiny)
    return (rows / scale[:, None]).round_().to(torch.int8), scale


def _to_int4(rows: Tensor) -> tuple[Tensor, Tensor]:
    groups = functional.pad(rows, (0, -rows.shape[1] % _INT4_GROUP)).unflatten(1, (-1, _INT4_GROUP))
    offset = groups.amin(2, keepdim=True).half()
    step = ((groups.amax(2, keepdim=True) - offset) / 15).clamp_(min=2**-24).half()
    codes = ((groups - offset) / step).round_().clamp_(0, 15).to(torch.uint8)
    return codes.flatten(1)[:, : rows.shape[1]], torch.cat([step, offset], 2)


def _compact(part: Tensor) -> Tensor:
    return part.clone(memory_format=torch.contiguous_format)

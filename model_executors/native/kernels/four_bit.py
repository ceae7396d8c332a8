"""How a matrix of 4-bit codes lies in memory: as the tensor cores' threads want it, so that none has to shuffle.

The matrix is cut into strips of 16 rows and blocks of 128 columns, padded with zeros, and each block of a strip is
one run of memory. There a row is 16 words of 8 codes. Column `32 i + 8 j + 2 c + h` is in word `4 c + i`, at bit
`4 j + 16 h`: thread `c` of the four that share a row reads 16 adjacent bytes, and one shift and mask gives it two
adjacent columns. A word stays within 32 columns, the smallest group that can have a scale of its own.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

STRIP = 16
BLOCK = 128
BLOCK_WORDS = 16
GROUPS = (32, 64, 128)

# What code `q` stands for, and what a group holds:
#   "offset": q * step + offset, both in float16
#   "zero":   (q - zero) * step, both in float16, with a whole zero point (GPTQ, AWQ)
#   "mxfp4":  the E2M1 number q times 2 ** (exponent - 127), with the exponent in a byte
#   "nvfp4":  the E2M1 number q times a scale; 32 columns hold those of their two halves, in float16
Coding = Literal["offset", "zero", "mxfp4", "nvfp4"]
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class FourBit(NamedTuple):
    coding: Coding
    group: int
    rows: int


def pack_codes(codes: Tensor) -> Tensor:
    """Bytes of 0 to 15 [..., rows, columns], as int32 words [..., strips, blocks, 16, 16]."""
    by_place: Tensor = _tiled(codes, BLOCK).unflatten(-1, (4, 2, 2, 4, 2))  # i, j // 2, j % 2, c, h
    pairs = by_place[..., 0, :, :] | by_place[..., 1, :, :] << 4
    return pairs.movedim((-4, -3), (-3, -1)).flatten(-4).contiguous().view(torch.int32)


def pack_groups(groups: Tensor, group: int) -> Tensor:
    """What each group holds, [..., rows, groups, numbers], as int32 words [..., strips, blocks, 16, words]."""
    return _tiled(groups.flatten(-2), BLOCK // group * groups.shape[-1]).contiguous().view(torch.int32)


def decode(words: Tensor, groups: Tensor, form: FourBit) -> Tensor:
    """The float32 matrix, with the columns that pad its last block."""
    pairs = words.view(torch.uint8).unflatten(-1, (4, 4, 2, 2)).movedim((-3, -1), (-4, -3))
    codes = _untiled(torch.stack([pairs & 15, pairs >> 4], -3).flatten(-5), form.rows).unflatten(-1, (-1, form.group))
    if form.coding == "mxfp4":
        exponents = _untiled(groups.view(torch.uint8), form.rows)[..., None]
        return (e2m1_numbers(codes) * (exponents.int() << 23).view(torch.float32)).flatten(-2)
    if form.coding == "nvfp4":
        scales = _untiled(groups.view(torch.float16), form.rows).float()
        return e2m1_numbers(codes).flatten(-2) * scales.repeat_interleave(form.group // 2, -1)
    step, other = _untiled(groups.view(torch.float16), form.rows).float().unflatten(-1, (-1, 2)).chunk(2, -1)
    matrix: Tensor = codes * step + other if form.coding == "offset" else (codes - other) * step
    return matrix.flatten(-2)


def e2m1_numbers(codes: Tensor) -> Tensor:
    return torch.tensor([*_E2M1, *(-number for number in _E2M1)], device=codes.device)[codes.int()]


def _tiled(matrix: Tensor, width: int) -> Tensor:
    padded = functional.pad(matrix, (0, -matrix.shape[-1] % width, 0, -matrix.shape[-2] % STRIP))
    tiles: Tensor = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, STRIP))
    return tiles.transpose(-3, -2)


def _untiled(tiles: Tensor, rows: int) -> Tensor:
    return tiles.transpose(-3, -2).flatten(-2).flatten(-3, -2)[..., :rows, :]

"""A weight-only matrix in its float type, for batches so large that cuBLAS repays the extra pass."""

import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.triton.byte_groups import expand_bytes
from model_executors.native.kernels.triton.four_bit import BLOCK, STRIP, first_lines, load_blocks
from model_executors.native.kernels.weight import Weight

_ROWS = 32


def expand(weight: Weight) -> Tensor:
    out, form = weight.values.new_empty(weight.rows, weight.columns, dtype=weight.dtype), weight.four_bit
    groups = weight.groups
    _expand[(triton.cdiv(weight.columns, BLOCK.value), triton.cdiv(weight.rows, _ROWS))](
        weight.values, weight.scale, groups and groups.scales, groups and groups.zeros,
        out, weight.rows, weight.columns,
        CODING=form and form.coding, GROUP=groups.size if groups else form and form.group,
        PTX=out.is_cuda, ROWS=_ROWS,
    )  # fmt: skip
    return out


@triton.jit
def _expand(
    w_ptr, scale_ptr, groups_ptr, zeros_ptr, out_ptr, height, width,
    CODING: tl.constexpr, GROUP: tl.constexpr, PTX: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], height - 1).to(tl.int64)
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    if groups_ptr is not None:
        groups = rows if GROUP is None else rows * tl.cdiv(width, GROUP) + tl.minimum(columns, width - 1) // GROUP
        w = expand_bytes(tl.load(w_ptr + rows * width + columns, columns < width), groups_ptr, zeros_ptr, groups)
    elif CODING is None:
        w = tl.load(w_ptr + rows * width + columns, columns < width).to(tl.float32) * tl.load(scale_ptr + rows)
    else:
        lines = first_lines(rows, 0, height, tl.num_programs(0)) + tl.program_id(0) * STRIP
        w = load_blocks(w_ptr, scale_ptr, lines, out_ptr.dtype.element_ty, CODING, GROUP, PTX)
    tl.store(out_ptr + rows * width + columns, w, columns < width)

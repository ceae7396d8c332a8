"""Matrix products, on weights that lie in the order in which they are read.

A panel is two registers' worth of rows, stored column by column. A thread takes whole panels, and keeps the sums of a
tile of tokens in registers. With few tokens, a product takes as long as reading its weight, and a core reads faster
from several places at once. So the columns are dealt out to streams, each of which runs through all panels.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial, reduce
from itertools import cycle, product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from model_executors.native.kernels import reference
from model_executors.native.kernels.inputs import LARGEST, Inputs
from model_executors.native.kernels.llvm import amx, compiler
from model_executors.native.kernels.llvm.compiler import Kernel, Target, compile_kernel
from model_executors.native.kernels.llvm.language import (
    CACHE_LINE,
    F16,
    F32,
    I8,
    I16,
    I32,
    Pointer,
    Program,
    Value,
    Variable,
    vector,
)
from model_executors.native.kernels.llvm.team import TeamProgram
from model_executors.native.kernels.reference.packing import has_own_arithmetic
from model_executors.native.kernels.weight import Panels, Weight

# bfloat16 is read as the upper half of a float32.
_ELEMENTS = {torch.float32: F32, torch.bfloat16: I16, torch.float16: F16, torch.int8: I8, torch.uint8: I8}
_STREAMS = 8
# Between streams, so that they do not fall on the same sets of a cache.
_GAP_BYTES = 5 * CACHE_LINE
_COLUMN_MULTIPLE = 4 * _STREAMS
# Tokens whose sums fit in the registers together, by the lanes of a register.
_TILES = {8: (6, 4, 2, 1), 16: (8, 4, 2, 1)}
# AMX takes two whole tiles, then one that may be part empty. For the last few tokens VNNI is as fast.
_AMX_TILES = (2 * amx.ROWS, amx.ROWS, 2, 1)
_LEAST_FOR_AMX = 3
# A block of the input goes through all panels before the next does, and stays in the second-level cache. It has this
# many bytes for each lane, since processors with wider registers have larger caches.
_BLOCK_BYTES = 2**15
_SLICE_COLUMNS = 1024
_LEAST_BLOCK_TILES = 8
_PREFETCH_BYTES = 1024
_CHECKED_ROWS = 256
# Before a token's rounded inputs: their scale in float32, and what its sums start from in int32.
_HEADER_BYTES = 64

# From which step of the streams to which.
_Span = tuple[Value, Value]


class _Form(NamedTuple):
    """All that a kernel is compiled for."""

    target: Target
    dtype: torch.dtype  # of the panels
    columns: int
    ragged: bool  # the last panel is not full
    scaled: bool
    biased: bool
    integer: bool  # each token's input is rounded to int8, and the sums are integers

    @property
    def depth(self) -> int:
        """Neighbouring columns that one instruction multiplies and adds up."""
        return 1 if not self.integer else 4 if self.target.vnni else 2

    @property
    def amx(self) -> bool:
        return self.integer and self.target.amx

    @property
    def token_bytes(self) -> int:
        return _HEADER_BYTES * self.integer + 4 * self.columns // self.depth


def prepare(weight: Weight) -> Weight:
    if not _has_kernel(weight):
        return reference.prepare(weight)
    target, integer = compiler.host(), weight.inputs is not None
    scale = weight.scale if weight.groups is None else weight.groups.scales[:, 0].contiguous()
    bias = None if weight.bias is None else weight.bias.float().contiguous()
    values = _narrowest(weight.values) if weight.values.dtype == torch.float32 else weight.values
    if integer and target.vnni:
        # VNNI multiplies unsigned bytes by signed ones.
        values = values.view(torch.uint8) ^ 128
    rows, width = weight.rows, 2 * target.lanes
    form = _Form(target, values.dtype, weight.columns, rows % width > 0, scale is not None, bias is not None, integer)
    padded = functional.pad(values, (0, 0, 0, -rows % width)) if form.ragged else values
    dealt = padded.reshape(len(padded) // width, width, -1, _STREAMS, form.depth).permute(3, 0, 2, 1, 4)
    values = values.new_zeros(_STREAMS, dealt[0].numel() + _GAP_BYTES // values.itemsize)
    values[:, : dealt[0].numel()].view(dealt.shape).copy_(dealt)
    panels = Panels(rows, _kernel(form), form.token_bytes * integer)
    return replace(weight, values=values, scale=scale, bias=bias, groups=None, panels=panels)


def project(x: Tensor, weight: Weight) -> Tensor:
    panels, scale, bias = weight.panels, weight.scale, weight.bias
    if panels is None:
        return reference.project(x, weight)
    tokens, columns = x.shape
    if columns != weight.columns:
        raise ValueError(f"The input has {columns} columns, and the weight {weight.columns}")
    x = (x if x.dtype is torch.float32 else x.float()).contiguous()
    out = torch.empty(tokens, panels.rows, dtype=torch.float32)
    scratch = torch.empty(tokens + amx.ROWS, panels.scratch_bytes, dtype=torch.uint8) if panels.scratch_bytes else x
    panels.kernel(
        torch.get_num_threads(), x, scratch, weight.values, scale, bias, out, tokens, panels.rows, weight=weight
    )
    return out if weight.dtype is torch.float32 else out.to(weight.dtype)


def _has_kernel(weight: Weight) -> bool:
    if weight.values.ndim != 2 or weight.columns % _COLUMN_MULTIPLE or weight.four_bit or weight.input_scale:
        return False
    if (groups := weight.groups) and (groups.codes != "int8" or groups.size or groups.zeros is not None):
        return False
    if (inputs := weight.inputs) is None:
        return not has_own_arithmetic(weight.dtype)
    by_token = all(part is None for part in (inputs.smoothing, inputs.order, inputs.scale, inputs.group))
    return groups is not None and by_token and inputs == Inputs(rounding="int8")


def _narrowest(matrix: Tensor) -> Tensor:
    """In 16 bits if that changes no value, as for a model that was trained in them."""
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(rows.to(dtype).float(), rows) for rows in matrix.split(_CHECKED_ROWS)):
            return matrix.to(dtype)
    return matrix


@cache
def _kernel(form: _Form) -> Kernel:
    parameters = (F32, I8, _ELEMENTS[form.dtype], F32, F32, F32, int, int)
    return compile_kernel(form.target, parameters, partial(_product, form))


def _product(
    form: _Form,
    program: TeamProgram,
    x: Pointer,
    operands: Pointer,
    values: Pointer,
    scale: Pointer,
    bias: Pointer,
    out: Pointer,
    tokens: Value,
    rows: Value,
) -> None:
    """`operands` is `x` itself, or room for its rounded form."""
    lanes, tiles = form.target.lanes, _AMX_TILES if form.amx else _TILES[form.target.lanes]
    if form.integer:
        with program.share(tokens) as token:
            _round(form, program, x + token * form.columns, operands + token * form.token_bytes)

    # Of one stream, in elements.
    panels, panel_size = (rows + 2 * lanes - 1) // (2 * lanes), 2 * lanes * form.columns // _STREAMS
    stride = panels * panel_size + _GAP_BYTES // form.dtype.itemsize
    # Float sums of many tokens go through `out` after each slice of the columns. Integers take less room.
    steps = form.columns // form.depth // _STREAMS
    slices = 1 if form.integer else -(-form.columns // _SLICE_COLUMNS)
    block = tiles[0] * max(_BLOCK_BYTES * lanes * slices // form.token_bytes // tiles[0], _LEAST_BLOCK_TILES)
    slice_steps = program.index(steps).replaced(tokens > tiles[0], -(-steps // slices))

    def finish(panel: Value, span: _Span, token: Value, half: int, total: Value) -> None:
        row = (panel * 2 + half) * lanes
        mask = program.arange(lanes) < (rows - row).to(I32) if form.ragged else None
        target = out + token * rows + row
        if form.integer:
            header = operands + token * form.token_bytes
            total = (total + header.view(I32)[1]).to(F32) * header.view(F32)[0]
        if form.scaled:
            total *= (scale + row).load(lanes, mask)
        result = Variable(total + (bias + row).load(lanes, mask) if form.biased else total)
        if slices > 1:
            with program.when(span[0] > 0):
                result.value = total + target.load(lanes, mask)
        target.store(result.value, mask)

    def through_panel(panel: Value, span: _Span, first: Value, end: Value) -> None:
        # One pass over a panel fetches a little ahead of itself. Several passes fetch the next panel between them.
        passes, step_size = (end - first + tiles[0] - 1) // tiles[0], 2 * lanes * form.depth
        distance = program.index(_PREFETCH_BYTES // form.dtype.itemsize).replaced(passes > 1, panel_size)
        done, ahead = Variable(first), Variable(span[0] * step_size + distance)
        reader = _Reader(form, values + panel * panel_size, stride, span, ahead, program.index(step_size) // passes)
        for size in tiles:
            least = _LEAST_FOR_AMX if size == amx.ROWS else size
            with program.loop(done.value, end - (least - 1), size) as token:
                inputs = operands + token * form.token_bytes
                if size >= amx.ROWS:
                    sums = _amx_tile(form, program, inputs, size, reader)
                    with program.loop(0, (end - token).at_most(size)) as index:
                        for half in range(2):
                            finish(panel, span, token + index, half, (sums + (index * 2 + half) * lanes).load(lanes))
                else:
                    for (offset, half), total in _tile(form, program, inputs, size, reader).items():
                        finish(panel, span, token + offset, half, total)
                done.value = token + size

    with (
        amx.configured(program, tokens > _LEAST_FOR_AMX - 1, 4 * _STREAMS) if form.amx else nullcontext(),
        program.loop(0, tokens, block) as first,
        program.loop(0, steps, slice_steps) as step,
        program.share(panels) as panel,
    ):
        through_panel(panel, (step, (step + slice_steps).at_most(steps)), first, (first + block).at_most(tokens))


class _Reader(NamedTuple):
    """Of one panel. Offsets count its elements."""

    form: _Form
    start: Pointer
    stride: Value  # from one stream to the next
    span: _Span
    ahead: Variable  # where to prefetch next
    pace: Value

    @contextmanager
    def steps(self) -> Iterator[tuple[Value, Pointer]]:
        """A loop that takes `depth` columns from each stream. It gives the first one's word of input, and weights."""
        form, size = self.form, 2 * self.form.target.lanes * self.form.depth
        with self.start.program.loop(*self.span) as step:
            # Float products have no time to spare for a second line, and the processor brings its neighbour anyway.
            for stream in range(_STREAMS):
                (self.start + self.stride * stream + self.ahead.value).prefetch(size if form.integer else CACHE_LINE)
            self.ahead.value += self.pace
            yield step * _STREAMS, self.start + step * size


def _tile(
    form: _Form, program: Program, operands: Pointer, tokens: int, reader: _Reader
) -> dict[tuple[int, int], Value]:
    """The sums of each token with each half of a panel."""
    lanes, width = form.target.lanes, form.target.lanes * form.depth
    words = (operands + _HEADER_BYTES).view(I32) if form.integer else operands.view(F32)
    zeros, places = program.constant(0, words.element, lanes), list(product(range(tokens), range(2)))
    # An addition waits for the one before it, so few tokens keep several sums each.
    chains = [{place: Variable(zeros) for place in places} for _ in range(max(4 // tokens, 1))]
    with reader.steps() as (first, weights):
        own = words + first
        for stream, sums in zip(range(_STREAMS), cycle(chains)):
            column = weights + reader.stride * stream
            halves = [_widened(form, (column + half * width).load(width)) for half in range(2)]
            for token in range(tokens):
                word = own[token * form.token_bytes // 4 + stream].broadcast(lanes)
                for half in range(2):
                    sums[token, half].value = _multiply_add(form, program, halves[half], word, sums[token, half].value)
    return {place: reduce(Value.__add__, (sums[place].value for sums in chains)) for place in places}


def _amx_tile(form: _Form, program: Program, operands: Pointer, tokens: int, reader: _Reader) -> Pointer:
    """The same sums, as [tokens, rows of a panel] in memory. Tokens past the last give sums that nothing reads."""
    lanes, places = form.target.lanes, list(product(range(tokens // amx.ROWS), range(2)))
    for part, half in places:
        amx.zero(program, amx.SUMS[part][half])
    with reader.steps() as (first, weights):
        for half in range(2):
            amx.load(amx.WEIGHTS[half], weights + half * CACHE_LINE, reader.stride)
        for part, half in places:
            if not half:
                inputs = operands + (_HEADER_BYTES + part * amx.ROWS * form.token_bytes) + first * 4
                amx.load(amx.INPUTS[part], inputs, form.token_bytes)
            amx.multiply_add(program, amx.SUMS[part][half], amx.INPUTS[part], amx.WEIGHTS[half])
    sums = program.array(I32, tokens * 2 * lanes)
    for part, half in places:
        amx.store(amx.SUMS[part][half], sums + (part * 2 * amx.ROWS + half) * lanes, 2 * CACHE_LINE)
    return sums


def _widened(form: _Form, stored: Value) -> Value:
    if form.integer:
        return stored if form.target.vnni else stored.to(I16)
    return (stored.to(I32) << 16).view(F32) if form.dtype == torch.bfloat16 else stored.to(F32)


def _multiply_add(form: _Form, program: Program, weights: Value, inputs: Value, total: Value) -> Value:
    lanes = form.target.lanes
    if not form.integer:
        return weights.fma(inputs, total)
    if form.target.vnni:
        return program.call("llvm.x86.avx512.vpdpbusd.512", vector(I32, lanes), total, weights.view(I32, lanes), inputs)
    # Without VNNI, the instruction for bytes saturates at 16 bits. This one, for words, is exact.
    name = "llvm.x86.avx512.pmaddw.d.512" if lanes == 16 else "llvm.x86.avx2.pmadd.wd"
    return total + program.call(name, vector(I32, lanes), weights, inputs.view(I16, 2 * lanes))


def _round(form: _Form, program: Program, x: Pointer, operand: Pointer) -> None:
    """One token, as `reference.rounding` does."""
    lanes = form.target.lanes
    # Magnitudes order as their bits do, with NaN above all, so that it reaches the output through the scale.
    largest, total = (Variable(program.constant(0, I32, lanes)) for _ in range(2))
    with program.loop(0, form.columns, lanes) as column:
        largest.value = largest.value.at_least((x.view(I32) + column).load(lanes) & 0x7FFFFFFF)
    scale = largest.value.max().view(F32) / LARGEST["int8"]
    step = scale.at_least(torch.finfo(torch.float32).tiny)
    codes = (operand + _HEADER_BYTES).view(I8 if form.target.vnni else I16)
    with program.loop(0, form.columns, lanes) as column:
        rounded = ((x + column).load(lanes) / step).intrinsic("roundeven").intrinsic("minnum", 127).to(I32)
        total.value += rounded
        (codes + column).store(rounded.to(codes.element))
    operand.store(scale)
    (operand + 4).store(total.value.sum() * (-128 if form.target.vnni else 0))

"""Mamba-2 and the gated delta rule. A program holds some rows of one head's matrix while it walks one run.

A prompt is walked in chunks. What a chunk's tokens do to each other does not depend on the state, so `_relate` works
that out for all chunks at once, and leaves only a few products to the walk.
"""

from functools import cached_property
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.protocol import TILE_SIZE, Norm
from model_executors.native.kernels.recurrence import Recurrence, Runs, States
from model_executors.native.kernels.triton.convolution import convolve, kept_tokens, state_offsets, state_shape
from model_executors.native.kernels.triton.launch import inverse, is_hopper, narrow, new_result

# The least that a product takes on each side.
_LEAST_SIDE = 16
# A graph has room for far more decoded tokens than most steps have, and even idle programs take time.
_ENTRIES_AT_ONCE = 64
_NORMED_AT_ONCE = 2048


class Tuning(NamedTuple):
    chunk: int
    rows: int
    warps: int
    stages: int
    registers: int | None = None


def tuning(vqk: Tensor, block: int, tiles: bool) -> Tuning:
    if not tiles:
        return Tuning(1, 8 if block <= 128 else 4, 1, 1, 128)
    # Of the 16-bit types only bfloat16 has the range of a state, so the others are multiplied in float32.
    if vqk.dtype != torch.bfloat16:
        return Tuning(_LEAST_SIDE, 32, 4, 1)
    return Tuning(64, 64, 4, 2) if is_hopper(vqk.device) and block <= 128 else Tuning(32, 64, 4, 1)


class TritonRecurrence:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._results: dict[int, Tensor] = {}

    def scan(self, vqk: Tensor, gates: Tensor, layer: Recurrence, states: States) -> Tensor:
        batch, runs = self._batch, self._runs
        mixed = convolve(vqk, batch, runs, layer, states)
        # One buffer for all layers. No kernel writes the rows of padding, so they stay zero.
        if layer.values not in self._results:
            self._results[layer.values] = vqk.new_zeros(len(vqk), layer.values)
        out, block = self._results[layer.values], max(triton.next_power_of_2(layer.key_size), _LEAST_SIDE)
        inputs = mixed, gates, layer.rate, layer.dt_bias, batch.rows, batch.positions, runs.lengths, states.table
        constants = {"GATE_STRIDE": gates.stride(0), "HEADS": layer.heads, "GROUPS": layer.groups, "BLOCK": block}
        constants |= {"VALUE_SIZE": layer.value_size, "DELTA": layer.skip is None}
        for tiles, room, entries in self._sections:
            tuned, relations, decays = tuning(vqk, block, tiles is not None), None, None
            if tiles is not None:
                operand = torch.bfloat16 if vqk.dtype == torch.bfloat16 else torch.float32
                relations = vqk.new_empty(layer.heads, len(vqk), 1 + (layer.skip is None), tuned.chunk, dtype=operand)
                decays = vqk.new_empty(layer.heads, 2, len(vqk), dtype=torch.float32)
                _relate[(room * TILE_SIZE // tuned.chunk * layer.heads,)](
                    *inputs, tiles, runs.starts, relations, decays, len(vqk), **constants, CHUNK=tuned.chunk,
                    SIZE=layer.key_size, COLUMNS=states.table.shape[1], PARTS=TILE_SIZE // tuned.chunk,
                    LEVELS=tuned.chunk.bit_length() - 1,
                )  # fmt: skip
            _scan[(layer.heads * triton.cdiv(layer.value_size, tuned.rows), min(room, _ENTRIES_AT_ONCE))](
                *inputs, tiles, entries, relations, decays, out, layer.skip, states.data,
                len(vqk), states.first, states.data.shape[1], **constants, **state_shape(states), CHUNK=tuned.chunk,
                ROWS=tuned.rows, num_warps=tuned.warps, num_stages=tuned.stages, maxnreg=tuned.registers,
            )  # fmt: skip
        return out

    @cached_property
    def _sections(self) -> list[tuple[Tensor | None, int, Tensor]]:
        """The decoded tokens and the tiles: the batch's room for them, and how many come before the padding."""
        batch = self._batch
        both = (None, batch.decode_lens), (batch.tiles, batch.tiles[:, 1])
        return [(tiles, len(lengths), (lengths > 0).sum()) for tiles, lengths in both if len(lengths)]

    @cached_property
    def _runs(self) -> Runs:
        return Runs.of(self._batch)


def gated_norm(y: Tensor, z: Tensor, norm: Norm, size: int, gate_first: bool, fp8_scale: float | None = None) -> Tensor:
    out, block = new_result(y, y.shape[1], fp8_scale), triton.next_power_of_2(size)
    groups = max(1, _NORMED_AT_ONCE // block)
    _gated_norm[(len(y), triton.cdiv(y.shape[1], size * groups))](
        y, z, norm.weight, out, norm.epsilon, inverse(fp8_scale),
        WIDTH=y.shape[1], Z_STRIDE=z.stride(0), SIZE=size, GATE_FIRST=gate_first, GROUPS=groups, BLOCK=block,
        num_warps=min(groups * block // 512, 16),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["total"])
def _relate(
    mixed_ptr, gates_ptr, rate_ptr, dt_bias_ptr, rows_ptr, positions_ptr, lengths_ptr, table_ptr,
    tiles_ptr, starts_ptr, relations_ptr, decays_ptr, total,
    GATE_STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
    VALUE_SIZE: tl.constexpr, DELTA: tl.constexpr, CHUNK: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
    PARTS: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    """For each token t of a chunk, without drafts.

    `relations`: how much its query reads of what each token s adds. For the delta rule also how much of each s's
    error it adds itself. `decays`: how much is left of the state at t, and of what t adds at the chunk's end.
    """
    CHANNELS: tl.constexpr = HEADS * VALUE_SIZE + 2 * GROUPS * SIZE
    head, part = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    count = tl.load(tiles_ptr + part // PARTS * 2 + 1) - part % PARTS * CHUNK
    if count <= 0:
        return
    first = tl.load(tiles_ptr + part // PARTS * 2) + part % PARTS * CHUNK
    start = tl.load(starts_ptr + first)
    own_ptr = table_ptr + tl.load(rows_ptr + start) * COLUMNS
    kept = kept_tokens(own_ptr, tl.load(positions_ptr + start), tl.load(lengths_ptr + start))
    end = tl.minimum(first + count, start + kept)
    tokens, columns = first.to(tl.int64) + tl.arange(0, CHUNK), tl.arange(0, BLOCK)[None, :]
    live, t, s = tokens < end, tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    q_ptr = mixed_ptr + tokens[:, None] * CHANNELS + HEADS * VALUE_SIZE + head // (HEADS // GROUPS) * SIZE + columns
    q = tl.load(q_ptr, live[:, None] & (columns < SIZE), 0.0)
    k = tl.load(q_ptr + GROUPS * SIZE, live[:, None] & (columns < SIZE), 0.0)
    logs, weights = _gates(gates_ptr + tokens * GATE_STRIDE, live, rate_ptr, dt_bias_ptr, head, HEADS, DELTA)

    if relations_ptr.dtype.element_ty == tl.float32:
        # Differences of their sums would lose digits that float32 results show.
        logs = logs.to(tl.float64)
    sums = tl.cumsum(logs, 0)
    left = tl.exp(tl.where(t >= s, (sums[:, None] - sums[None, :]).to(tl.float32), -float("inf")))
    left_at_end = tl.exp((tl.min(sums, 0) - sums).to(tl.float32))
    reads = left * _dot(q, tl.trans(k), None, q.dtype)
    relations_ptr += (head * total + tokens[:, None]) * (CHUNK + CHUNK * DELTA) + s
    if DELTA:
        # Inverts 1 - n, by joining the inverses of its diagonal blocks in pairs. With keys of length 1 the entries
        # are small, so the more exact of the 16-bit types can hold them.
        OPERAND: tl.constexpr = tl.float16 if q.dtype == tl.bfloat16 else q.dtype
        n = tl.where(t > s, -weights[:, None] * left * _dot(k, tl.trans(k), None, q.dtype), 0.0)
        solver = tl.where(t == s, 1.0, tl.where((t ^ s) == 1, n, 0.0))
        for level in tl.static_range(1, LEVELS):
            between = _dot(tl.where((t ^ s) >> level == 1, n, 0.0), solver, None, OPERAND)
            solver = _dot(solver, between, solver, OPERAND)
        tl.store(relations_ptr + CHUNK, solver * weights[None, :], live[:, None])
    else:
        reads, left_at_end = reads * weights[None, :], left_at_end * weights
    tl.store(relations_ptr, reads, live[:, None])
    decays_ptr += 2 * head * total + tokens
    tl.store(decays_ptr, tl.exp(sums.to(tl.float32)), live)
    tl.store(decays_ptr + total, left_at_end, live)


@triton.jit(do_not_specialize=["total", "first", "blocks"])
def _scan(
    mixed_ptr, gates_ptr, rate_ptr, dt_bias_ptr, rows_ptr, positions_ptr, lengths_ptr, table_ptr,
    tiles_ptr, entries_ptr, relations_ptr, decays_ptr, out_ptr, skip_ptr, state_ptr, total, first, blocks,
    GATE_STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
    VALUE_SIZE: tl.constexpr, DELTA: tl.constexpr, LANES: tl.constexpr, ABREAST: tl.constexpr, SIZE: tl.constexpr,
    COLUMNS: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = (VALUE_SIZE + ROWS - 1) // ROWS
    VALUES: tl.constexpr = HEADS * VALUE_SIZE
    CHANNELS: tl.constexpr = VALUES + 2 * GROUPS * SIZE
    head, rows = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, BLOCK)
    has_row, has_column = rows < VALUE_SIZE, columns < SIZE
    v_at, q_at = head * VALUE_SIZE + rows, VALUES + head // (HEADS // GROUPS) * SIZE + columns
    for entry in range(tl.program_id(1), tl.load(entries_ptr).to(tl.int32), tl.num_programs(1)):
        start = tl.cast(entry if tiles_ptr is None else tl.load(tiles_ptr + 2 * entry), tl.int64)
        count, position = tl.load(lengths_ptr + start), tl.load(positions_ptr + start)
        own_ptr = table_ptr + tl.load(rows_ptr + start) * COLUMNS
        # Only the tile or the decoded token that begins a run has work.
        if count > 0:
            kept = kept_tokens(own_ptr, position, count)
            offsets = state_offsets(own_ptr, first + v_at, has_row, blocks, LANES, ABREAST, SIZE)
            matrix_ptr, inside = state_ptr + offsets[:, None] + columns[None, :], has_row[:, None] & has_column[None, :]
            state = tl.where(position > 0, tl.load(matrix_ptr, inside, 0.0), 0.0)
            done = 0
            if tiles_ptr is not None and kept > 0:
                state = _walk_chunks(
                    state, mixed_ptr + start * CHANNELS, out_ptr + start * VALUES,
                    relations_ptr + (head * total + start) * (CHUNK + CHUNK * DELTA),
                    decays_ptr + 2 * head * total + start, skip_ptr, head, v_at, q_at, has_row, has_column,
                    kept, total, VALUES, GROUPS, SIZE, CHUNK, DELTA,
                )  # fmt: skip
                tl.store(matrix_ptr, state, inside)
                done = kept
            while done < count:
                token = start + done
                v = tl.load(mixed_ptr + token * CHANNELS + v_at, has_row, 0.0).to(tl.float32)
                q = tl.load(mixed_ptr + token * CHANNELS + q_at, has_column, 0.0).to(tl.float32)
                k = tl.load(mixed_ptr + token * CHANNELS + GROUPS * SIZE + q_at, has_column, 0.0).to(tl.float32)
                log, weight = _gates(gates_ptr + token * GATE_STRIDE, True, rate_ptr, dt_bias_ptr, head, HEADS, DELTA)
                state *= tl.exp(log)
                added = v - tl.sum(state * k[None, :], 1) if DELTA else v
                state += (weight * added)[:, None] * k[None, :]
                y = _finished(tl.sum(state * q[None, :], 1), v, skip_ptr, head, SIZE)
                tl.store(out_ptr + token * VALUES + v_at, y, has_row)
                done += 1
                if done == kept:
                    tl.store(matrix_ptr, state, inside)


@triton.jit
def _walk_chunks(
    state, mixed_ptr, out_ptr, relations_ptr, decays_ptr, skip_ptr, head, v_at, q_at, has_row, has_column, count, total,
    VALUES: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    """Tokens are the columns of each result, which can then stay in registers as the next product's left side."""
    CHANNELS: tl.constexpr = VALUES + 2 * GROUPS * SIZE
    RELATIONS: tl.constexpr = CHUNK + CHUNK * DELTA
    OPERAND: tl.constexpr = relations_ptr.dtype.element_ty
    # Inputs in float16 have no more digits than TensorFloat-32.
    EXACT: tl.constexpr = mixed_ptr.dtype.element_ty == tl.float32
    steps = tl.arange(0, CHUNK)
    for done in range(0, count, CHUNK):
        live, own = steps < count - done, tl.cast(done, tl.int64)
        input_ptr = mixed_ptr + own * CHANNELS + steps[:, None] * CHANNELS
        v = tl.trans(tl.load(input_ptr + v_at[None, :], live[:, None] & has_row[None, :], 0.0)).to(tl.float32)
        q = tl.load(input_ptr + q_at[None, :], live[:, None] & has_column[None, :], 0.0)
        k = tl.load(input_ptr + GROUPS * SIZE + q_at[None, :], live[:, None] & has_column[None, :], 0.0)
        reads_ptr = relations_ptr + own * RELATIONS + (steps[:, None] * RELATIONS + steps[None, :])
        reads = tl.load(reads_ptr, live[:, None], 0.0)
        left = tl.load(decays_ptr + done + steps, live, 0.0)[None, :]
        left_at_end = tl.load(decays_ptr + total + done + steps, live, 0.0)[None, :]
        decay = tl.load(decays_ptr + tl.minimum(done + CHUNK, count) - 1)
        added = v
        if DELTA:
            solver = tl.load(reads_ptr + CHUNK, live[:, None], 0.0)
            errors = v - left * _dot(state, tl.trans(k), None, OPERAND, EXACT)
            added = _dot(errors, tl.trans(solver), None, OPERAND, EXACT)
        y = _dot(added, tl.trans(reads), left * _dot(state, tl.trans(q), None, OPERAND, EXACT), OPERAND, EXACT)
        state = _dot(added * left_at_end, k, state * decay, OPERAND, EXACT)
        y = tl.trans(_finished(y, v, skip_ptr, head, SIZE).to(out_ptr.dtype.element_ty))
        y_ptr = out_ptr + own * VALUES + (steps[:, None] * VALUES + v_at[None, :])
        tl.store(y_ptr, y, live[:, None] & has_row[None, :])
    return state


@triton.jit
def _dot(a, b, total, OPERAND: tl.constexpr, EXACT: tl.constexpr = True):
    return tl.dot(a.to(OPERAND), b.to(OPERAND), total, input_precision="ieee" if EXACT else "tf32")


@triton.jit
def _gates(gates_ptr, live, rate_ptr, dt_bias_ptr, head, HEADS: tl.constexpr, DELTA: tl.constexpr):
    """The log of a token's decay, and the weight of what it adds. Tokens past the end have no decay."""
    a = tl.load(gates_ptr + head, live, 0.0).to(tl.float32)
    dt = tl.where(live, _softplus(a + tl.load(dt_bias_ptr + head)), 0.0)
    weight = tl.sigmoid(tl.load(gates_ptr + HEADS + head, live, 0.0).to(tl.float32)) if DELTA else dt
    return dt * tl.load(rate_ptr + head), weight


@triton.jit
def _softplus(x):
    """log(1 + e) loses a small e's digits, so there it is a series."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))


@triton.jit
def _finished(y, v, skip_ptr, head, SIZE: tl.constexpr):
    return y * SIZE**-0.5 if skip_ptr is None else y + tl.load(skip_ptr + head) * v


@triton.jit
def _gated_norm(
    y_ptr, z_ptr, weight_ptr, out_ptr, epsilon, inverse_scale,
    WIDTH: tl.constexpr, Z_STRIDE: tl.constexpr, SIZE: tl.constexpr, GATE_FIRST: tl.constexpr, GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    at = (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS))[:, None] * SIZE + columns
    inside = (columns < SIZE) & (at < WIDTH)
    x = tl.load(y_ptr + token * WIDTH + at, inside, 0.0).to(tl.float32)
    gate = tl.load(z_ptr + token * Z_STRIDE + at, inside, 0.0).to(tl.float32)
    gate *= tl.sigmoid(gate)
    if GATE_FIRST:
        x *= gate
    x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None] * tl.load(weight_ptr + at, inside, 0.0).to(tl.float32)
    if not GATE_FIRST:
        x *= gate
    tl.store(out_ptr + token * WIDTH + at, narrow(x, out_ptr, inverse_scale), inside)

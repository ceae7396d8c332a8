"""Mamba-2 and the gated delta rule. A program holds some rows of one head's matrix while it walks one run."""

from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.protocol import Norm
from model_executors.native.kernels.recurrence import Recurrence, Runs, States
from model_executors.native.kernels.triton.convolution import convolve, kept_tokens, state_offsets, state_shape
from model_executors.native.kernels.triton.launch import inverse, narrow, new_result

# The least that a product takes on each side. `_chunk` inverts a matrix of exactly this size.
_CHUNK = tl.constexpr(16)
_ROWS = 32
# A graph has room for far more decoded tokens than most steps have, and even idle programs take time.
_ENTRIES_AT_ONCE = 64
_NORMED_AT_ONCE = 2048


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
        out = self._results[layer.values]
        for tiles, room, entries in self._sections:
            _scan[(layer.heads * triton.cdiv(layer.value_size, _ROWS), min(room, _ENTRIES_AT_ONCE))](
                mixed, gates, out, layer.rate, layer.dt_bias, layer.skip, entries, tiles, batch.rows, batch.positions,
                runs.lengths, states.data, states.table, states.first, states.data.shape[1],
                **state_shape(states), GATE_STRIDE=gates.stride(0), HEADS=layer.heads, GROUPS=layer.groups,
                VALUE_SIZE=layer.value_size, ROWS=_ROWS,
                BLOCK=max(triton.next_power_of_2(layer.key_size), _CHUNK.value),
                PRECISION="ieee" if vqk.dtype == torch.float32 else "tf32",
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


@triton.jit(do_not_specialize=["first", "blocks"])
def _scan(
    mixed_ptr, gates_ptr, out_ptr, rate_ptr, dt_bias_ptr, skip_ptr, entries_ptr, tiles_ptr, rows_ptr, positions_ptr,
    lengths_ptr, state_ptr, table_ptr, first, blocks,
    LANES: tl.constexpr, ABREAST: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr, GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, VALUE_SIZE: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = (VALUE_SIZE + ROWS - 1) // ROWS
    VALUES: tl.constexpr = HEADS * VALUE_SIZE
    CHANNELS: tl.constexpr = VALUES + 2 * GROUPS * SIZE
    DELTA: tl.constexpr = skip_ptr is None
    CHUNKED: tl.constexpr = tiles_ptr is not None
    head, rows = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, BLOCK)
    has_column = columns < SIZE
    v_at, q_at = head * VALUE_SIZE + rows, VALUES + head // (HEADS // GROUPS) * SIZE + columns
    rate, dt_bias = tl.load(rate_ptr + head), tl.load(dt_bias_ptr + head)
    for entry in range(tl.program_id(1), tl.load(entries_ptr).to(tl.int32), tl.num_programs(1)):
        start = tl.load(tiles_ptr + 2 * entry) if CHUNKED else entry
        # Only the tile or the decoded token that begins a run has work.
        count, position = tl.load(lengths_ptr + start), tl.load(positions_ptr + start)
        has_row = rows < tl.where(count > 0, VALUE_SIZE, 0)
        own_ptr = table_ptr + tl.load(rows_ptr + start) * COLUMNS
        kept = kept_tokens(own_ptr, position, count)
        offsets = state_offsets(own_ptr, first + v_at, has_row, blocks, LANES, ABREAST, SIZE)
        matrix_ptr, inside = state_ptr + offsets[:, None] + columns[None, :], has_row[:, None] & has_column[None, :]
        state = tl.where(position > 0, tl.load(matrix_ptr, inside, 0.0), 0.0)

        done = 0
        while done < count:
            if CHUNKED:
                end = tl.minimum(done + _CHUNK, tl.where(done < kept, kept, count))
                steps = done + tl.arange(0, _CHUNK)[:, None]
                token, live = (start + steps).to(tl.int64), steps < end
                v_inside, key_inside = live & has_row[None, :], live & has_column[None, :]
            else:
                end, token, live = done + 1, tl.cast(start + done, tl.int64), done < count
                v_inside, key_inside = has_row, has_column
            v = tl.load(mixed_ptr + token * CHANNELS + v_at, v_inside, 0.0).to(tl.float32)
            q = tl.load(mixed_ptr + token * CHANNELS + q_at, key_inside, 0.0)
            k = tl.load(mixed_ptr + token * CHANNELS + GROUPS * SIZE + q_at, key_inside, 0.0)
            a = tl.load(gates_ptr + token * GATE_STRIDE + head, live, 0.0).to(tl.float32)
            dt = tl.where(live, _softplus(a + dt_bias), 0.0)
            if DELTA:
                weight = tl.sigmoid(tl.load(gates_ptr + token * GATE_STRIDE + HEADS + head, live, 0.0).to(tl.float32))
            else:
                weight = dt
            if CHUNKED:
                state, y = _chunk(state, v, q, k, dt * rate, weight, DELTA, PRECISION)
            else:
                state, y = _token(state, v, q.to(tl.float32), k.to(tl.float32), dt * rate, weight, DELTA)
            if DELTA:
                y *= SIZE**-0.5
            else:
                y += tl.load(skip_ptr + head) * v
            tl.store(out_ptr + token * VALUES + v_at, y.to(out_ptr.dtype.element_ty), v_inside)
            if end == kept:
                tl.store(matrix_ptr, state, inside)
            done = end


@triton.jit
def _softplus(x):
    """log(1 + e) loses a small e's digits, so there it is a series."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))


@triton.jit
def _token(state, v, q, k, log_decay, weight, DELTA: tl.constexpr):
    state *= tl.exp(log_decay)
    if DELTA:
        v -= tl.sum(state * k[None, :], 1)
    state += (weight * v)[:, None] * k[None, :]
    return state, tl.sum(state * q[None, :], 1)


@triton.jit
def _chunk(state, v, q, k, log_decays, weights, DELTA: tl.constexpr, PRECISION: tl.constexpr):
    """`log_decays` and `weights` are columns. Tokens past the end have no key and no decay."""
    t, s = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    # How much of what token s added is left at token t, and at the end.
    later_logs = tl.where(t > s, log_decays, 0.0)
    left = tl.where(t >= s, tl.exp(tl.cumsum(later_logs, 0)), 0.0)
    left_at_end = tl.exp(tl.sum(later_logs, 0))
    since_start = tl.sum(tl.where(t >= s, tl.trans(log_decays), 0.0), 1)
    wide_k, old = k.to(tl.float32), tl.trans(state)
    if DELTA:
        v -= tl.exp(since_start)[:, None] * tl.dot(wide_k, old, input_precision=PRECISION)
        # Solves (1 - n) u = weights * v, by joining the inverses of diagonal blocks of 2, 4 and 8 tokens in pairs.
        n = tl.where(t > s, -weights * left * tl.dot(k, tl.trans(k), input_precision=PRECISION), 0.0)
        solver = tl.where(t == s, 1.0, tl.where((t ^ s) == 1, n, 0.0))
        for level in tl.static_range(1, 4):
            between = tl.dot(tl.where((t ^ s) >> level == 1, n, 0.0), solver, input_precision=PRECISION)
            solver += tl.dot(solver, between, input_precision=PRECISION)
        u = tl.dot(solver, weights * v, input_precision=PRECISION)
    else:
        u = weights * v
    y = tl.exp(since_start)[:, None] * tl.dot(q.to(tl.float32), old, input_precision=PRECISION)
    y += tl.dot(left * tl.dot(q, tl.trans(k), input_precision=PRECISION), u, input_precision=PRECISION)
    added = tl.dot(tl.trans(u * left_at_end[:, None]), wide_k, input_precision=PRECISION)
    return state * tl.exp(tl.sum(log_decays)) + added, y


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

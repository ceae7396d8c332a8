"""The causal convolution before a recurrence, and where a sequence's state lies."""

import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.recurrence import LENGTH_EPSILON, NO_DRAFT, Recurrence, Runs, States

_CHANNELS_AT_ONCE = 1024
_LENGTH_EPSILON = tl.constexpr(LENGTH_EPSILON)
_NO_DRAFT = tl.constexpr(NO_DRAFT)


def convolve(vqk: Tensor, batch: Batch, runs: Runs, layer: Recurrence, states: States) -> Tensor:
    """Also keeps each run's last inputs, in a second launch: the first reads what they replace."""
    out = vqk.new_empty(vqk.shape)
    block = triton.next_power_of_2(layer.key_size)
    vectors = _CHANNELS_AT_ONCE // block
    for keep in (False, True)[: len(layer.taps)]:
        _convolve[(len(vqk), triton.cdiv(layer.input_vectors, vectors))](
            vqk, out, layer.taps, layer.conv_bias, batch.rows, batch.positions, runs.starts, runs.lengths,
            states.data, states.table, states.first + layer.values, states.data.shape[1],
            **state_shape(states), GROUPS=layer.groups, VALUES=layer.values, INPUT_VECTORS=layer.input_vectors,
            WIDTH=len(layer.taps), UNIT_KEYS=layer.skip is None, KEEP=keep, VECTORS=vectors, BLOCK=block,
        )  # fmt: skip
    return out


def state_shape(states: States) -> dict[str, int]:
    lanes, _, abreast, size = states.data.shape
    return {"LANES": lanes, "ABREAST": abreast, "SIZE": size, "COLUMNS": states.table.shape[1]}


@triton.jit
def state_offsets(entries_ptr, vectors, inside, blocks, LANES: tl.constexpr, ABREAST: tl.constexpr, SIZE: tl.constexpr):
    """`entries_ptr` is the sequence's row of the table."""
    shelves = vectors // ABREAST
    block = tl.load(entries_ptr + 1 + shelves // LANES, inside, 0)
    return (((shelves % LANES).to(tl.int64) * blocks + block) * ABREAST + vectors % ABREAST) * SIZE


@triton.jit
def kept_tokens(entries_ptr, position, count):
    """How many tokens of a run that begins at `position` come before its drafts."""
    first_draft = tl.load(entries_ptr)
    return tl.where(first_draft == _NO_DRAFT, count, first_draft - position)


@triton.jit(do_not_specialize=["first", "blocks"])
def _convolve(
    x_ptr, out_ptr, taps_ptr, bias_ptr, rows_ptr, positions_ptr, starts_ptr, lengths_ptr, state_ptr, table_ptr,
    first, blocks,
    LANES: tl.constexpr, ABREAST: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr, GROUPS: tl.constexpr,
    VALUES: tl.constexpr, INPUT_VECTORS: tl.constexpr, WIDTH: tl.constexpr, UNIT_KEYS: tl.constexpr,
    KEEP: tl.constexpr, VECTORS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = VALUES + 2 * GROUPS * SIZE
    token = tl.program_id(0)
    position, start = tl.load(positions_ptr + token), tl.load(starts_ptr + token)
    entries_ptr = table_ptr + tl.load(rows_ptr + token) * COLUMNS
    # In the state, q and k come first, so that each of their heads is one vector.
    vectors, columns = tl.program_id(1) * VECTORS + tl.arange(0, VECTORS), tl.arange(0, BLOCK)[None, :]
    used, is_key = vectors < INPUT_VECTORS, vectors < 2 * GROUPS
    channels = tl.where(is_key, VALUES + vectors * SIZE, (vectors - 2 * GROUPS) * SIZE)[:, None] + columns
    inside = (columns < SIZE) & (vectors[:, None] * SIZE + columns < CHANNELS)
    at = token.to(tl.int64) * CHANNELS + channels
    if KEEP:
        later = kept_tokens(entries_ptr, position - (token - start), tl.load(lengths_ptr + start)) - (token - start)
        if (later > 0) & (later < WIDTH):
            place = first + position % (WIDTH - 1) * INPUT_VECTORS + vectors
            offsets = state_offsets(entries_ptr, place, used, blocks, LANES, ABREAST, SIZE)
            tl.store(state_ptr + offsets[:, None] + columns, tl.load(x_ptr + at, inside).to(tl.float32), inside)
    else:
        total = tl.zeros((VECTORS, BLOCK), tl.float32)
        # How many earlier inputs the batch has, and how many there are.
        here, earlier = token - start + tl.zeros_like(vectors), position + tl.zeros_like(vectors)
        for back in tl.static_range(WIDTH):
            x = tl.load(x_ptr + at - back * CHANNELS, inside & (here >= back)[:, None], 0.0).to(tl.float32)
            if back > 0:
                stored = used & (here < back) & (earlier >= back)
                place = first + (position + WIDTH - 1 - back) % (WIDTH - 1) * INPUT_VECTORS + vectors
                offsets = state_offsets(entries_ptr, place, stored, blocks, LANES, ABREAST, SIZE)
                x += tl.load(state_ptr + offsets[:, None] + columns, inside & stored[:, None], 0.0)
            total += x * tl.load(taps_ptr + (WIDTH - 1 - back) * CHANNELS + channels, inside, 0.0).to(tl.float32)
        if bias_ptr is not None:
            total += tl.load(bias_ptr + channels, inside, 0.0).to(tl.float32)
        total *= tl.sigmoid(total)
        if UNIT_KEYS:
            total *= tl.where(is_key, tl.rsqrt(tl.sum(total * total, 1) + _LENGTH_EPSILON), 1.0)[:, None]
        tl.store(out_ptr + at, total.to(out_ptr.dtype.element_ty), inside)

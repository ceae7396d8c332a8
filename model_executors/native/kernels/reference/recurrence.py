"""Recurrences in chunks of tokens. Runs of one length go together."""

from collections import defaultdict
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.protocol import Norm
from model_executors.native.kernels.recurrence import LENGTH_EPSILON, NO_DRAFT, Recurrence, Runs, States
from model_executors.native.kernels.reference.pointwise import maybe_fp8

_CHUNK = 64


class ReferenceRecurrence:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def scan(self, vqk: Tensor, gates: Tensor, layer: Recurrence, states: States) -> Tensor:
        batch, out = self._batch, vqk.new_zeros(len(vqk), layer.values)
        alike = defaultdict(list)
        drafts = states.table[:, 0].tolist()
        for first, count, row, position in self._runs:
            alike[count, count if drafts[row] == NO_DRAFT else drafts[row] - position].append(first)
        vectors = states.data.flatten(0, 2)
        for (count, kept), starts in alike.items():
            firsts = torch.tensor(starts, device=vqk.device)
            places, positions = _places(states, batch.rows[firsts], layer.state_vectors), batch.positions[firsts]
            state = vectors.index_select(0, places.flatten()).unflatten(0, places.shape)
            state[positions == 0] = 0
            for start, end in ((0, kept), (kept, count)):
                for at in range(start, end, _CHUNK):
                    tokens = firsts[:, None] + torch.arange(at, min(at + _CHUNK, end), device=vqk.device)
                    mixed = _convolve(vqk[tokens], positions + at, layer, state[:, layer.values :])
                    out[tokens] = _advance(mixed, gates[tokens].float(), layer, state[:, : layer.values]).to(out.dtype)
                if start == 0:
                    vectors.index_copy_(0, places.flatten(), state.flatten(0, 1))
        return out

    @cached_property
    def _runs(self) -> list[tuple[int, int, int, int]]:
        batch = self._batch
        tokens = zip(Runs.of(batch).lengths.tolist(), batch.rows.tolist(), batch.positions.tolist(), strict=True)
        return [(first, count, row, position) for first, (count, row, position) in enumerate(tokens) if count]


def gated_norm(y: Tensor, z: Tensor, norm: Norm, size: int, gate_first: bool, fp8_scale: float | None = None) -> Tensor:
    gate = functional.silu(z.float())
    x = y * gate if gate_first else y.float()
    x = functional.rms_norm(x.unflatten(1, (-1, size)), (size,), eps=norm.epsilon).flatten(1) * norm.weight
    return maybe_fp8((x if gate_first else x * gate).to(y.dtype), fp8_scale)


def _places(states: States, rows: Tensor, count: int) -> Tensor:
    lanes, blocks, abreast, _ = states.data.shape
    vectors = torch.arange(states.first, states.first + count, device=rows.device)
    shelves = vectors // abreast
    return (shelves % lanes * blocks + states.table[rows][:, 1 + shelves // lanes]) * abreast + vectors % abreast


def _convolve(x: Tensor, positions: Tensor, layer: Recurrence, kept: Tensor) -> Tensor:
    """`x` is [runs, tokens, channels]. Its last inputs replace those in `kept`."""
    (runs, count, channels), earlier = x.shape, len(layer.taps) - 1
    # In the state, v's channels follow those of q and k.
    ring = kept.view(runs, earlier, layer.input_vectors * layer.key_size)[..., :channels]
    run, order = torch.arange(runs, device=x.device)[:, None], positions[:, None] + torch.arange(earlier).to(positions)
    inputs = torch.cat([ring[run, order % max(earlier, 1)].roll(layer.values, -1), x.float()], 1)
    ring[run, (order + count) % max(earlier, 1)] = inputs[:, count:].roll(-layer.values, -1)
    mixed = torch.stack([inputs[:, at : at + count] * tap for at, tap in enumerate(layer.taps)]).sum(0)
    mixed = functional.silu(mixed if layer.conv_bias is None else mixed + layer.conv_bias)
    if layer.skip is None:
        keys = mixed[..., layer.values :].unflatten(2, (-1, layer.key_size))
        keys *= (keys.square().sum(-1, keepdim=True) + LENGTH_EPSILON).rsqrt()
    return mixed.to(x.dtype).float()


def _advance(mixed: Tensor, gates: Tensor, layer: Recurrence, vectors: Tensor) -> Tensor:
    """Take the tokens into the matrices in `vectors`. Inside, tensors are [runs, heads, tokens, ...]."""
    state = vectors.unflatten(1, (layer.heads, -1))
    v = mixed[..., : layer.values].unflatten(2, (layer.heads, -1)).transpose(1, 2)
    keys = mixed[..., layer.values :].unflatten(2, (2 * layer.groups, -1)).transpose(1, 2)
    q, k = keys.repeat_interleave(layer.heads // layer.groups, 1).chunk(2, 1)
    dt = functional.softplus(gates[..., : layer.heads] + layer.dt_bias)
    logs = (dt * layer.rate).mT[..., None]
    since_start = logs.cumsum(2).exp()
    # How much of what token s added is left at token t, as [t, s]. Differences of long sums would lose digits.
    left = logs.expand(-1, -1, -1, logs.shape[2]).tril(-1).cumsum(2).exp().tril()
    if layer.skip is None:
        beta = gates[..., layer.heads :].sigmoid().mT[..., None]
        u = beta * (v - since_start * (k @ state.mT))
        if u.shape[2] > 1:
            u = torch.linalg.solve_triangular(beta * left * (k @ k.mT), u, upper=False, unitriangular=True)
    else:
        u = dt.mT[..., None] * v
    y = since_start * (q @ state.mT) + (left * (q @ k.mT)) @ u
    state.mul_(since_start[:, :, -1:]).add_((u.mT * left[:, :, -1:]) @ k)
    out: Tensor = y * layer.key_size**-0.5 if layer.skip is None else y + layer.skip[:, None, None] * v
    return out.transpose(1, 2).flatten(2)

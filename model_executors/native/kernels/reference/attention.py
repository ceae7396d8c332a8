"""Attention by gathering each group's keys and values. What layers have in common is worked out once."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.protocol import Heads, Norm, Pages, Rotary
from model_executors.native.kernels.reference.groups import Group, Run, causal_groups, find_runs, source_groups
from model_executors.native.kernels.reference.pointwise import maybe_fp8, normalize
from model_executors.native.kernels.weight import FP8, to_fp8

T = TypeVar("T")
# From here on, not copying the values saves more than the extra operations cost.
_MANY_SEQUENCES = 4


@dataclass(frozen=True, slots=True)
class _Call:
    tokens: Tensor | slice
    sequences: int
    gather: Tensor  # rows of head size: [keys or values, heads, sequences, positions], flattened
    mask: Tensor | None  # added to the scores
    # With one query each: the value rows as [sequences, query heads, positions], flattened, and each sum's first.
    bags: tuple[Tensor, Tensor] | None = None


class ReferenceAttention:
    def __init__(self, batch: Batch, page_size: int, dtype: torch.dtype) -> None:
        self._batch = batch
        self._page_size = page_size
        self._dtype = dtype
        self._known: dict[Hashable, Any] = {}

    @cached_property
    def _runs(self) -> list[Run]:
        return find_runs(self._batch)

    @cached_property
    def _all_attend(self) -> bool:
        return sum(run.tokens for run in self._runs) == len(self._batch.rows)

    def causal(self, qkv: Tensor, heads: Heads, pages: Pages, fp8_scale: float | None = None) -> Tensor:
        qkv = qkv.unflatten(1, (-1, heads.size))
        normalize_heads(qkv, heads)
        if heads.rotary:
            self._rotate(qkv[:, : heads.queries + heads.keys], heads.rotary)
        if not heads.shared_kv:
            self._store(qkv[:, heads.queries :], pages)
        return maybe_fp8(self._attend_causally(qkv[:, : heads.queries], heads, pages), fp8_scale)

    def latent(self, q: Tensor, q_rotary: Tensor, kv: Tensor, norm: Norm, heads: Heads, pages: Pages) -> Tensor:
        assert heads.rotary
        rank, key = q.shape[2], kv[:, None]
        key[..., :rank] = normalize(key[..., :rank], norm)
        for part in (q_rotary, key[..., rank:]):
            self._rotate(part, heads.rotary)
        self._store(key, pages)
        # The whole key serves as the value, and what its turned part adds is dropped.
        twice = replace(pages, data=pages.data.expand(2, -1, -1, -1))
        whole = self._attend_causally(torch.cat([q, q_rotary], 2), heads, twice)
        return whole.view(len(q), -1, heads.size)[..., :rank]

    def _attend_causally(self, q: Tensor, heads: Heads, pages: Pages) -> Tensor:
        calls = self._once(
            ("causal", *_addressing(pages), *_masking(heads)),
            lambda: self._paged_calls(causal_groups(self._runs, heads, q.device, self._batch.offsets), heads, pages),
        )
        return self._attend(q, _vectors(pages), pages.scale, calls, heads)

    def cross(self, q: Tensor, heads: Heads, pages: Pages, fp8_scale: float | None = None) -> Tensor:
        calls = self._once(
            ("cross", *_addressing(pages), *_masking(heads)),
            lambda: self._paged_calls(source_groups(self._runs, self._batch.source_lens), heads, pages),
        )
        return maybe_fp8(
            self._attend(q.unflatten(1, (-1, heads.size)), _vectors(pages), pages.scale, calls, heads), fp8_scale
        )

    def bidirectional(self, qkv: Tensor, heads: Heads, fp8_scale: float | None = None) -> Tensor:
        qkv = qkv.unflatten(1, (-1, heads.size))
        calls = self._once(("bidirectional", *_masking(heads)), lambda: self._packed_calls(heads))
        return maybe_fp8(self._attend(qkv[:, : heads.queries], qkv.view(-1, heads.size), 1.0, calls, heads), fp8_scale)

    def store_source(self, kv: Tensor, heads: Heads, pages: Pages) -> None:
        self._store(kv.unflatten(1, (-1, heads.size)), pages)

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = make()
        known: T = self._known[key]
        return known

    def _rotate(self, x: Tensor, rotary: Rotary) -> None:
        cos, sin = self._once(id(rotary), lambda: _turns(rotary, self._batch))
        x = x[..., : cos.shape[-1]]
        if rotary.interleaved:
            partners = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        else:
            partners = x.roll(cos.shape[-1] // 2, -1)
        torch.addcmul(x * cos, partners, sin, out=x)

    def _slots(self, pages: Pages, rows: Tensor, positions: Tensor) -> Tensor:
        return pages.table[rows, positions // self._page_size].long() * pages.page_stride + positions % self._page_size

    def _store(self, kv: Tensor, pages: Pages) -> None:
        batch = self._batch
        targets = self._once(
            _addressing(pages), lambda: self._slots(pages, batch.rows, batch.positions)[:, None] + _head_starts(pages)
        )
        data = _vectors(pages)
        if data.dtype == FP8:
            data, kv = data.view(torch.uint8), to_fp8(kv, pages.scale).view(torch.uint8)
        data[targets] = kv

    def _paged_calls(self, groups: list[Group], heads: Heads, pages: Pages) -> list[_Call]:
        starts = _head_starts(pages)[:, None, None]
        return [
            self._call(group, starts + self._slots(pages, group.rows[:, None], group.key_positions), heads)
            for group in groups
        ]

    def _packed_calls(self, heads: Heads) -> list[_Call]:
        width = heads.queries + 2 * heads.keys
        columns = torch.arange(heads.queries, width, device=self._batch.rows.device)[:, None, None]
        return [
            self._call(group, (group.starts[:, None] + group.key_positions) * width + columns, heads)
            for group in source_groups(self._runs, self._batch.source_lens)
        ]

    def _call(self, group: Group, gather: Tensor, heads: Heads) -> _Call:
        mask = _mask(group, heads)
        mask = None if mask is None else mask.to(self._dtype)
        sequences, queries = group.query_positions.shape
        if queries > 1 or sequences < _MANY_SEQUENCES or self._dtype != torch.float32 or not _plain_softmax(heads):
            return _Call(group.tokens, sequences, gather.flatten(), mask)
        values = gather[heads.keys :].transpose(0, 1).repeat_interleave(heads.queries // heads.keys, 1).flatten()
        starts = torch.arange(0, len(values), gather.shape[2], device=values.device)
        return _Call(group.tokens, sequences, gather.flatten(), mask, (values, starts))

    def _attend(self, q: Tensor, data: Tensor, scale: float, calls: list[_Call], heads: Heads) -> Tensor:
        if len(calls) == 1 and self._all_attend and isinstance(calls[0].tokens, slice):
            return _attend_group(q, data, scale, calls[0], heads)
        out = q.new_zeros(len(q), heads.queries * heads.size)
        for call in calls:
            out[call.tokens] = _attend_group(q[call.tokens], data, scale, call, heads)
        return out


def normalize_heads(qkv: Tensor, heads: Heads) -> None:
    """In place, in [tokens, heads, size]."""
    if heads.qk_norms:
        q, k, v = qkv.tensor_split([heads.queries, heads.queries + heads.keys], 1)
        for part, norm in zip((q, k), heads.qk_norms, strict=True):
            part.copy_(normalize(part, norm))
        if heads.v_norm:
            v.copy_(torch.rms_norm(v, [heads.size], eps=heads.qk_norms[1].epsilon))


def _turns(rotary: Rotary, batch: Batch) -> tuple[Tensor, Tensor]:
    """The factors of each element and of its partner."""
    if rotary.axes is None or batch.offsets is None:
        cos, sin = rotary.table[batch.positions, None].unbind(2)
    else:
        positions = (batch.positions[:, None] + batch.offsets[:, rotary.axes]).long()
        cos, sin = rotary.table.gather(0, positions[:, None].expand(-1, 2, -1))[:, None].unbind(2)
    axis = -1 if rotary.interleaved else -2
    return torch.stack([cos, cos], axis).flatten(-2), torch.stack([-sin, sin], axis).flatten(-2)


def _vectors(pages: Pages) -> Tensor:
    """The memory from the layer's first key to its last value, as rows of head size."""
    heads, count, page_size, size = pages.data.shape
    rows = (heads - 1) * _head_stride(pages) + (count - 1) * pages.page_stride + page_size
    return pages.data.as_strided((rows, size), (size, 1))


def _head_stride(pages: Pages) -> int:
    return pages.data.stride(0) // pages.data.shape[3]


def _head_starts(pages: Pages) -> Tensor:
    return torch.arange(len(pages.data), device=pages.data.device) * _head_stride(pages)


def _addressing(pages: Pages) -> tuple[Hashable, ...]:
    """Layers that agree in this find a token at the same rows of their `_vectors`."""
    return id(pages.table), len(pages.data), _head_stride(pages), pages.page_stride


def _masking(heads: Heads) -> tuple[Hashable, ...]:
    """All that a `_Call` takes from the heads."""
    biases = id(heads.slopes), id(heads.relative_bias)
    reach = heads.window, heads.sinks, heads.chunk, heads.sees_ahead
    return heads.queries, heads.keys, _plain_softmax(heads), *reach, *biases


def _plain_softmax(heads: Heads) -> bool:
    return heads.soft_cap is None and heads.null_logits is None


def _mask(group: Group, heads: Heads) -> Tensor | None:
    bias = None
    if heads.slopes is not None:
        bias = heads.slopes[:, None, None] * _offsets(group)[:, None]
    if heads.relative_bias is not None:
        reach = heads.relative_bias.shape[1] // 2
        bias = heads.relative_bias[:, _offsets(group).clamp_(-reach, reach) + reach].transpose(0, 1).contiguous()
    if group.visible is None:
        return bias
    return torch.where(group.visible[:, None], 0.0 if bias is None else bias, -torch.inf)


def _offsets(group: Group) -> Tensor:
    return group.key_positions[:, None] - group.query_positions[:, :, None]


def _attend_group(q: Tensor, data: Tensor, scale: float, call: _Call, heads: Heads) -> Tensor:
    if data.dtype == FP8:
        kv = (data.view(torch.uint8).index_select(0, call.gather).view(FP8).float() * scale).to(q.dtype)
    elif call.bags is not None:
        return _attend_in_place(q, data, call, call.bags, heads)
    else:
        kv = data.index_select(0, call.gather)
    k, v = kv.view(2, heads.keys, call.sequences, -1, heads.size).transpose(1, 2).unbind()
    tokens, mask = len(q), call.mask
    if tokens == call.sequences:
        # With one query each, the heads that share a key head become its queries, and it is read once.
        q = q.view(tokens, heads.keys, -1, heads.size)
        if mask is not None and mask.shape[1] > 1:
            mask = mask.view(*q.shape[:3], -1)
        return _softmax_attention(q, k, v, mask, heads).reshape(tokens, -1)
    q = q.unflatten(0, (call.sequences, -1)).transpose(1, 2)
    return _softmax_attention(q, k, v, mask, heads).transpose(1, 2).reshape(tokens, -1)


def _attend_in_place(q: Tensor, data: Tensor, call: _Call, bags: tuple[Tensor, Tensor], heads: Heads) -> Tensor:
    """Sums the values where they lie in the cache."""
    k = data.index_select(0, call.gather[: len(call.gather) // 2]).view(heads.keys, len(q), -1, heads.size)
    scores = (q.view(len(q), heads.keys, -1, heads.size).transpose(0, 1) @ k.mT).transpose(0, 1)
    scores = scores.reshape(len(q), heads.queries, 1, -1).mul_(heads.scale)
    shares = (scores if call.mask is None else scores.add_(call.mask)).softmax(-1)
    rows, starts = bags
    return functional.embedding_bag(rows, data, starts, mode="sum", per_sample_weights=shares.view(-1)).view(len(q), -1)


def _softmax_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, heads: Heads) -> Tensor:
    shared = q.shape[1] // k.shape[1]
    if _plain_softmax(heads):
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=heads.scale, enable_gqa=shared > 1)
    k, v = k.repeat_interleave(shared, 1), v.repeat_interleave(shared, 1)
    scores = q.float() @ k.float().mT * heads.scale
    if heads.soft_cap is not None:
        scores = torch.tanh(scores / heads.soft_cap) * heads.soft_cap
    if mask is not None:
        scores += mask
    if heads.null_logits is not None:
        scores = torch.cat([scores, heads.null_logits.view(q.shape[1], -1, 1).expand(*q.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : v.shape[2]].to(v.dtype) @ v

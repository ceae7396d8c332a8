"""How one model's adapters lie in a slot: a flat array of values, and an index of where each module's are."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from model_executors.native.kernels.batch import Projection, Site
from model_executors.native.kernels.lora import INDEX_FIELDS
from model_executors.native.model.group import ALONE, Group
from model_executors.native.model.shard import Shard
from model_formats.adapters.fit import check_fit
from model_formats.adapters.lora import read_values
from model_formats.adapters.modules import ModuleKey, expert_axis, in_floats, lora_targets, resolve_targets, stacks
from model_formats.adapters.stored import Span, read_header
from model_formats.spec.block import Block
from model_formats.spec.latent_attention import LatentAttention
from model_formats.spec.stack import Layer, ModelSpec
from service_core.errors import FailedPrecondition
from service_core.options.build import Limits

# The modules whose outputs each projection lays side by side.
_MODULES: dict[Projection, tuple[str, ...]] = {
    "qkv_proj": ("attn_q", "attn_k", "attn_v"),
    "o_proj": ("attn_dense",),
    "cross_q_proj": ("cross_attn_q",),
    "cross_kv_proj": ("cross_attn_k", "cross_attn_v"),
    "cross_o_proj": ("cross_attn_dense",),
    "output_gate": ("attn_gate",),
    "recurrent_vqk_proj": ("recurrent_v", "recurrent_q", "recurrent_k"),
    "recurrent_zab_proj": ("recurrent_z", "recurrent_a", "recurrent_b"),
    "recurrent_o_proj": ("recurrent_dense",),
    "gate_up_proj": ("mlp_h_to_4h", "mlp_gate"),
    "down_proj": ("mlp_4h_to_h",),
    "q_a_proj": ("attn_q_a",),
    "q_b_proj": ("attn_q_b",),
    "kv_a_proj": ("attn_kv_a",),
    "router": ("moe_router",),
    "shared_gate": ("mlp_router",),
    "experts_gate_up_proj": ("moe_h_to_4h", "moe_gate"),
    "experts_down_proj": ("moe_4h_to_h",),
    "latent_in_proj": ("moe_latent_in",),
    "latent_out_proj": ("moe_latent_out",),
}
# Latent attention applies `kv_b_proj` as two matrices for each head, so its adapter lies in a slot likewise.
_KV_B = "attn_kv_b"
_BY_HEAD: tuple[Projection, Projection] = ("k_b_proj", "v_b_proj")
# Every tensor in a slot begins at a multiple of this many values.
ALIGNMENT = 8

_Spans = dict[ModuleKey, dict[str, Span]]


class SiteLayout(NamedTuple):
    """One projection of one layer has the index rows from `first_row` on, one for each module."""

    first_row: int
    widths: tuple[int, ...]


@dataclass(frozen=True)
class HostAdapter:
    """An adapter that is ready to be copied into a slot."""

    values: Tensor
    index: Tensor
    sites: frozenset[Site]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.index.nbytes


class SlotLayout:
    def __init__(self, spec: ModelSpec, limits: Limits, dtype: torch.dtype, group: Group = ALONE) -> None:
        self._spec, self._limits, self._dtype, self._group = spec, limits, dtype, group
        self._shards = {stack: Shard(whole.map(Block, in_floats), group) for stack, whole in stacks(spec).items()}
        self._places: dict[ModuleKey, tuple[Site, int]] = {}
        # By layer.
        self.sites: dict[Site, dict[int, SiteLayout]] = {}
        # The number of values in the largest adapter that the limits allow.
        self.length = 0
        enabled = set(resolve_targets(spec, limits.lora_targets))
        own = ModelSpec(**{stack: shard.spec for stack, shard in self._shards.items()})
        self._targets = lora_targets(own)
        for key, (_, outputs, inputs) in self._targets.items():
            if key.module == _KV_B and _KV_B in enabled:
                block = self._latent(key)
                shapes = (block.kv_rank, block.plain_size), (block.value_size, block.kv_rank)
                for projection, shape in zip(_BY_HEAD, shapes, strict=True):
                    self._reserve(block.num_heads, *shape)
                    self._add((key.stack, projection), {key._replace(module=projection): shape[0]})
            elif key.module in enabled:
                self._reserve(math.prod(expert_axis(own, key)), outputs, inputs)
        for stack, shard in self._shards.items():
            for index, layer in enumerate(shard.spec.layers):
                for projection, modules in _projections(layer).items():
                    keys = [key for module in modules if (key := ModuleKey(stack, index, module)) in self._targets]
                    if any(key.module in enabled for key in keys):
                        self._add((stack, projection), {key: self._targets[key].outputs for key in keys})

    @property
    def rows(self) -> int:
        return len(self._places)

    def _reserve(self, matrices: int, outputs: int, inputs: int) -> None:
        ranks = self._limits.max_lora_rank * matrices
        self.length += sum(size + -size % ALIGNMENT for size in (ranks * inputs, ranks * outputs, outputs))

    def _add(self, site: Site, widths: dict[ModuleKey, int]) -> None:
        self.sites.setdefault(site, {})[min(widths).layer] = SiteLayout(self.rows, tuple(widths.values()))
        for key in widths:
            self._places[key] = site, self.rows

    def _latent(self, key: ModuleKey) -> LatentAttention:
        block = self._shards[key.stack].spec.layers[key.layer].mixer
        assert isinstance(block, LatentAttention)
        return block

    def read(self, path: Path) -> HostAdapter:
        """Where they can, the values stay in the file's order, so that loading is a few large operations."""
        header = read_header(path)
        check_fit(header, self._spec, self._limits)
        if header.needs_binding(self._spec):
            raise FailedPrecondition("ADAPTER_NOT_BOUND", f"{path} has not been bound to this artifact.")
        modules, values = header.modules(), read_values(path, header)
        aligned = not any(span.start % ALIGNMENT for span in header.spans.values())
        in_place = aligned and len(modules) == len(header.all_modules())
        if self._group.size > 1 or not in_place or any(key.module == _KV_B for key in modules):
            modules, values = _packed(self._own_parts(modules, values))
        index = np.zeros((self.rows, INDEX_FIELDS), np.int32)
        sites = set()
        for key, parts in modules.items():
            site, row = self._places[key]
            gain = parts["gain"].start if "gain" in parts else -1
            index[row] = parts["down"].shape[0], parts["down"].start, parts["up"].start, gain
            sites.add(site)
        return HostAdapter(values.to(self._dtype), torch.from_numpy(index), frozenset(sites))

    def _own_parts(self, modules: _Spans, values: Tensor) -> Iterator[tuple[ModuleKey, dict[str, Tensor]]]:
        for key, spans in modules.items():
            parts = {part: values[span.start : span.stop].view(span.shape) for part, span in spans.items()}
            parts = self._cut(key, parts)
            if key.module != _KV_B:
                yield key, parts
                continue
            block = self._latent(key)
            latent = parts["down"][:, None].expand(-1, block.num_heads, -1)
            keys, to_values = parts["up"].unflatten(1, (block.num_heads, -1)).tensor_split([block.plain_size], 2)
            # The keys' half runs backward, from a query to the latent.
            yield key._replace(module=_BY_HEAD[0]), {"down": keys, "up": latent}
            yield key._replace(module=_BY_HEAD[1]), {"down": latent, "up": to_values}

    def _cut(self, key: ModuleKey, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """As the weight is cut. An adapter is linear, so the ranks' sums take it in with the rest."""
        shard, matrix = self._shards[key.stack], self._targets[key].tensor
        if (cut := shard.slice(f"{matrix}.weight")) is None:
            return parts
        # The last axis of `down` is the weight's inputs, and that of `up` and `gain` its outputs.
        by_inputs = shard.inputs(matrix) is not None
        return {
            part: piece.narrow(-1, cut.start, cut.length) if (part == "down") == by_inputs else piece
            for part, piece in parts.items()
        }


def _projections(layer: Layer) -> dict[Projection, tuple[str, ...]]:
    """Among transformers' modules, a product goes by the path of its first map."""
    if layer.module is None:
        return _MODULES
    names, products = layer.module.lora_modules, layer.module.products.items()
    return {cast(Projection, path): tuple(names[one.path] for one in run) for path, run in products if path in names}


def _packed(modules: Iterable[tuple[ModuleKey, dict[str, Tensor]]]) -> tuple[_Spans, Tensor]:
    spans: _Spans = {}
    pieces, start = [], 0
    for key, parts in modules:
        for part, piece in parts.items():
            spans.setdefault(key, {})[part] = Span(start, tuple(piece.shape))
            pieces += [piece.flatten(), piece.new_zeros(gap := -piece.numel() % ALIGNMENT)]
            start += piece.numel() + gap
    return spans, torch.cat(pieces)

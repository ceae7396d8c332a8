"""How one model's adapters lie in a slot: a flat array of values, and an index of where each module's are."""

import math
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_executors.native.kernels.batch import Projection, Site
from model_executors.native.kernels.lora import INDEX_FIELDS
from model_executors.native.model.group import ALONE, Group
from model_executors.native.model.shard import Shard
from model_formats.adapters.fit import check_fit
from model_formats.adapters.lora import read_values
from model_formats.adapters.modules import ModuleKey, lora_targets, resolve_targets, stacks
from model_formats.adapters.stored import Span, read_header
from model_formats.spec.stack import ModelSpec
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
}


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
        self._shards = {stack: Shard(whole, group) for stack, whole in stacks(spec).items()}
        self._places: dict[ModuleKey, tuple[Site, int]] = {}
        # By layer.
        self.sites: dict[Site, dict[int, SiteLayout]] = {}
        # The number of values in the largest adapter that the limits allow.
        self.length = 0
        # Every tensor's size, and so every offset, is a multiple of this.
        self.alignment = 8
        enabled = set(resolve_targets(spec, limits.lora_targets))
        self._targets = lora_targets(ModelSpec(**{stack: shard.spec for stack, shard in self._shards.items()}))
        for key, target in self._targets.items():
            if key.module in enabled:
                self.length += limits.max_lora_rank * (target.inputs + target.outputs) + target.outputs
        for stack, shard in self._shards.items():
            for (projection, modules), layer in product(_MODULES.items(), range(shard.spec.num_layers)):
                keys = [key for module in modules if (key := ModuleKey(stack, layer, module)) in self._targets]
                if any(key.module in enabled for key in keys):
                    self._add((stack, projection), layer, keys)

    @property
    def rows(self) -> int:
        return len(self._places)

    def _add(self, site: Site, layer: int, keys: list[ModuleKey]) -> None:
        widths = tuple(self._targets[key].outputs for key in keys)
        self.sites.setdefault(site, {})[layer] = SiteLayout(self.rows, widths)
        self.alignment = math.gcd(self.alignment, *widths, self._targets[keys[0]].inputs)
        for key in keys:
            self._places[key] = site, self.rows

    def read(self, path: Path) -> HostAdapter:
        """The file's values stay in the file's order, so that loading is a few large operations."""
        header = read_header(path)
        check_fit(header, self._spec, self._limits)
        if header.needs_binding(self._spec):
            raise FailedPrecondition("ADAPTER_NOT_BOUND", f"{path} has not been bound to this artifact.")
        modules, values = header.modules(), read_values(path, header)
        if self._group.size > 1:
            modules, values = self._own_part(modules, values)
        index = np.zeros((self.rows, INDEX_FIELDS), np.int32)
        sites = set()
        for key, parts in modules.items():
            site, row = self._places[key]
            gain = parts["gain"].start if "gain" in parts else -1
            index[row] = parts["down"].shape[0], parts["down"].start, parts["up"].start, gain
            sites.add(site)
        return HostAdapter(values.to(self._dtype), torch.from_numpy(index), frozenset(sites))

    def _own_part(self, modules: _Spans, values: Tensor) -> tuple[_Spans, Tensor]:
        """Cut each module as its weight is cut. An adapter is linear, so the ranks' sums take it in with the rest."""
        own: _Spans = {key: {} for key in modules}
        pieces, start = [], 0
        for key, parts in modules.items():
            cut = self._shards[key.stack].slice(f"{self._targets[key].tensor}.weight")
            assert cut is not None
            for part, span in parts.items():
                piece = values[span.start : span.stop].view(span.shape)
                # The last axis of `down` is the weight's inputs, and that of `up` and `gain` its outputs.
                if (part == "down") == (cut.axis == 1):
                    piece = piece.narrow(-1, cut.start, cut.length)
                own[key][part] = Span(start, tuple(piece.shape))
                pieces.append(piece.flatten())
                start += piece.numel()
        return own, torch.cat(pieces)

"""How one model's adapters lie in a slot: a flat array of values, and an index of where each module's are."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from runtime_service.executors.native.batch import Projection, Stack
from runtime_service.executors.native.kernels.lora import INDEX_FIELDS
from service_core.adapters.fit import check_fit
from service_core.adapters.lora import read_values
from service_core.adapters.modules import ModuleKey, module_widths, resolve_targets, stacks
from service_core.adapters.stored import read_header
from service_core.build_options import Limits
from service_core.checkpoint.spec import ModelSpec
from service_core.errors import FailedPrecondition

# The modules whose outputs each projection lays side by side.
_MODULES: dict[Projection, tuple[str, ...]] = {
    "qkv": ("attn_q", "attn_k", "attn_v"),
    "dense": ("attn_dense",),
    "cross_q": ("cross_attn_q",),
    "cross_kv": ("cross_attn_k", "cross_attn_v"),
    "cross_dense": ("cross_attn_dense",),
    "mlp_in": ("mlp_h_to_4h", "mlp_gate"),
    "mlp_out": ("mlp_4h_to_h",),
}

Site = tuple[Stack, Projection]


class SiteLayout(NamedTuple):
    """Layer `i` has the index rows from `first_row + i * len(widths)` on, one for each module."""

    first_row: int
    widths: tuple[int, ...]

    def row(self, layer: int) -> int:
        return self.first_row + layer * len(self.widths)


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
    def __init__(self, spec: ModelSpec, limits: Limits, dtype: torch.dtype) -> None:
        self._spec, self._limits, self._dtype = spec, limits, dtype
        self._places: dict[ModuleKey, tuple[Site, int]] = {}
        self.sites: dict[Site, SiteLayout] = {}
        # The number of values in the largest adapter that the limits allow.
        self.length = 0
        # Every tensor's size, and so every offset, is a multiple of this.
        self.alignment = 8
        enabled = set(resolve_targets(spec, limits.lora_targets))
        for stack, stack_spec in stacks(spec).items():
            widths = module_widths(stack_spec)
            for module in enabled & widths.keys():
                outputs, inputs = widths[module]
                self.length += stack_spec.num_layers * (limits.max_lora_rank * (inputs + outputs) + outputs)
            for projection, members in _MODULES.items():
                present = [module for module in members if module in widths]
                if enabled.intersection(present):
                    site = SiteLayout(self.rows, tuple(widths[module].outputs for module in present))
                    self._add((stack, projection), site, present, stack_spec.num_layers)
                    self.alignment = math.gcd(self.alignment, *site.widths, widths[present[0]].inputs)

    @property
    def rows(self) -> int:
        return len(self._places)

    def _add(self, site: Site, layout: SiteLayout, modules: list[str], layers: int) -> None:
        self.sites[site] = layout
        for layer in range(layers):
            for module in modules:
                self._places[ModuleKey(site[0], layer, module)] = site, self.rows

    def read(self, path: Path) -> HostAdapter:
        """The file's values stay in the file's order, so that loading is a few large operations."""
        header = read_header(path)
        check_fit(header, self._spec, self._limits)
        if header.needs_binding(self._spec):
            raise FailedPrecondition("ADAPTER_NOT_BOUND", f"{path} has not been bound to this artifact.")
        index = np.zeros((self.rows, INDEX_FIELDS), np.int32)
        sites = set()
        for key, parts in header.modules().items():
            site, row = self._places[key]
            gain = parts["gain"].start if "gain" in parts else -1
            index[row] = parts["down"].shape[0], parts["down"].start, parts["up"].start, gain
            sites.add(site)
        values = read_values(path, header).to(self._dtype)
        return HostAdapter(values, torch.from_numpy(index), frozenset(sites))

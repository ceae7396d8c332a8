"""The scheduler's and the runner's one door to LoRA."""

from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model_executors.native.adapters.assignment import Assignment
from model_executors.native.adapters.layout import ALIGNMENT, SiteLayout, SlotLayout
from model_executors.native.adapters.tiers import HostTier, SlotLoader
from model_executors.native.kernels import kernels_for, lora
from model_executors.native.kernels.batch import LoraDeltas, Projection, Site
from model_executors.native.model.group import ALONE, Followers, Group
from model_executors.native.sleep.memory import Memory
from model_executors.protocol import TensorFile
from model_formats.adapters.modules import ALL, resolve_targets
from model_formats.spec.stack import ModelSpec, Stack
from service_core.errors import InvalidArgument, ResourceExhausted
from service_core.options.build import Limits
from service_core.options.load import LoadOptions

_DEFAULT_HOST_BYTES = 4 << 30
# By default, slots take a share of the GPU, and of `memory_fraction`, or this much of the CPU's memory.
_GPU_SHARE = 0.125
_BUDGET_SHARE = 0.25
_CPU_BYTES = 1 << 30
_FEWEST_SLOTS, _MOST_SLOTS = 2, 256
# Unless the build chose its targets, these cost no launches until an adapter changes them.
_ON_DEMAND: tuple[Projection, ...] = ("gate_up_proj", "down_proj", "k_b_proj", "v_b_proj")
_ON_DEMAND += ("router", "shared_gate", "experts_gate_up_proj", "experts_down_proj")


class LoraSlots:
    def __init__(
        self,
        spec: ModelSpec,
        limits: Limits,
        options: LoadOptions,
        device: torch.device,
        dtype: torch.dtype,
        group: Group = ALONE,
        followers: Followers | None = None,
    ) -> None:
        self._layout = SlotLayout(spec, limits, dtype, group)
        slot_bytes = self._layout.length * dtype.itemsize
        self.count = options.lora_slots or group.least(_default_count(slot_bytes, options, device))
        self._bank = _allocate(self._layout, self.count, limits.max_lora_rank, device, dtype)
        self._host = HostTier(self._layout, options.lora_host_bytes or _DEFAULT_HOST_BYTES)
        self._loader = SlotLoader(self._bank, self._host, followers)
        self._assignment = Assignment(self.count, self._loader.fill)
        chosen = resolve_targets(spec, limits.lora_targets) not in (resolve_targets(spec), resolve_targets(spec, [ALL]))
        self.sites = frozenset(site for site in self._layout.sites if chosen or site[1] not in _ON_DEMAND)

    def acquire(self, file: TensorFile, tenant: str = "") -> int | None:
        """Pin the adapter and give its slot, or None while it loads or waits for one. Never blocks.

        A request that gets None must ask again at each step, or be abandoned.
        """
        slot = self._assignment.claim(file, tenant)
        if slot is None or not (load := self._loader.loads[slot]).done():
            return None
        if error := load.exception():
            # Another request's copy of the adapter may have gone when that request ended.
            own_file = self._loader.files[slot] == file
            self._assignment.clear(file.digest)
            if own_file:
                raise error
            return None
        self.sites |= load.result()
        self._assignment.pin(file.digest)
        return slot

    def release(self, file: TensorFile) -> None:
        """Undo one successful `acquire`, once the request's last step has been launched."""
        self._assignment.unpin(file.digest, self._loader.fence)

    def abandon(self, file: TensorFile) -> None:
        """A request that was told None has ended."""
        self._assignment.abandon(file.digest)

    def overwrite(self, slot: int, file: TensorFile) -> Future[frozenset[Site]]:
        """For a rank that follows: load the slot, once the steps launched so far are done with it."""
        self._loader.fence(slot)
        self._loader.fill(slot, file)
        return self._loader.loads[slot]

    def plan_size(self, tokens: int) -> int:
        return lora.plan_size(tokens, self.count)

    def plan(self, token_slots: NDArray[np.int32], out: NDArray[np.int32]) -> None:
        """Fill `out`, of `plan_size` words, from each token's slot (-1: none). Padding may be left off."""
        lora.write_plan(token_slots, out)

    def deltas(self, plan: Tensor, tokens: int) -> LoraDeltas:
        sites = {site: self._layout.sites[site] for site in self.sites}
        return _Deltas(self._bank, lora.Plan(plan[: self.plan_size(tokens)], tokens), sites)

    def resident(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The digests on the device, and those in host memory."""
        loads = {digest: self._loader.loads[slot] for digest, slot in self._assignment.numbers().items()}
        loaded = tuple(digest for digest, load in loads.items() if load.done() and not load.exception())
        return loaded, self._host.digests()

    def register(self, memory: Memory) -> None:
        memory.dispose_of(self._bank.values)

    def vacate(self) -> None:
        """Empty all slots, which no request may pin. The host tier keeps the adapters."""
        # A load whose request was cancelled may still be writing.
        wait(self._loader.loads.values())
        for digest in self._assignment.numbers():
            self._assignment.clear(digest)

    def close(self) -> None:
        self._loader.close()


@dataclass(frozen=True)
class _Deltas:
    bank: lora.LoraBank
    plan: lora.Plan
    sites: Mapping[Site, Mapping[int, SiteLayout]]
    # By the number of heads, since all layers can share them.
    head_plans: dict[int, lora.Plan] = field(default_factory=dict)

    def targets(self, stack: Stack, projection: Projection) -> bool:
        return (stack, projection) in self.sites

    def add(self, stack: Stack, layer: int, projection: Projection, x: Tensor, y: Tensor, bias: Tensor | None) -> None:
        if site := self.sites.get((stack, projection), {}).get(layer):
            kernels_for(x.device).add_lora(x, y, bias, self.bank, self.plan, site.first_row, site.widths)

    def by_expert(self, chosen: Tensor, experts: int) -> "_Deltas":
        return replace(self, plan=self.plan.by_expert(chosen, experts, len(self.bank.values)))

    def by_head(self, heads: int) -> "_Deltas":
        if heads not in self.head_plans:
            every = torch.arange(heads, dtype=torch.int32, device=self.plan.words.device)
            self.head_plans[heads] = self.by_expert(every.expand(self.plan.tokens, -1), heads).plan
        return replace(self, plan=self.head_plans[heads])


def _default_count(slot_bytes: int, options: LoadOptions, device: torch.device) -> int:
    budget = _CPU_BYTES
    if device.type == "cuda":
        share = min(_GPU_SHARE, (options.memory_fraction or 1) * _BUDGET_SHARE)
        budget = int(torch.cuda.get_device_properties(device).total_memory * share)
    return max(_FEWEST_SLOTS, min(_MOST_SLOTS, budget // slot_bytes))


def _allocate(layout: SlotLayout, count: int, max_rank: int, device: torch.device, dtype: torch.dtype) -> lora.LoraBank:
    if layout.length >= 2**31:
        raise InvalidArgument(
            "LORA_TOO_LARGE",
            f"An adapter of rank {max_rank} would have {layout.length} values, and the limit is 2**31. "
            "Build with a lower max_lora_rank or fewer lora_targets.",
        )
    try:
        values = torch.empty((count, layout.length), dtype=dtype, device=device)
    except RuntimeError as error:
        gibibytes = count * layout.length * dtype.itemsize / 2**30
        raise ResourceExhausted(
            "OUT_OF_MEMORY", f"{count} LoRA slots need {gibibytes:.1f} GiB. Load with fewer lora_slots."
        ) from error
    # Not zeroed: no step reads a slot before its load, and a fill on this stream could overtake that load.
    index = torch.empty((count, layout.rows, lora.INDEX_FIELDS), dtype=torch.int32, device=device)
    if device.type == "cuda":
        # The allocator may have given out memory that queued kernels still use.
        torch.cuda.synchronize(device)
    return lora.LoraBank(values, index, max_rank, ALIGNMENT)

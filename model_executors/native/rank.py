"""What one device holds: the model or its share of it, the LoRA slots, the cache, and any drafter."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from model_executors.commands import Outcome, WeightCommand
from model_executors.native.adapters import LoraSlots
from model_executors.native.cache.budget import reserved_bytes
from model_executors.native.cache.sizing import choose_sizes
from model_executors.native.model import load_transformer
from model_executors.native.model.group import ALONE, Followers, Group
from model_executors.native.placement import Placement
from model_executors.native.runner.model_runner import Runner
from model_executors.native.sleep import memory_for
from model_executors.native.speculation.choice import DrafterChoice
from model_executors.native.updates.weights import Weights
from model_formats.checkpoint.spec_file import read_spec
from service_core.logs import load_phase
from service_core.options.build import Limits
from service_core.options.load import LoadOptions


class Rank:
    """A leader tells its `followers` what its runner and its slots do."""

    def __init__(
        self,
        folder: Path,
        limits: Limits,
        options: LoadOptions,
        placement: Placement,
        group: Group = ALONE,
        followers: Followers | None = None,
    ) -> None:
        self.placement, self._followers = placement, followers
        self.device = device = torch.device(placement.devices[group.rank])
        # Graphs cannot be captured on the default stream.
        with load_phase("context"):
            self._stream = torch.cuda.Stream(device) if placement.on_gpu else None
        self.weights = Weights(folder, device)
        with self.active():
            self.memory = memory_for(device, placement, options)
            with load_phase("weights"), self.memory.lasting():
                self.model = model = load_transformer(
                    folder / "checkpoint",
                    device,
                    max_positions=max(limits.max_seq_len, limits.max_input_len),
                    attention_window=options.attention_window,
                    sink_tokens=options.sink_tokens,
                    group=group,
                    parts=self.weights.parts,
                )
                self.weights.loaded()
                self.tower = None
                if model.tower and group.leads:
                    # Only now, since transformers takes seconds to import.
                    from model_executors.native.pictures.tower import Tower

                    self.tower = Tower(folder / "checkpoint", model, limits.max_input_len)
                self.lora = None
                if limits.max_lora_rank:
                    whole = read_spec(folder / "checkpoint")
                    self.lora = LoraSlots(whole, limits, options, device, model.dtype, group, followers)
                choice = DrafterChoice(folder, model, limits, options)
            sharing = placement.devices.count(placement.devices[group.rank])
            reserved = self.tower.reserved_bytes if self.tower else 0
            self.sizes = choose_sizes(model, limits, options, sharing, choice.needs, reserved)
            graphs = placement.allows_graphs and options.cuda_graphs is not False and not model.why_no_graphs
            if graphs:
                model.prepare_for_graphs()
            with load_phase("cache"), self.memory.lasting():
                self.runner = Runner(model, self.lora, self.sizes, graphs=graphs, followers=followers)
                self.drafter = choice.open(self.sizes, graphs=graphs)
            for part in (self.runner, self.lora, self.drafter):
                if part is not None:
                    part.register(self.memory)
            self.footprint = self.memory.footprint(self.sizes.footprint, self.sizes.host_tier_bytes)

    @contextmanager
    def active(self) -> Iterator[None]:
        """All work for the device is launched inside this."""
        with torch.inference_mode():
            if self._stream is None:
                yield
                return
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                yield

    def change_weights(self, command: WeightCommand) -> Outcome:
        """On all ranks."""
        own = self.weights.perform
        return self._followers.perform(command, own) if self._followers else own(command)

    @property
    def peak_memory_bytes(self) -> int:
        return reserved_bytes(self.device, "peak") if self._stream else 0

    def close(self) -> None:
        if self.lora is not None:
            self.lora.close()
        if self._stream is not None:
            self._stream.synchronize()
        with self.active():
            self.memory.close()

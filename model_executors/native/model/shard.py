"""One rank's part of a stack: some of each layer's heads, and some units of its MLP."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from model_executors.native.kernels.transfer import copy_weights
from model_executors.native.kernels.weight import has_fp8
from model_executors.native.model.group import Group
from model_executors.native.model.parts import Parts, Read
from model_executors.native.model.random_weights import RandomWeights
from model_formats.checkpoint.layout import Slice, rank_slice
from model_formats.checkpoint.reader import open_stack
from model_formats.spec.block import Block
from model_formats.spec.stack import StackSpec
from model_formats.spec.tensors import stack_tensors

T = TypeVar("T")


class Shard:
    """A matrix is cut by outputs where it opens a block, and by inputs where it ends one; the ranks then sum."""

    def __init__(self, whole: StackSpec, group: Group) -> None:
        self.whole, self.group = whole, group
        self.spec = whole.map(Block, lambda block: block.shard(group.size))
        self.infos = stack_tensors(whole)

    def slice(self, name: str) -> Slice | None:
        """None for a tensor that is not cut. Every rank embeds, and only the leader needs logits."""
        info = self.infos[name]
        if self.group.size == 1 or info.axis is None or name.startswith(("embedding.", "position_embedding.", "head.")):
            return None
        return rank_slice(info, self.group.size, self.group.rank)

    def inputs(self, matrix: str) -> Slice | None:
        """This rank's inputs, if the matrix is cut by them."""
        part = self.slice(name := f"{matrix}.weight")
        return part if part and part.axis == len(self.infos[name].shape) - 1 else None


class ShardReader:
    """Reads a shard's tensors, by the names of `model_formats.spec.tensors`."""

    def __init__(self, folder: Path, shard: Shard, device: torch.device, parts: Parts | None = None) -> None:
        if not has_fp8(device):
            shard = Shard(shard.whole.with_kv_cache(None), shard.group)
        self.shard, self.device = shard, device
        self.dtype: torch.dtype = getattr(torch, shard.spec.dtype)
        self.read_whole, self._parts = stored_tensors(folder, shard.whole, device), parts
        if parts:
            parts.source, self.read_whole = self.read_whole, parts.read

    def part(self, key: str, make: Callable[[], T]) -> T:
        """What `make` reads can be updated in place. The model must hold the result itself, or views of its tensors."""
        return self._parts.get(key, make) if self._parts else make()

    def held(self, name: str) -> Tensor:
        """`tensor`, as a part."""
        return self.part(name, lambda: self.tensor(name))

    def optional_held(self, name: str) -> Tensor | None:
        return self.held(name) if name in self.shard.infos else None

    def read(self, name: str) -> Tensor:
        """May be a view of the file."""
        whole, part = self.read_whole(name), self.shard.slice(name)
        return whole if part is None else whole.narrow(*part)

    def tensor(self, name: str) -> Tensor:
        # Always a copy: a mapped file may be deleted or paged out while the model runs.
        stored = self.read(name)
        return copy_weights(torch.empty(stored.shape, dtype=stored.dtype, device=self.device), stored)

    def optional(self, name: str) -> Tensor | None:
        return self.tensor(name) if name in self.shard.infos else None

    def scale(self, name: str) -> float:
        return self.part(name, lambda: float(self.read(name))) if name in self.shard.infos else 1.0


def stored_tensors(folder: Path, spec: StackSpec, device: torch.device) -> Read:
    if spec.random_weights:
        return RandomWeights(spec, device)
    tensors = open_stack(folder)
    return lambda name: tensors[name].read()

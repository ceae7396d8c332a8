"""One rank's part of a stack: some of each layer's heads, and some units of its MLP."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from model_executors.native.kernels.weight import has_fp8
from model_executors.native.model.group import Group
from model_executors.native.model.random_weights import RandomWeights
from model_formats.checkpoint.layout import Slice, rank_slice
from model_formats.checkpoint.reader import open_stack
from model_formats.spec.block import Block
from model_formats.spec.stack import StackSpec
from model_formats.spec.tensors import stack_tensors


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

    def __init__(self, folder: Path, shard: Shard, device: torch.device) -> None:
        if not has_fp8(device):
            shard = Shard(shard.whole.with_kv_cache(None), shard.group)
        self.shard, self.device = shard, device
        self.dtype: torch.dtype = getattr(torch, shard.spec.dtype)
        self.read_whole: Callable[[str], Tensor]
        if shard.spec.random_weights:
            self.read_whole = RandomWeights(shard.whole, device)
        else:
            tensors = open_stack(folder)
            self.read_whole = lambda name: tensors[name].read()

    def read(self, name: str) -> Tensor:
        """May be a view of the file."""
        whole, part = self.read_whole(name), self.shard.slice(name)
        return whole if part is None else whole.narrow(*part)

    def tensor(self, name: str) -> Tensor:
        # Always a copy: a mapped file may be deleted or paged out while the model runs.
        return self.read(name).to(self.device, memory_format=torch.contiguous_format, copy=True)

    def optional(self, name: str) -> Tensor | None:
        return self.tensor(name) if name in self.shard.infos else None

    def scale(self, name: str) -> float:
        return float(self.read(name)) if name in self.shard.infos else 1.0

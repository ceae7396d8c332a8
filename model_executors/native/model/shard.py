"""One rank's part of a stack: some of each layer's heads, and some units of its MLP."""

from msgspec.structs import replace
from torch import Tensor

from model_executors.native.model.group import Group
from model_formats.checkpoint.layout import Slice, rank_slice
from model_formats.spec.stack import Sharding, StackSpec
from model_formats.spec.tensors import stack_tensors


class Shard:
    """A map is cut by outputs where it opens a block, and by inputs where it ends one; the ranks then sum."""

    def __init__(self, whole: StackSpec, group: Group) -> None:
        self.whole, self.group = whole, group
        self.spec = replace(
            whole,
            num_heads=whole.num_heads // group.size,
            num_kv_heads=max(1, whole.num_kv_heads // group.size),
            intermediate_size=whole.intermediate_size // group.size,
        )
        self._split = replace(whole, sharding=Sharding(tp=group.size))
        self._infos = stack_tensors(self._split)

    def slice(self, name: str) -> Slice | None:
        """None for a tensor that is not cut. The head is not, since only the leader needs logits."""
        info = self._infos[name]
        if self.group.size == 1 or info.axis is None or name.startswith("head."):
            return None
        return rank_slice(self._split, name, info, self.group.rank)

    def cut(self, name: str, tensor: Tensor) -> Tensor:
        part = self.slice(name)
        return tensor if part is None else tensor.narrow(*part)

    def inputs(self, linear: str) -> Slice | None:
        """This rank's inputs, if the map is cut by them."""
        part = self.slice(name := f"{linear}.weight")
        return part if part and part.axis == len(self._infos[name].shape) - 1 else None

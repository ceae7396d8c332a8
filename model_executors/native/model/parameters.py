"""What blocks are made from: a stack's tensors on the device, in the forms that the kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from model_executors.native.cache.needs import CacheNeed
from model_executors.native.kernels.batch import Projection
from model_executors.native.kernels.protocol import Kernels, Norm
from model_executors.native.kernels.weight import Weight, dense_weight, dynamic_int8_weight
from model_executors.native.model import weights
from model_executors.native.model.linear import Linear
from model_executors.native.model.positions import Positions
from model_executors.native.model.shard import ShardReader
from model_formats.spec.block import Block
from model_formats.spec.stack import StackSpec


@dataclass(frozen=True)
class StackParameters:
    reader: ShardReader
    positions: Positions
    kernels: Kernels
    # By layer: where its keys and values are, and their scale. Later layers may read them.
    kept: dict[int, tuple[CacheNeed, float]] = field(default_factory=dict)

    @property
    def spec(self) -> StackSpec:
        """With the sizes of this rank's shard."""
        return self.reader.shard.spec

    def norm(self, name: str) -> Norm:
        def make() -> Norm:
            bias = self.reader.optional(f"{name}.bias")
            return Norm(self.reader.tensor(f"{name}.weight"), bias, self.spec.norm_epsilon, centered=bias is not None)

        return self.reader.part(name, make)

    def head(self) -> Weight:
        def make() -> Weight:
            reader = self.reader
            matrix = reader.held("embedding.weight") if self.spec.tied_head else reader.tensor("head.weight")
            form = dynamic_int8_weight if self.spec.int8_head else dense_weight
            return self.kernels.prepare(form(matrix, reader.optional("head.bias")))

        return self.reader.part("head", make)

    def optional_norm(self, name: str) -> Norm | None:
        return self.norm(name) if f"{name}.weight" in self.reader.shard.infos else None


class BlockParameters:
    """Names are those within the block."""

    def __init__(self, stack: StackParameters, layer: int, block: Block, name: str = "") -> None:
        self.stack, self.layer, self.name = stack, layer, name or f"layers.{layer}.{block.name}"
        self._reader, self._prefix = stack.reader, f"{self.name}."
        self._formats = {self._prefix + name: matrix.format for name, matrix in block.matrices.items()}

    def tensor(self, name: str) -> Tensor:
        return self._reader.tensor(self._prefix + name)

    def scale(self, name: str) -> float:
        return self._reader.scale(self._prefix + name)

    def norm(self, name: str) -> Norm:
        return self.stack.norm(self._prefix + name)

    def within(self, field: str, block: Block) -> "BlockParameters":
        """For a block inside this one."""
        return BlockParameters(self.stack, self.layer, block, f"{self.name}.{field}")

    def linear(self, projection: Projection, *names: str) -> Linear:
        """Matrices that read the same input. Neighbours of one format become one weight."""
        matrices = tuple(self._prefix + name for name in names)
        return self._reader.part(" and ".join(matrices), lambda: self._linear(projection, matrices))

    def _linear(self, projection: Projection, matrices: tuple[str, ...]) -> Linear:
        alike = groupby(matrices, self._formats.__getitem__)
        runs = [(format, run) for format, names in alike for run in weights.joinable(self._reader, format, list(names))]
        loaded = (weights.load_weight(self._reader, format, run, self._bias(run)) for format, run in runs)
        return Linear(
            tuple(map(self.stack.kernels.prepare, loaded)),
            self._bias(matrices),
            self.stack.spec.role,
            self.layer,
            projection,
            matrices,
            weights.margin(self._reader, runs[0][0], matrices[0]),
        )

    def _bias(self, matrices: Sequence[str]) -> Tensor | None:
        shard, biases = self._reader.shard, [self._reader.optional(f"{name}.bias") for name in matrices]
        # Where the ranks' outputs are summed, only one may add the bias.
        if all(bias is None for bias in biases) or (shard.inputs(matrices[0]) and not shard.group.leads):
            return None
        parts = zip(matrices, biases, strict=True)
        return torch.cat([self._zero_bias(name) if bias is None else bias for name, bias in parts], -1)

    def _zero_bias(self, matrix: str) -> Tensor:
        rows = self._reader.read(f"{matrix}.weight").shape[:-1]
        return torch.zeros(rows, dtype=self._reader.dtype, device=self._reader.device)

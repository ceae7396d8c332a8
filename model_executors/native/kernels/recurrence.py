"""What the kernels of recurrent mixers work with. `model_formats/spec/recurrent.py` has the formulas."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from model_executors.native.kernels.batch import PADDING_ROW, Batch

# Under the square root that gives a query's or a key's length.
LENGTH_EPSILON = 1e-6
# In the first column of a table of states: the row's tokens include no draft.
NO_DRAFT = 0


@dataclass(frozen=True, slots=True)
class Recurrence:
    """One layer. Its state is vectors of `key_size`: each head's matrix, then the convolution's latest inputs."""

    heads: int
    groups: int
    key_size: int
    value_size: int
    taps: Tensor  # [width, channels], the latest input's last
    conv_bias: Tensor | None
    # Each is [heads] in float32. The delta rule has no `skip`, which is Mamba's D.
    rate: Tensor  # -exp(A_log)
    dt_bias: Tensor
    skip: Tensor | None

    @property
    def values(self) -> int:
        """The channels of v, which those of q and k follow. Also the number of vectors in the matrices."""
        return self.heads * self.value_size

    @property
    def input_vectors(self) -> int:
        """For one input of the convolution. That of position p lies in place p % (width - 1)."""
        return 2 * self.groups + -(-self.values // self.key_size)

    @property
    def state_vectors(self) -> int:
        return self.values + (len(self.taps) - 1) * self.input_vectors


@dataclass(frozen=True, slots=True)
class States:
    """One layer's share of every sequence's state. Vectors fill a block's lanes in turn, and then the next block."""

    data: Tensor  # [lanes, blocks, vectors, key size] in float32
    # For each row: the position of its first draft token, from which on the state stays as it is; then its blocks.
    table: Tensor
    first: int  # the layer's first vector


class Runs(NamedTuple):
    """A run is one sequence's tokens in a batch. Both tensors have an entry for each token."""

    starts: Tensor
    # Of the run that begins at this token; 0 for other tokens and for padding.
    lengths: Tensor

    @classmethod
    def of(cls, batch: Batch) -> "Runs":
        rows, positions = batch.rows, batch.positions
        follows = (rows == rows.roll(1)) & (positions == positions.roll(1) + 1)
        tokens = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        starts = tokens.masked_fill_(follows, 0).cummax(0).values
        return cls(starts, torch.zeros_like(rows).index_add_(0, starts, (rows != PADDING_ROW).int()))


class StepRecurrence(Protocol):
    """Recurrences over one batch. A result lasts until the next call."""

    def scan(self, vqk: Tensor, gates: Tensor, layer: Recurrence, states: States) -> Tensor:
        """Each token's y. `gates` is a, then b if there is one. A sequence at position 0 starts from zeros."""

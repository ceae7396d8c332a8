"""What a block is given in a forward pass, and what it must offer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from model_executors.native.cache.kv_cache import KvCache
from model_executors.native.cache.needs import CacheNeed
from model_executors.native.kernels.batch import LoraDeltas
from model_executors.native.kernels.inputs import Cast
from model_executors.native.kernels.protocol import Kernels, StepAttention
from model_executors.native.kernels.recurrence import StepRecurrence
from model_executors.native.model.group import Group
from model_formats.spec.stack import Stack

# Sees the input of every linear map, with its stack and the names of the matrices that read it.
Observer = Callable[[Stack, Sequence[str], Tensor], None]


@dataclass(frozen=True, slots=True)
class ForwardContext:
    """What all layers of one forward pass work with."""

    kernels: Kernels
    attention: StepAttention
    recurrence: StepRecurrence
    cache: KvCache
    lora: LoraDeltas | None
    observer: Observer | None
    group: Group
    # For per-layer embeddings: the tokens' ids, and their embeddings at the stack's start.
    tokens: tuple[Tensor, Tensor] | None = None
    # [tokens, layers, hidden]: what joins the residual after each of the first layers. Zero but for pictures.
    deepstack: Tensor | None = None


class Block(Protocol):
    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor: ...

    def input_cast(self, context: ForwardContext) -> Cast:
        """How the norm before may round the input."""


@runtime_checkable
class CachingBlock(Protocol):
    """A block that keeps something between steps. It finds its memory with `context.cache.pages(need)`."""

    # By the name of the block in the checkpoint.
    cache_needs: dict[str, CacheNeed]

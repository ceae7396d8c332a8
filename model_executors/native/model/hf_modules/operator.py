"""The custom operator through which transformers' modules call our kernels. torch.compile does not trace into it."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from model_executors.native.model.context import ForwardContext


@dataclass(frozen=True, slots=True)
class Pass:
    context: ForwardContext
    # By a module's number: how often it has been called.
    calls: dict[int, int] = field(default_factory=dict)


_PASS: ContextVar[Pass] = ContextVar("pass")
_MODULES: "weakref.WeakValueDictionary[int, Inserted]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


@contextmanager
def forward_pass(context: ForwardContext) -> Iterator[Pass]:
    token = _PASS.set(current := Pass(context))
    try:
        yield current
    finally:
        _PASS.reset(token)


class Inserted(nn.Module):
    """A module of ours in the library's model. Its `forward` may be compiled; its `compute` never is."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.number = dtype, next(_NUMBERS)
        _MODULES[self.number] = self
        # A tensor, so that layers which differ only in their weights share their compiled code.
        self._handle = torch.tensor([self.number], device="cpu")

    def run(self, inputs: list[Tensor], width: int) -> Tensor:
        """Calls `compute`."""
        result: Tensor = torch.ops.enginehouse.run(self._handle, inputs, width)
        return result

    def compute(self, inputs: list[Tensor], context: ForwardContext, earlier_calls: int) -> Tensor:
        """A new tensor, with the rows and the type of the first input."""
        raise TypeError(f"{type(self).__name__} computes nothing")


def _run(handle: Tensor, inputs: list[Tensor], width: int) -> Tensor:
    current, number = _PASS.get(), int(handle)
    earlier = current.calls.get(number, 0)
    current.calls[number] = earlier + 1
    return _MODULES[number].compute([x.contiguous() for x in inputs], current.context, earlier).contiguous()


torch.library.define("enginehouse::run", "(Tensor handle, Tensor[] inputs, int width) -> Tensor")
torch.library.impl("enginehouse::run", "CompositeExplicitAutograd", _run)
torch.library.register_fake(
    "enginehouse::run", lambda handle, inputs, width: inputs[0].new_empty(inputs[0].shape[0], width)
)

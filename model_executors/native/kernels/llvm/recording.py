"""Launches recorded once and replayed by one call, as a CUDA graph is on a GPU.

Between two products, Python runs with caches that the weights have just swept, and on one core. For a small model
that would be half of a step.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from model_executors.native.kernels.llvm import compiler
from model_executors.native.kernels.llvm.compiler import Kernel, Launch, compile_kernel, words_of
from model_executors.native.kernels.llvm.language import I64, Pointer, Value
from model_executors.native.kernels.llvm.team import TeamProgram

_ALLOCATIONS = {torch.empty, torch.empty_like}
# They read no tensor's content, and make no second name for its memory.
_QUESTIONS: set[Callable[..., Any]] = {Tensor.data_ptr, Tensor.is_contiguous, Tensor.numel, Tensor.stride}
_QUESTIONS |= {Tensor.__len__, Tensor.shape.__get__, Tensor.dtype.__get__}  # type: ignore[attr-defined]
# For each launch: its code's address, and then its arguments.
_WORDS = 16


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        self.allocated: dict[int, Tensor] = {}
        self.only_launches = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _ALLOCATIONS:
            self.allocated[id(result)] = result
        elif func not in _QUESTIONS and not (func is Tensor.contiguous and result is args[0]):
            self.only_launches = False
        return result


def record(run: Callable[[], Tensor]) -> tuple[Tensor, Recording | None]:
    """The result, and a recording unless torch did some of the work."""
    launches: list[Launch] = []
    token = compiler.recorded.set(launches)
    try:
        with _Watcher() as watcher:
            result = run()
    finally:
        compiler.recorded.reset(token)
    if not watcher.only_launches:
        return result, None
    return result.clone(), Recording(launches, set(watcher.allocated) - {id(result)}, result)


class Recording:
    """It keeps the tensors that it reads, but for weights. Those it must not outlast, which `is_current` tells."""

    def __init__(self, launches: Sequence[Launch], temporaries: set[int], result: Tensor) -> None:
        self._result = result
        self._weights = [(launch.weight, launch.weight.panels) for launch in launches if launch.weight]
        self._kernels = [launch.kernel for launch in launches]
        self._kept: list[object] = []
        self._table = torch.zeros(len(launches), _WORDS, dtype=torch.int64)
        table = self._table.numpy()
        last_use = {id(each): index for index, launch in enumerate(launches) for each in launch.arguments}
        # Layers take turns at a few buffers, which then stay in the cache.
        buffers: dict[int, Tensor] = {}
        free: dict[int, list[Tensor]] = defaultdict(list)
        for index, (kernel, arguments, weight) in enumerate(launches):
            own = {id(each): each for each in arguments if isinstance(each, Tensor) and id(each) in temporaries}
            for key, tensor in own.items():
                if key not in buffers:
                    buffers[key] = free[tensor.nbytes].pop() if free[tensor.nbytes] else tensor
            placed = [buffers.get(id(each), each) for each in arguments]
            table[index, : 1 + len(placed)] = kernel.body, *words_of(placed)
            self._kept += [each for each in placed if weight is None or each is not weight.values]
            for key, tensor in own.items():
                if last_use[key] == index:
                    free[tensor.nbytes].append(buffers[key])

    @property
    def is_current(self) -> bool:
        """A weight that takes new values is laid out anew, elsewhere."""
        return all(weight.panels is panels for weight, panels in self._weights)

    def replay(self) -> Tensor:
        _player()(torch.get_num_threads(), self._table, len(self._kernels))
        return self._result.clone()


@cache
def _player() -> Kernel:
    def write(program: TeamProgram, table: Pointer, launches: Value) -> None:
        with program.loop(0, launches) as index:
            program.call_address(table[index * _WORDS], table + (index * _WORDS + 1), program.member)

    return compile_kernel(compiler.host(), (I64, int), write)

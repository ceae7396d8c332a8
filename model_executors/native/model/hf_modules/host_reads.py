"""Finds where a forward pass goes through the host. A graph would fail there, or replay one step's values for ever."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_READS = {"item", "tolist", "numpy", "cpu", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__"}
# The shape of their result depends on values.
_SIZED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
_UPLOADS = {"tensor", "as_tensor"}


@contextmanager
def synchronizations(device: torch.device) -> Iterator[list[warnings.WarningMessage]]:
    """Afterwards the list has each wait for a GPU, also those inside an operation that `HostReads` does not know."""
    found: list[warnings.WarningMessage] = []
    if device.type != "cuda":
        yield found
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found += [one for one in caught if "called a synchronizing" in str(one.message)]


class HostReads(TorchFunctionMode):
    """It sees nothing inside our operator."""

    def __init__(self) -> None:
        super().__init__()
        # A clause about the first that it met.
        self.found = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        if not self.found and _needs_host(name, args, kwargs, result):
            frame = next(one for one in reversed(traceback.extract_stack()[:-1]) if "/torch/" not in one.filename)
            self.found = f"its code needs the host in every step ({name} in {Path(frame.filename).name}:{frame.lineno})"
        return result


def _needs_host(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    if name in _READS | _SIZED_BY_VALUES:
        return True
    if name in _UPLOADS:
        return not isinstance(args[0], Tensor) and kwargs.get("device") is not None
    if name == "new_tensor":
        return True
    if name in ("to", "cuda", "type_as"):
        return bool(args[0].device != result.device)
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        return any(map(_is_read_as_index, indices))
    if name == "repeat_interleave":
        return isinstance(args[1] if len(args) > 1 else kwargs.get("repeats"), Tensor) and "output_size" not in kwargs
    return name == "where" and len(args) + len(kwargs) == 1


def _is_read_as_index(index: Any) -> bool:
    return isinstance(index, list) or (isinstance(index, Tensor) and (index.dtype == torch.bool or not index.ndim))

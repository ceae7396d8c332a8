"""Remembers which stored tensors each part of a loaded stack was made of, so that it can take new ones in place.

The code that loaded a part makes it again, and the result is copied over the first. So every layout and every derived
tensor follows, and each address that a CUDA graph holds stays valid.
"""

import dataclasses
from collections.abc import Callable, Iterator, Set
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
import torch
from torch import Tensor

from model_executors.native.kernels.weight import Weight
from service_core.errors import FailedPrecondition

T = TypeVar("T")
Read = Callable[[str], Tensor]
Write = Callable[[], object]


class _Part(NamedTuple):
    make: Callable[[], Any]
    result: Any
    names: set[str]


class Parts:
    def __init__(self, device: torch.device) -> None:
        # Where tensors come from. Between loads there is nothing, so that no file stays mapped.
        self.source: Read | None = None
        # Tensors that were read outside of any part, and so cannot change.
        self.fixed: set[str] = set()
        self._on_cpu = device.type == "cpu"
        self._parts: dict[str, _Part] = {}
        self._outermost: dict[str, _Part] = {}
        self._reading = [self.fixed]
        self._changed: Set[str] = frozenset()
        self._remade: dict[str, Any] | None = None

    def read(self, name: str) -> Tensor:
        assert self.source
        if self._remade is None:
            self._reading[-1].add(name)
        return self.source(name)

    def get(self, key: str, make: Callable[[], T]) -> T:
        """Parts may lie within each other. An inner one is made again only if its own tensors change."""
        if self._remade is not None:
            if key not in self._remade and not self._changed.isdisjoint(self._parts[key].names):
                self._remade[key] = make()
            return cast(T, self._remade.get(key, self._parts[key].result))
        if key not in self._parts:
            self._reading.append(set())
            self._parts[key] = _Part(make, make(), self._reading.pop())
        part = self._parts[key]
        if len(self._reading) > 1:
            self._reading[-1] |= part.names
        else:
            self._outermost[key] = part
        return cast(T, part.result)

    def touched_by(self, changed: Set[str]) -> list[str]:
        return [key for key, part in self._outermost.items() if not changed.isdisjoint(part.names)]

    def remake(self, key: str, changed: Set[str], source: Read) -> list[Write]:
        """What would bring one of the outermost parts up to date. Nothing has changed yet."""
        remade: dict[str, Any] = {}
        self.source, self._changed, self._remade = source, changed, remade
        try:
            self.get(key, self._parts[key].make)
        finally:
            self.source = self._remade = None
        seen: set[int] = set()
        return [write for at, new in remade.items() for write in self._writes(self._parts[at].result, new, at, seen)]

    def _writes(self, old: Any, new: Any, key: str, seen: set[int]) -> Iterator[Write]:
        if old is new or id(old) in seen:
            return
        if type(old) is not type(new):
            raise _unfit(key, "take another form")
        if isinstance(old, Tensor):
            seen.add(id(old))
            if old.shape != new.shape or not (old.dtype == new.dtype or torch.equal(new.to(old).to(new), new)):
                raise _unfit(key, f"do not fit the {old.dtype} in which the present ones are held")
            yield partial(old.copy_, new)
        elif isinstance(old, Weight) and self._on_cpu:
            # There the layout depends on the values, and no graph holds an address.
            seen.add(id(old))
            yield from (partial(object.__setattr__, old, name, value) for name, value in _fields(new).items())
        elif fields := _fields(old):
            if fields.keys() != (others := _fields(new)).keys():
                raise _unfit(key, "take another form")
            for name, value in fields.items():
                yield from self._writes(value, others[name], key, seen)
        elif old != new:
            raise _unfit(key, "change a number that is a constant of the kernels' launches")


def _fields(value: Any) -> dict[Any, Any]:
    """Empty for a plain value."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if isinstance(value, type | msgspec.Struct):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def _unfit(key: str, why: str) -> FailedPrecondition:
    return FailedPrecondition(
        "NOT_UPDATABLE", f"The new values of {key} {why}, so they cannot be put in place. Build and load them instead."
    )

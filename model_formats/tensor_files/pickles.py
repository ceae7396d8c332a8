"""Pickles read as data. Nothing that a pickle names is ever imported or called.

A name is either replaced by something harmless, or becomes a `Record` of its arguments and state, or is refused.
"""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from model_formats.tensor_files.buffers import BufferFile, damaged, truncated
from service_core.errors import InvalidArgument, ServiceError


class Record:
    """Stands in for an object of the class `name`."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any = None
    contents: dict[Any, Any]

    def __new__(cls, *args: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.args, record.contents = args, {}
        return record

    def __setitem__(self, key: Any, value: Any) -> None:
        self.contents[key] = value

    def append(self, value: Any) -> None:
        self.contents[len(self.contents)] = value


_PLAIN_DATA: dict[str, Any] = {
    "collections.OrderedDict": dict,
    "torch.Size": tuple,
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
}


class _Unpickler(pickle._Unpickler):
    """The Python unpickler, because the C one allocates as much memory as a damaged opcode asks for."""

    stack: list[Any]

    def __init__(self, file: BufferFile, label: str, known: Mapping[str, Any], inert: Sequence[str]) -> None:
        super().__init__(file, encoding="utf-8")
        self._label = label
        self._known = {**_PLAIN_DATA, **known}
        self._inert = tuple(f"{prefix}." for prefix in inert)

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full_name not in self._known:
            if not f"{full_name}.".startswith(self._inert):
                raise InvalidArgument(
                    "UNSAFE_PICKLE",
                    f"{self._label} is a pickle that names code ({full_name[:200]!r}), which is never run. "
                    "Save the tensors alone, as safetensors or as a plain state dict.",
                )
            self._known[full_name] = type("Record", (Record,), {"name": full_name})
        return self._known[full_name]

    def _keep_state(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Record):
            self.stack[-1].state = state

    dispatch = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: _keep_state}  # type: ignore[dict-item]  # noqa: RUF012
    del dispatch[pickle.BYTEARRAY8[0]]


def read_pickle(
    file: BufferFile,
    label: str,
    inert: Sequence[str] = (),
    known: Mapping[str, Any] | None = None,
    persistent: Callable[[Any], Any] | None = None,
) -> Any:
    """`inert` lists the packages, modules and classes that become records; `known` replaces single names."""
    unpickler = _Unpickler(file, label, known or {}, inert)
    if persistent:
        unpickler.persistent_load = persistent  # type: ignore[assignment, method-assign]
    try:
        return unpickler.load()
    except ServiceError:
        raise
    except EOFError:
        raise truncated(label, "its pickle ends early") from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise damaged(label, f"its pickle cannot be read ({type(error).__name__}: {error})") from None

"""Pickles read as data. Nothing that a pickle names is ever imported or called.

A name is either replaced by something harmless, or becomes a `Record` of its arguments and state, or is refused.
"""

import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from model_formats.tensor_files.buffers import BufferFile, damaged, truncated
from service_core.errors import InvalidArgument, ServiceError


class Record:
    """Stands in for an object of the class `name`."""

    name: ClassVar[str]
    # All the records of its pickle.
    made: ClassVar[list["Record"]]
    args: tuple[Any, ...]
    state: Any = None
    contents: dict[Any, Any]

    def __new__(cls, *args: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.args, record.contents = args, {}
        cls.made.append(record)
        return record

    def __setitem__(self, key: Any, value: Any) -> None:
        self.contents[key] = value

    def append(self, value: Any) -> None:
        self.contents[len(self.contents)] = value


def _enum_member(owner: Any, name: Any) -> Record:
    """Some Pythons, such as 3.11.2, pickle a member as `getattr(cls, name)`, where others have `cls(value)`."""
    if not (isinstance(owner, type) and issubclass(owner, Record)):
        raise InvalidArgument("UNSAFE_PICKLE", "A pickle names code ('builtins.getattr'), which is never run.")
    member: Record = owner.__new__(owner, name)
    return member


_PLAIN_DATA: dict[str, Any] = {
    "builtins.getattr": _enum_member,
    "collections.OrderedDict": dict,
    "torch.Size": tuple,
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
}
_MAX_DEPTH = 64
_MAX_BITS = 1000
_FREE_BYTES = 16 << 20
_MAX_EXPANSION = 200
# The kinds of values that have no fixed size.
_GROWING = (dict, list, tuple, set, frozenset, str, bytes, int)
# Those that push a value again, or one that can be hashed.
_CHARGED_OPCODES = "GET BINGET LONG_BINGET DUP TUPLE TUPLE1 TUPLE2 TUPLE3 REDUCE NEWOBJ NEWOBJ_EX OBJ INST"
_CHARGED_CODES = [getattr(pickle, name)[0] for name in _CHARGED_OPCODES.split()]


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, int) and value.bit_length() > _MAX_BITS:
        raise ValueError("it holds a number too long to print")
    if isinstance(value, str):
        value.encode()  # Half a surrogate pair, which no library takes, raises.
    if isinstance(value, dict):
        return *value, *value.values()
    return () if isinstance(value, str | bytes | int) else value


def _charging(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_and_charge(unpickler: "_Unpickler") -> None:
        load(unpickler)
        unpickler.charge(unpickler.stack[-1])

    return load_and_charge


class _Unpickler(pickle._Unpickler):
    """The Python unpickler, because the C one allocates as much memory as a damaged opcode asks for."""

    stack: list[Any]

    def __init__(self, file: BufferFile, label: str, known: Mapping[str, Any], inert: Sequence[str]) -> None:
        super().__init__(file, encoding="utf-8")
        self._file = file
        self._label = label
        self._known = {**_PLAIN_DATA, **known}
        self._inert = tuple(f"{prefix}." for prefix in inert)
        self._records: list[Record] = []
        self._bytes = 0

    def load(self) -> Any:
        value = super().load()
        # A list can be filled after it was shared.
        self.charge([value, *([record.args, record.state, record.contents] for record in self._records)])
        return value

    def charge(self, value: Any) -> None:
        """Count a value's bytes as if nothing in it were shared: that is what it costs to hash, copy or print it.

        A few bytes can stand for billions of values, and hashing a deep tuple overflows the C stack.
        """
        level = [value]
        for _ in range(_MAX_DEPTH):
            if not (level := [item for item in level if isinstance(item, _GROWING)]):
                return
            self._bytes += sum(map(sys.getsizeof, level))
            if self._bytes > _FREE_BYTES and self._bytes > _MAX_EXPANSION * self._file.tell():
                raise ValueError("it repeats its own values too often")
            level = [part for item in level for part in _parts(item)]
        raise ValueError(f"it is nested over {_MAX_DEPTH} deep")

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full_name not in self._known:
            if not f"{full_name}.".startswith(self._inert):
                raise InvalidArgument(
                    "UNSAFE_PICKLE",
                    f"{self._label} is a pickle that names code ({full_name[:200]!r}), which is never run. "
                    "Save the tensors alone, as safetensors or as a plain state dict.",
                )
            self._known[full_name] = type("Record", (Record,), {"name": full_name, "made": self._records})
        return self._known[full_name]

    def _keep_state(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Record):
            self.stack[-1].state = state

    dispatch = {  # noqa: RUF012
        **pickle._Unpickler.dispatch,
        **{code: _charging(pickle._Unpickler.dispatch[code]) for code in _CHARGED_CODES},
        pickle.BUILD[0]: _keep_state,
    }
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

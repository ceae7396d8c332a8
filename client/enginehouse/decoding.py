"""Protobuf messages to plain Python values."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from datetime import timezone
from typing import TYPE_CHECKING, Any, TypeVar

from enginehouse import values
from enginehouse.errors import Error
from enginehouse.schema import enum_names, is_map, is_repeated

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")


def decode(kind: type[T], message: Any) -> T:
    return kind(*[read(message) for read in _readers(kind.__name__, message.DESCRIPTOR)])


def decode_options(message: Any) -> dict[str, Any]:
    """The fields that are set, in the form that calls accept."""
    return {field.name: _reader(field)(message) for field, _ in message.ListFields()}


def decode_tensor(tensor: Any) -> NDArray[np.float32]:
    import numpy as np

    if tensor.dtype == "bfloat16":  # numpy lacks the type, which is the upper half of a float32
        array = (np.frombuffer(tensor.data, "<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        array = np.frombuffer(tensor.data, np.dtype(tensor.dtype).newbyteorder("<")).astype(np.float32)
    return array.reshape(tuple(tensor.shape))


_SPECIAL: dict[str, Callable[[Any], Any]] = {
    "Error": Error.from_message,
    "Tensor": decode_tensor,
    "Timestamp": lambda time: time.ToDatetime(timezone.utc),
    "TokenIds": lambda tokens: list(tokens.ids),
}


@functools.cache
def _readers(kind: str, descriptor: Any) -> list[Callable[[Any], Any]]:
    return [_reader(descriptor.fields_by_name[field.name]) for field in dataclasses.fields(getattr(values, kind))]


@functools.cache
def _reader(field: Any) -> Callable[[Any], Any]:
    name = field.name
    if is_map(field):
        return lambda message: dict(getattr(message, name))
    convert = _converter(field)
    if is_repeated(field):
        return lambda message: [convert(item) for item in getattr(message, name)]
    if field.has_presence and not _always_present(field):
        return lambda message: convert(getattr(message, name)) if message.HasField(name) else None
    return lambda message: convert(getattr(message, name))


def _always_present(field: Any) -> bool:
    """Whether an unset message reads as an empty one, which its dataclass says by leaving out `None`."""
    owner = getattr(values, field.containing_type.name, None)
    return owner is not None and "None" not in owner.__annotations__[field.name]


def _converter(field: Any) -> Callable[[Any], Any]:
    if field.enum_type is not None:
        return enum_names(field.enum_type).get
    if field.message_type is None:
        return lambda value: value
    name = field.message_type.name
    if name.endswith("Options"):
        return decode_options
    return _SPECIAL.get(name) or functools.partial(decode, getattr(values, name))

"""Parses a request, after counting what it holds: two bytes on the wire can become hundreds in memory."""

import functools
from collections.abc import Iterator
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from enginehouse.schema import is_map
from service_core import lanes
from service_core.errors import InvalidArgument

M = TypeVar("M", bound=Message)

MAX_REQUEST_BYTES = 64 << 20
# Fields, at any depth. A list of whole numbers is one field, and this many of its numbers count as another.
MAX_FIELDS = 1 << 20
NUMBERS_PER_FIELD = 16
# A message of this size cannot hold too many.
_UNCOUNTED_BYTES = MAX_FIELDS
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_CONTINUING_BYTES = bytes(range(0x80, 0x100))
_VARINT_TYPES = {
    getattr(FieldDescriptor, f"TYPE_{name}")
    for name in ("BOOL", "ENUM", "INT32", "INT64", "UINT32", "UINT64", "SINT32", "SINT64")
}


async def parse(data: bytes, kind: type[M]) -> M:
    try:
        # A chunk of a file is large but has few fields, which the first few steps show.
        if len(data) > _UNCOUNTED_BYTES and _excess(data, kind, lanes.INLINE_COST):
            return await lanes.run("", len(data), _parse_counted, data, kind)
        return kind.FromString(data)
    except (DecodeError, IndexError):
        raise InvalidArgument("INVALID_MESSAGE", f"The request is not a {kind.DESCRIPTOR.name} message.") from None


def _parse_counted(data: bytes, kind: type[M]) -> M:
    if name := _excess(data, kind, MAX_FIELDS):
        raise InvalidArgument(
            "INVALID_FIELD", f"{name} takes the message past {MAX_FIELDS} fields and list entries. Send fewer at once."
        )
    return kind.FromString(data)


def _excess(data: bytes, kind: type[Message], allowed: int) -> str | None:
    """The name of the field at which the count passes `allowed`."""
    for name, count in _fields(data, 0, len(data), kind.DESCRIPTOR):
        if (allowed := allowed - count) < 0:
            return name
    return None


def _fields(data: bytes, position: int, end: int, message: Any) -> Iterator[tuple[str, int]]:
    known = _layout(message)
    while position < end:
        tag, position = _varint(data, position)
        name, inner, numbers = known.get(tag >> 3, ("An unknown field", None, False))
        yield name, 1
        if tag & 7 == _VARINT:
            _, position = _varint(data, position)
        elif tag & 7 == _DELIMITED:
            size, start = _varint(data, position)
            position = start + size
            if inner:
                yield from _fields(data, start, position, inner)
            elif numbers:
                for at in range(start, min(position, end), _UNCOUNTED_BYTES):
                    piece = data[at : min(at + _UNCOUNTED_BYTES, position)]
                    yield name, len(piece.translate(None, _CONTINUING_BYTES)) // NUMBERS_PER_FIELD
        else:
            position += _FIXED_BYTES.get(tag & 7, 0)


@functools.cache
def _layout(message: Any) -> dict[int, tuple[str, Any, bool]]:
    """Each field's name, the message to count inside it, and whether it holds whole numbers."""
    return {
        field.number: (field.name, None if _is_flat_map(field) else field.message_type, field.type in _VARINT_TYPES)
        for field in message.fields
    }


def _is_flat_map(field: Any) -> bool:
    return is_map(field) and not field.message_type.fields_by_name["value"].message_type


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        value, position = value | (byte & 0x7F) << shift, position + 1
        if byte < 0x80:
            return value, position
    raise DecodeError

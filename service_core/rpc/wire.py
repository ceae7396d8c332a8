"""Parses a request, after counting what it holds: two bytes on the wire can become hundreds in memory."""

import functools
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from enginehouse.schema import is_map
from service_core import lanes
from service_core.errors import InvalidArgument

M = TypeVar("M", bound=Message)
# By number: each field's name, the message to count inside it, and whether it holds whole numbers.
_Layout = dict[int, tuple[str, Any, bool]]

MAX_REQUEST_BYTES = 64 << 20
# Fields, at any depth. A list of whole numbers is one field, and this many of its numbers count as another.
MAX_FIELDS = 1 << 20
NUMBERS_PER_FIELD = 16
# A message of this size cannot hold too many.
_UNCOUNTED_BYTES = MAX_FIELDS
_UNKNOWN = ("An unknown field", None, False)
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
    # One flat loop, with the one-byte cases written out: it may run a million times.
    position, end, known = 0, len(data), _layout(kind.DESCRIPTOR)
    outer: list[tuple[int, _Layout]] = []
    while position < len(data):
        while position >= end:
            end, known = outer.pop()
        tag, position = (data[position], position + 1) if data[position] < 0x80 else _varint(data, position)
        name, inner, numbers = known.get(tag >> 3, _UNKNOWN)
        allowed -= 1
        if tag & 7 == _DELIMITED:
            size, position = (data[position], position + 1) if data[position] < 0x80 else _varint(data, position)
            if inner and size:
                outer.append((end, known))
                end, known = position + size, _layout(inner)
            else:
                allowed -= _numbers(data, position, position + size, allowed) if numbers else 0
                position += size
        elif tag & 7 == _VARINT:
            _, position = _varint(data, position)
        else:
            position += _FIXED_BYTES.get(tag & 7, 0)
        if allowed < 0:
            return name
    return None


def _numbers(data: bytes, start: int, end: int, allowed: int) -> int:
    """What a packed list counts for. Each number has one byte that does not continue."""
    count = 0
    for at in range(start, min(end, len(data)), _UNCOUNTED_BYTES):
        count += len(data[at : min(at + _UNCOUNTED_BYTES, end)].translate(None, _CONTINUING_BYTES)) // NUMBERS_PER_FIELD
        if count > allowed:
            break
    return count


@functools.cache
def _layout(message: Any) -> _Layout:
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

"""Turns a caller's plain values into a struct, or into an error that names the field and what it takes."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import inspect as types

from service_core.errors import InvalidArgument

T = TypeVar("T")


def checked(values: Mapping[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise InvalidArgument("INVALID_FIELD", _explain(str(error), values, kind)) from None


def _explain(complaint: str, values: Any, kind: type) -> str:
    problem, _, place = complaint.partition(" - at `")
    path = place.rpartition("$")[2].strip(".`")
    if not path:
        return f"{problem}."
    expected: types.Type = types.type_info(kind)
    for name in re.findall(r"(?:^|\.)(\w+)", path):
        values = values.get(name) if isinstance(values, Mapping) else None
        expected = field_type(expected, name)
    given = f" cannot be {values!r:.80}" if isinstance(values, str | int | float) else ""
    if isinstance(expected, types.LiteralType):
        return f"{path}{given}: choose from {', '.join(map(str, expected.values))}."
    if isinstance(values, float) and values - values != 0:
        return f"{path}{given}: it must be a finite number."
    return f"{path}{given}: {problem[0].lower()}{problem[1:].replace('`', '')}."


def field_type(owner: types.Type, name: str) -> types.Type:
    fields = owner.fields if isinstance(owner, types.StructType) else ()
    found = next((field.type for field in fields if field.name == name), types.AnyType())
    return found.types[0] if isinstance(found, types.UnionType) else found

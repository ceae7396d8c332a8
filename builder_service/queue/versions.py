"""Builds that another release wrote to the queue."""

from typing import Any, TypeVar

import msgspec

T = TypeVar("T", bound=msgspec.Struct)


def read_leniently(values: dict[str, Any], kind: type[T]) -> T:
    """For showing only: what this release does not know is left out."""
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError:
        return msgspec.convert(split_known(values, kind)[0], kind)


def split_known(values: dict[str, Any], kind: type[msgspec.Struct]) -> tuple[dict[str, Any], list[str]]:
    """The values that `kind` can hold, and the others as `group.name=value`."""
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    known, unknown = {}, []
    for name, value in values.items():
        if hasattr(types.get(name), "__struct_fields__"):
            known[name], inner = split_known(value, types[name])
            unknown += [f"{name}.{text}" for text in inner]
        elif name in types and _fits(value, types[name]):
            known[name] = value
        else:
            unknown.append(f"{name}={value!r:.80}")
    return known, unknown


def _fits(value: Any, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        return False
    return True

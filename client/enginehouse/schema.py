"""What the protos declare. Keyword arguments, flags and their help all come from here."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet, MethodDescriptorProto

_STUBS = Path(__file__).parent / "v1"
_NAMED = ("message_type", "nested_type", "enum_type", "service", "field", "value", "method")


def is_repeated(field: Any) -> bool:
    # Protobuf 7 has only the first of these, and protobuf 4 only the second.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def is_map(field: Any) -> bool:
    return field.message_type is not None and bool(field.message_type.GetOptions().map_entry)


def has_text_keys(field: Any) -> bool:
    return bool(field.message_type.fields_by_name["key"].type == field.TYPE_STRING)


@functools.cache
def streams(method: Any) -> tuple[bool, bool]:
    """Whether the client, and the server, sends a stream. Older protobufs keep this out of the descriptor."""
    declaration = MethodDescriptorProto()
    method.CopyToProto(declaration)
    return declaration.client_streaming, declaration.server_streaming


def enum_names(enum: Any) -> dict[int, str]:
    """`FINISH_REASON_END` is `end`. The unspecified value has no name."""
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    return {value.number: value.name.removeprefix(prefix).lower() for value in enum.values if value.number}


@functools.cache
def option_fields(descriptor: Any) -> dict[str, tuple[Any, ...]]:
    """Each option's path of fields, by name. Those of a nested group, such as `engine`, count as its own."""
    paths: dict[str, tuple[Any, ...]] = {}
    for field in descriptor.fields:
        paths[field.name] = (field,)
        if field.message_type is not None and field.message_type.name.endswith("Options"):
            paths.update({name: (field, *path) for name, path in option_fields(field.message_type).items()})
    return paths


def comment(declaration: Any) -> str:
    """The comment above a message, enum, service, field or method."""
    return comments().get(declaration.full_name.removeprefix("enginehouse.v1."), "")


@functools.cache
def comments() -> dict[str, str]:
    """Comments by `Scope` or `Scope.member`. Stubs drop them, so `make protos` writes descriptor sets too."""
    sets = (FileDescriptorSet.FromString(path.read_bytes()) for path in _STUBS.glob("*.binpb"))
    return {
        _name_at(file, location.path): " ".join(location.leading_comments.split())
        for descriptors in sets
        for file in descriptors.file
        for location in file.source_code_info.location
        if location.leading_comments and len(location.path) % 2 == 0
    }


def _name_at(declaration: Any, path: Sequence[int]) -> str:
    """A source location's path alternates the number of a descriptor's field with an index into that field."""
    names = []
    for number, index in zip(path[::2], path[1::2], strict=True):
        kind = declaration.DESCRIPTOR.fields_by_number[number].name
        if kind not in _NAMED:
            return ""
        declaration = getattr(declaration, kind)[index]
        names.append(declaration.name)
    return ".".join(names)

"""What the protos declare. Keyword arguments, flags and their help all come from here."""

import functools
import re
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import MethodDescriptorProto

PROTOS = Path(__file__).parent / "protos"
_SCOPE = re.compile(r"(?:message|enum|service) (\w+) \{")
_MEMBER = re.compile(r"rpc (\w+)\(|(\w+) = \d+")


def is_repeated(field: Any) -> bool:
    # Protobuf 7 has only the first of these, and protobuf 4 only the second.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def is_map(field: Any) -> bool:
    return field.message_type is not None and bool(field.message_type.GetOptions().map_entry)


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
    """Comments by `Scope` or `Scope.member`. Generated stubs drop them, so they are read from the protos."""
    found = {}
    for path in (PROTOS / "enginehouse" / "v1").glob("*.proto"):
        scope, above = "", []
        for line in map(str.strip, path.read_text(encoding="utf-8").splitlines()):
            if line.startswith("//"):
                above.append(line[2:].strip())
                continue
            if opening := _SCOPE.match(line):
                scope = opening[1]
                found[scope] = " ".join(above)
            elif member := _MEMBER.search(line):
                found[f"{scope}.{member[1] or member[2]}"] = " ".join(above)
            above = []
    return found

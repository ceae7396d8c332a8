"""Write api.md from the protos. Run it with `make api-docs`."""

from collections.abc import Iterator
from pathlib import Path

from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor, FileDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from enginehouse.endpoint import METHODS
from enginehouse.schema import comment, comments, is_map, is_repeated, streams

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# gRPC API

Package `enginehouse.v1`, in [`protos/`](../protos/enginehouse/v1). `make api-docs` writes this page from the protos.

The builder's port serves `BuilderService` and `ArtifactService`; the runtime's serves `RuntimeService`,
`PoolingService` and `AdapterService`. Both also serve gRPC's health checks and reflection. A failed call has a
standard status code, a message for people, and a stable reason in its trailing metadata under `enginehouse-reason`.
A token goes in the metadata as `authorization: Bearer TOKEN`.
"""


def page() -> str:
    services = list(dict.fromkeys(method.containing_service for method in METHODS.values()))
    files = {file.name: file for service in services for file in with_imports(service.file)}
    parts = [INTRODUCTION, *map(service_section, services), "## Messages\n"]
    messages = [message for file in files.values() for message in file.message_types_by_name.values()]
    parts += map(message_section, sorted(messages, key=lambda message: message.name))
    enums = [enum for file in files.values() for enum in file.enum_types_by_name.values()]
    parts += ["## Enums\n", *map(enum_section, sorted(enums, key=lambda enum: enum.name))]
    return "\n".join(parts)


def with_imports(file: FileDescriptor) -> Iterator[FileDescriptor]:
    yield file
    for imported in file.dependencies:
        if imported.package == file.package:
            yield from with_imports(imported)


def section(
    level: int, declaration: Descriptor | EnumDescriptor | ServiceDescriptor, heading: list[str], rows: list[list[str]]
) -> str:
    lines = [f"{'#' * level} {declaration.name}", *(["", comment(declaration)] if comment(declaration) else []), ""]
    table = [heading, ["---"] * len(heading), *rows]
    lines += (
        ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in table]
        if rows
        else ["No fields."]
    )
    return "\n".join(lines) + "\n"


def service_section(service: ServiceDescriptor) -> str:
    rows = []
    for method in service.methods:
        sides = zip(streams(method), (method.input_type, method.output_type), strict=True)
        rows.append([f"`{method.name}`", *("stream " * many + link(kind) for many, kind in sides), comment(method)])
    return section(2, service, ["RPC", "Request", "Response", "Meaning"], rows)


def message_section(message: Descriptor) -> str:
    rows = [[f"`{field.name}`", field_type(field), comment(field)] for field in message.fields]
    return section(3, message, ["Field", "Type", "Meaning"], rows)


def enum_section(enum: EnumDescriptor) -> str:
    rows = [[f"`{value.name}`", comments().get(f"{enum.name}.{value.name}", "")] for value in enum.values]
    return section(3, enum, ["Value", "Meaning"], rows)


def link(kind: Descriptor | EnumDescriptor) -> str:
    return f"[{kind.name}](#{kind.name.lower()})" if kind.full_name.startswith("enginehouse.") else kind.name


def field_type(field: FieldDescriptor) -> str:
    if is_map(field):
        return "map of " + " to ".join(map(field_type, field.message_type.fields))
    kind = field.message_type or field.enum_type
    name = link(kind) if kind else FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    if oneof := field.containing_oneof:
        return f"optional {name}" if oneof.name.startswith("_") else f"{name}, one of `{oneof.name}`"
    return f"repeated {name}" if is_repeated(field) else name


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

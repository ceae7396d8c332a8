"""Protobuf messages to structs and back, by field name.

An enum value is its lower-case name without the enum's prefix (`BUILD_STATE_QUEUED` is "queued"), a timestamp is a
`datetime` or seconds since 1970, and an `Error` is a `Failure`.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timezone
from typing import Any, TypeVar

import grpc
import msgspec
import msgspec.inspect
from google.protobuf.descriptor import EnumDescriptor, FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from enginehouse.schema import is_map, is_repeated
from service_core.errors import Unimplemented
from service_core.failure import Failure
from service_core.options.validation import checked, field_type
from service_core.rpc.limits import too_many

T = TypeVar("T")
M = TypeVar("M", bound=Message)

_TIMESTAMP = "google.protobuf.Timestamp"


def to_struct(message: Message, kind: type[T]) -> T:
    """Unset fields take the struct's defaults. A value that the struct does not allow is refused by name.

    A list is counted before its entries are converted.
    """
    return checked(_read_message(message, kind), kind)


def to_message(struct: object, kind: type[M], **fields: Any) -> M:
    """`fields` add to the struct's own. `None`, and fields that the message lacks, are left out."""
    values = dict(struct) if isinstance(struct, Mapping) else _struct_fields(struct)
    return kind(**_write_fields(values | fields, kind.DESCRIPTOR))


def refuse_unknown_fields(message: Message) -> None:
    """A newer client's field could change the result, so it is never passed over."""
    if unknown := UnknownFieldSet(message):
        raise Unimplemented(
            "UNKNOWN_FIELD",
            f"This server does not know field {unknown[0].field_number} of {message.DESCRIPTOR.name}. "
            "Upgrade it, or leave the field unset.",
        )


def _read_message(message: Message, kind: Any) -> dict[str, Any]:
    refuse_unknown_fields(message)
    values = {}
    for field, value in message.ListFields():
        name, read, most = _reader(field, kind)
        if most is not None and len(value) > most:
            raise too_many(name, len(value), "entries", most)
        values[name] = read(value) if read else value
    return values


@functools.cache
def _reader(field: FieldDescriptor, kind: Any) -> tuple[str, Callable[[Any], Any] | None, int | None]:
    """The field's name, what converts its value, and the most entries that `kind` allows it."""
    expected = field_type(msgspec.inspect.type_info(kind), field.name)
    most = getattr(expected, "max_length", None) if is_repeated(field) else None
    if is_map(field):
        return field.name, lambda entries: {key: entries[key] for key in entries}, most
    read: Callable[[Any], Any] | None = None
    if field.enum_type:
        read = {number: name for name, number in _enum_numbers(field.enum_type).items()}.get
    elif field.message_type and field.message_type.full_name == _TIMESTAMP:
        read = _read_timestamp
    elif field.message_type:
        read = functools.partial(_read_message, kind=getattr(getattr(expected, "item_type", expected), "cls", Any))
    if not is_repeated(field):
        return field.name, read, None
    return field.name, (lambda values: [read(value) for value in values]) if read else lambda values: values[:], most


def _read_timestamp(stamp: Any) -> Any:
    return stamp.ToDatetime(timezone.utc)


def _struct_fields(struct: Any) -> dict[str, Any]:
    if isinstance(struct, Failure):
        return msgspec.structs.asdict(struct) | {"code": grpc.StatusCode[struct.code].value[0]}
    values = msgspec.structs.asdict(struct)
    if not struct.__struct_config__.omit_defaults:
        return values
    defaults = _defaults(struct.__class__)
    return {name: value for name, value in values.items() if value != defaults[name]}


@functools.cache
def _defaults(kind: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.default for field in msgspec.structs.fields(kind)}


def _write_fields(values: Mapping[str, Any], descriptor: Any) -> dict[str, Any]:
    writers = _writers(descriptor)
    return {
        name: write(value) if (write := writers[name]) else value
        for name, value in values.items()
        if value is not None and name in writers
    }


@functools.cache
def _writers(descriptor: Any) -> dict[str, Callable[[Any], Any] | None]:
    """What converts each field's value, unless protobuf takes it as it is."""
    return {
        field.name: functools.partial(_write_list if is_repeated(field) else _write_value, field=field)
        if (field.enum_type or field.message_type) and not is_map(field)
        else None
        for field in descriptor.fields
    }


def _write_list(values: Iterable[Any], field: FieldDescriptor) -> list[Any]:
    return [_write_value(value, field) for value in values]


def _write_value(value: Any, field: FieldDescriptor) -> Any:
    if field.enum_type:
        return _enum_numbers(field.enum_type)[value] if isinstance(value, str) else value
    if not field.message_type or isinstance(value, Message):
        return value
    if field.message_type.full_name == _TIMESTAMP:
        seconds = value.timestamp() if isinstance(value, datetime) else value
        return {"seconds": int(seconds), "nanos": min(round(seconds % 1 * 1e6), 999_999) * 1000}
    return _write_fields(value if isinstance(value, Mapping) else _struct_fields(value), field.message_type)


@functools.cache
def _enum_numbers(enum: EnumDescriptor) -> dict[str, int]:
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    return {value.name.removeprefix(prefix).lower(): value.number for value in enum.values}

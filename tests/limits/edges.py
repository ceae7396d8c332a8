"""Values at and past the limit of each field of a request, derived from the protos and the declared limits."""

import math
from typing import Any, NamedTuple

from msgspec import inspect as types

from enginehouse.schema import is_map, is_repeated
from runtime_service.api.pooling import TextOptions
from runtime_service.chat.conversation import Chat
from runtime_service.requests.inputs import Request
from runtime_service.requests.options import DECLARED
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions
from service_core.options.validation import field_type
from service_core.rpc.limits import CHECKED_LATER, LIMITS, Most

# No name, path or location is made of this, so no request that holds it reaches a file or a host.
FILLER = "!"
_STRUCTS = {"Request": Request, "Chat": Chat, "BuildOptions": BuildOptions, "LoadOptions": LoadOptions}
_STRUCTS["TextOptions"] = TextOptions
# Fields whose limit depends on the model, or is in the code that uses them, with a value that is past it.
CHECKED_IN_USE = {
    "Request.text": FILLER * (2 << 20),
    "TokenizeRequest.text": FILLER * (2 << 20),
    "ChatMessage.content": FILLER * (2 << 20),
    "ContentPart.text": FILLER * (2 << 20),
    "TokenIds.ids": 2**31 - 1,
    "Tensor.shape": 2**62,
    "SubmitBuildRequest.priority": 2**31 - 1,
    "BuildOptions.max_loss": math.inf,
    "CollectGarbageRequest.min_age_seconds": math.inf,
    **{f"GenerationOptions.{name}": 2**31 - 1 for name, option in DECLARED.items() if option.token_ids},
}
# Numbers that only name or place something, and cost the same at any value. A page's size is lowered.
ANY_VALUE = {"request_id", "cancels", "seed", "offset", "page_size"}


class Edge(NamedTuple):
    path: tuple[Any, ...]
    value: Any
    past: bool

    @property
    def name(self):
        return self.path[-1].name

    def __repr__(self):
        return f"{'.'.join(field.name for field in self.path)} {'past' if self.past else 'at'} {self.value!r:.40}"


class NoLimit(AssertionError):
    def __init__(self, field):
        super().__init__(
            f"{field.full_name} has no limit. Declare one in its Option, its struct or service_core/rpc/limits.py, "
            "and list it in docs/limits.md."
        )


def edges(message, limits=LIMITS, expected=None, path=(), tabled=True):
    """`expected` is the type of the struct that reads the message, and `tabled` whether `limits` cover it."""
    expected = types.type_info(_STRUCTS[message.name]) if message.name in _STRUCTS else expected
    tabled = tabled and message.name not in CHECKED_LATER
    for field in message.fields:
        own, here = field_type(expected, field.name), (*path, field)
        most = limits.get(f"{message.name}.{field.name}", Most()) if tabled else None
        entry = getattr(own, "item_type", getattr(own, "value_type", own))
        if is_repeated(field):
            yield from (Edge(here, *each) for each in _list_edges(field, own, most))
        if is_map(field):
            value = field.message_type.fields_by_name["value"]
            if value.type == value.TYPE_DOUBLE:
                yield from (Edge(here, {5: each}, past) for each, past in _value_edges(value, entry, None))
        elif field.message_type:
            yield from edges(field.message_type, limits, entry, here, tabled)
        else:
            for each, past in _value_edges(field, entry, most):
                yield Edge(here, [each] if is_repeated(field) else each, past)


def filled(base, *chosen):
    """The fields of a message, as its constructor takes them."""
    for edge in chosen:
        base = _with(base, edge.path, edge.value)
    return base


def _with(fields, path, value):
    field, *rest = path
    if rest and is_repeated(field):
        value = [_with((fields.get(field.name) or [{}])[0], rest, value)]
    elif rest:
        value = _with(fields.get(field.name, {}), rest, value)
    rivals = {each.name for each in field.containing_oneof.fields} if field.containing_oneof else ()
    return {name: each for name, each in fields.items() if name not in rivals} | {field.name: value}


def _list_edges(field, own, most):
    if (count := getattr(own, "max_length", None) or (most and most.entries)) is None:
        raise NoLimit(field)
    for size, past in ((count, False), (count + 1, True)) if count <= 1 << 22 else ():
        if is_map(field):
            key, value = (field.message_type.fields_by_name[name] for name in ("key", "value"))
            keys = map(chr, range(256, 256 + size)) if key.type == key.TYPE_STRING else range(size)
            yield dict.fromkeys(keys, "" if value.type == value.TYPE_STRING else _ordinary(value)), past
        else:
            yield [_ordinary(field)] * size, past


def _ordinary(field):
    if field.message_type:
        return {"TokenIds": {"ids": [5, 6]}, "ChatMessage": {"role": "user"}}.get(field.message_type.name, {})
    return {field.TYPE_STRING: FILLER, field.TYPE_BYTES: b"", field.TYPE_BOOL: True}.get(field.type, 1)


def _value_edges(field, own, most):
    key = f"{field.containing_type.name}.{field.name}"
    if field.type in (field.TYPE_BOOL, field.TYPE_BYTES):
        return [(True if field.type == field.TYPE_BOOL else bytes(1 << 20), False)]
    if field.enum_type:
        return [(field.enum_type.values[-1].number, False)]
    if isinstance(own, types.LiteralType):
        return [(own.values[-1], False), (FILLER if field.type == field.TYPE_STRING else 2**31 - 1, True)]
    if key in CHECKED_IN_USE:
        return [(CHECKED_IN_USE[key], True)]
    if field.type == field.TYPE_STRING:
        if (size := getattr(own, "max_length", None) or (most and most.characters)) is None:
            raise NoLimit(field)
        return [(FILLER * size, False), (FILLER * (size + 1), True)]
    return _number_edges(field, own, most)


def _number_edges(field, own, most):
    real = field.cpp_type in (field.CPPTYPE_DOUBLE, field.CPPTYPE_FLOAT)
    largest = math.inf if real else 2**31 - 1 if field.cpp_type == field.CPPTYPE_INT32 else 2**63 - 1
    if field.name in ANY_VALUE or field.containing_type.name == "Contents":
        return [(1 if field.cpp_type == field.CPPTYPE_UINT32 else largest, False)]

    def beside(value, direction):
        return math.nextafter(value, direction * math.inf) if real else value + direction

    ge, gt, le, lt = (getattr(own, name, None) for name in ("ge", "gt", "le", "lt"))
    high = le if le is not None else beside(lt, -1) if lt is not None else most and most.value
    if high is None:
        raise NoLimit(field)
    found = [(high, False), *[(beside(high, 1), True)] * (high < largest), *[(math.nan, True)] * real]
    if (low := ge if gt is None else beside(gt, 1)) is not None:
        found += [(low, False), (beside(low, -1), True)]
    return found

"""Keyword arguments to protobuf messages, by the messages' own descriptors."""

import difflib
import json
import numbers
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from enginehouse.chats import CHAT_OPTIONS, chat_fields
from enginehouse.errors import invalid
from enginehouse.media import file_bytes
from enginehouse.schema import enum_names, has_text_keys, is_map, is_repeated, option_fields
from enginehouse.v1.generation_pb2 import Request

M = TypeVar("M")
Prompt = str | Iterable[int]

_INPUTS = ("text", "token_ids", "chat", "encoder_output")
EARLY_STOPPING = {True: "first", False: "heuristic"}  # as transformers spells them
# Repeated fields whose order means nothing, and which may therefore be sets.
_UNORDERED = ("stop", "stop_sequences", "bad_words", "bad_sequences", "end_ids", "choices", "lora_targets", "paths")
# Protobuf would send these as unset, which means the default and not "none".
_NEVER_EMPTY = ("choices", "end_ids", "encoder_mask", "lora_targets", "calibration_prompts", "device_ids")
# Other libraries' names for an option. The nearest spelling would often be the wrong one.
_SYNONYMS = {
    **dict.fromkeys(("max_completion_tokens", "max_new_tokens", "max_output_tokens", "max_output_len"), "max_tokens"),
    **dict.fromkeys(("max_length", "max_gen_len", "num_predict"), "max_tokens"),
    **dict.fromkeys(("min_new_tokens", "min_length"), "min_tokens"),
    **dict.fromkeys(("response_format", "guided_json"), "json_schema"),
    **dict.fromkeys(("stop_strings", "stop_words"), "stop"),
    "eos_token_id": "end_ids",
    "image": "images",
    "bad_words_ids": "bad_sequences",
    "chat_template_kwargs": "template_variables",
    "num_beams": "beam_width",
    "num_return_sequences": "n",
    "top_logprobs": "logprobs",
}


def fill(message: M, options: Mapping[str, Any]) -> M:
    """Set the fields that `options` names. `None` leaves a field unset."""
    paths = option_fields(message.DESCRIPTOR)  # type: ignore[attr-defined]
    for name, value in options.items():
        if name not in paths:
            raise invalid("UNKNOWN_OPTION", _unknown(str(name), paths))
        if value is None:
            continue
        *groups, field = paths[name]
        owner: Any = message
        for group in groups:
            owner = getattr(owner, group.name)
        try:
            _assign(owner, field, value)
        except (TypeError, ValueError, OverflowError) as error:
            raise invalid("INVALID_OPTION", f"`{name}` cannot be {value!r:.80}: {error}") from None
    return message


def encode_request(model: str, prompt: Prompt | None = None, **options: Any) -> Request:
    known = ["prompt", *CHAT_OPTIONS, *option_fields(Request.DESCRIPTOR)]
    if unknown := [name for name in options if name not in known]:
        raise invalid("UNKNOWN_OPTION", _unknown(unknown[0], known))
    options = {name: value for name, value in options.items() if value is not None}
    given = [name for name in ("messages", *_INPUTS) if name in options]
    if "images" in options:
        options["images"] = image_files(options["images"])
    if len(given) + (prompt is not None) not in ((0, 1) if "audio" in options or options.get("images") else (1,)):
        raise invalid("INVALID_PROMPT", "Give exactly one of a prompt, `messages` and `encoder_output`.")
    if "audio" in options:
        options["audio"] = file_bytes("audio", options["audio"])
    if prompt is not None:
        options["text" if isinstance(prompt, str) else "token_ids"] = prompt
    if chat := chat_fields({name: options.pop(name, None) for name in CHAT_OPTIONS}):
        options["chat"] = chat
    return fill(Request(), {"model": model, **options})


def image_files(images: Any) -> list[bytes]:
    """One alone needs no list."""
    if isinstance(images, str | bytes | bytearray) or not isinstance(images, Iterable):
        images = [images]
    check_ordered("images", images)
    return [file_bytes("images", image) for image in images]


def check_ordered(name: str, values: object) -> None:
    """Refuse what Python would iterate over without complaint, but not as the caller means."""
    if isinstance(values, str | bytes | bytearray | os.PathLike):
        advice = "put a single one in a list"
    elif isinstance(values, set | frozenset):
        advice = "a set has no order"
    elif isinstance(values, Mapping) or hasattr(values, "columns"):
        advice = "only its keys would be read, so pass a list of its values or rows"
    else:
        return
    raise invalid("INVALID_OPTION", f"`{name}` takes a list, not a {type(values).__name__}: {advice}.")


def as_array(value: Any) -> Any:
    """A float32 array from an array, nested lists or a torch tensor on any device."""
    import numpy as np

    if hasattr(value, "detach"):
        value = value.detach().float().cpu().numpy()
    return np.asarray(value, "<f4")


def _unknown(name: str, known: Collection[str]) -> str:
    meant = _SYNONYMS.get(name)
    nearest = [meant] if meant in known else difflib.get_close_matches(name, known, n=1)
    advice = f"Did you mean `{nearest[0]}`?" if nearest else f"The options are: {', '.join(known)}."
    return f"There is no option `{name}`. {advice}"


def _assign(owner: Any, field: Any, value: Any) -> None:
    if is_map(field):
        key_of = str if has_text_keys(field) else int
        getattr(owner, field.name).update({key_of(key): item for key, item in dict(value).items()})
    elif is_repeated(field):
        items = _as_list(sorted(value) if isinstance(value, set | frozenset) and field.name in _UNORDERED else value)
        if not items and field.name in _NEVER_EMPTY:
            raise ValueError("give at least one, or leave the option out")
        if field.message_type is None:
            getattr(owner, field.name).extend([_scalar(field, item) for item in items])
        else:
            for item in items:
                _fill_nested(getattr(owner, field.name).add(), item)
    else:
        _check_exclusive(owner, field)
        if field.message_type is None:
            setattr(owner, field.name, _scalar(field, value))
        else:
            _fill_nested(getattr(owner, field.name), value)


def _check_exclusive(owner: Any, field: Any) -> None:
    """Protobuf would let the second member of a oneof erase the first."""
    rival = field.containing_oneof and owner.WhichOneof(field.containing_oneof.name)
    if rival and rival != field.name:
        raise invalid("INVALID_OPTION", f"Give `{rival}` or `{field.name}`, not both.")


def _as_list(value: Any) -> list[Any]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, bytes | bytearray):
        raise TypeError("decode the bytes to text first")
    if isinstance(value, set | frozenset):
        raise TypeError("a set has no order, so give a list")
    return list(value) if isinstance(value, Iterable) and not _is_one(value) else [value]


def _is_one(value: Any) -> bool:
    """Iterating over these would give characters, keys or the names of a table's columns."""
    return isinstance(value, str | Mapping) or hasattr(value, "columns")


def _fill_nested(message: Any, value: Any) -> None:
    message.SetInParent()
    if message.DESCRIPTOR.name == "TokenIds":
        if not isinstance(value, Iterable):
            raise TypeError("it takes lists of token ids")
        message.ids.extend(_as_list(value))
    elif message.DESCRIPTOR.name == "Tensor":
        array = as_array(value)
        message.dtype, message.data = "float32", array.tobytes()
        message.shape.extend(array.shape)
    elif isinstance(value, Mapping):
        fill(message, value)
    else:
        raise TypeError(f"it takes mappings of {', '.join(message.DESCRIPTOR.fields_by_name)}")


def _scalar(field: Any, value: Any) -> Any:
    if field.enum_type is not None:
        choices = {name: number for number, name in enum_names(field.enum_type).items()}
        if value not in choices:
            raise ValueError(f"choose from {', '.join(choices)}")
        return choices[value]
    if field.name in ("json_schema", "template_variables") and isinstance(value, Mapping):
        return json.dumps(dict(value))
    if field.name == "early_stopping" and isinstance(value, bool):
        return EARLY_STOPPING[value]
    if field.type == field.TYPE_BYTES:
        expected, fits = "bytes", isinstance(value, bytes)
    elif field.cpp_type == field.CPPTYPE_STRING:
        expected, fits = "text", isinstance(value, str | bytes)
    elif field.cpp_type == field.CPPTYPE_BOOL:
        expected, fits = "true or false", value in (True, False)
        value = bool(value) if fits else value
    elif field.cpp_type in (field.CPPTYPE_DOUBLE, field.CPPTYPE_FLOAT):
        expected, fits = "a number", isinstance(value, numbers.Real) and not isinstance(value, bool)
    else:
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        expected, fits = "a whole number", isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not fits:
        raise TypeError(f"it takes {expected}")
    return value

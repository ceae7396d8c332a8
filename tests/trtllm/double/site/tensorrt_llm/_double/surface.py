"""Classes generated from the recorded call surface. They refuse whatever it does not list."""

import enum
import json
import os
from datetime import timedelta
from pathlib import Path

SYMBOLS = json.loads((Path(__file__).parents[5] / "data/trtllm/api-1.2.json").read_text())["symbols"]
# By the name that the surface's types use.
CLASSES = {}
_PLAIN = {"bool": bool, "str": str, "bytes": bytes, "dict": dict, "timedelta": timedelta, "object": object}


def check(condition, message):
    if not condition:
        raise RuntimeError(f"[TensorRT-LLM][ERROR] Assertion failed: {message}\n1 0x7f00 tensorrt_llm::common::throw")


def _alternatives(kinds):
    depth, start = 0, 0
    for position, character in enumerate(kinds + "|"):
        depth += {"[": 1, "]": -1}.get(character, 0)
        if character == "|" and not depth:
            yield kinds[start:position]
            start = position + 1


def fits(value, kinds):
    return any(_fits(value, kind, "timedelta" in kinds) for kind in _alternatives(kinds))


def _fits(value, kind, duration):
    if kind == "None" or value is None:
        return kind == "None" and value is None
    if kind == "int":
        return type(value) is int and -(2**63) <= value < 2**64
    if kind == "float":
        return type(value) is float or (type(value) is int and not duration)
    if kind.startswith("list["):
        return type(value) is list and all(fits(item, kind[5:-1]) for item in value)
    if kind == "tensor":
        return type(value).__module__ == "torch" and value.is_contiguous()
    if kind == "callable":
        return callable(value)
    return isinstance(value, str | os.PathLike if kind == "path" else _PLAIN.get(kind) or CLASSES[kind])


def _default(value):
    if isinstance(value, dict) and "new" in value:
        return CLASSES[SYMBOLS[value["new"]]["name"]]()
    if isinstance(value, dict) and "member" in value:
        owner, _, member = value["member"].rpartition(".")
        return CLASSES[SYMBOLS[owner]["name"]][member]
    return value


def _bind(signature, args, kwargs):
    params = {param["name"]: param for param in signature["params"]}
    positional = [name for name, param in params.items() if not param["keyword_only"]]
    given = dict(zip(positional, args, strict=False))
    if len(args) > len(positional) or given.keys() & kwargs.keys():
        return None
    given |= kwargs
    for name, value in given.items():
        if not (fits(value, params[name]["type"]) if name in params else signature["extra_keywords"]):
            return None
    if any(param["required"] and name not in given for name, param in params.items()):
        return None
    return {name: _default(param["default"]) for name, param in params.items() if name not in given} | given


def bind(label, signatures, args, kwargs):
    for signature in signatures:
        if (arguments := _bind(signature, args, kwargs)) is not None:
            return arguments
    raise TypeError(f"{label}(): incompatible function arguments: {args}, {kwargs}")


class _Strict:
    """`_inner` is an instance of the behaviour, or else holds the constructor's arguments."""

    def __init__(self, *args, **kwargs):
        arguments = bind(self._entry["name"], self._entry["signatures"], args, kwargs)
        object.__setattr__(self, "_inner", self._behaviour(**arguments))

    def __getattr__(self, name):
        if name not in self._entry["attributes"]:
            raise AttributeError(f"{self._entry['name']} has no attribute {name!r}")
        return getattr(self._inner, name, None)

    def __setattr__(self, name, value):
        attribute = self._entry["attributes"].get(name)
        if not (attribute and attribute["writable"]):
            raise AttributeError(f"{self._entry['name']}.{name} cannot be set")
        if not fits(value, attribute["type"]):
            raise TypeError(f"{self._entry['name']}.{name} cannot be {value!r}")
        setattr(self._inner, name, value)


class Record:
    def __init__(self, **arguments):
        vars(self).update(arguments)


def made(name, /, **attributes):
    """An object as the library hands it out."""
    instance = object.__new__(CLASSES[name])
    object.__setattr__(instance, "_inner", instance._behaviour(**attributes))
    return instance


def _method(name, method, behaviour):
    def static(*args, **kwargs):
        return getattr(behaviour, name)(**bind(name, method["signatures"], args, kwargs))

    def bound(self, *args, **kwargs):
        return getattr(self._inner, name)(**bind(name, method["signatures"], args, kwargs))

    return staticmethod(static) if method["static"] else bound


def generate(symbol, behaviour=Record):
    entry = SYMBOLS[symbol]
    owner, _, name = entry["name"].rpartition(".")
    if entry["kind"] == "enum":
        kind = enum.Enum(name, entry["members"])
    else:
        methods = {name: _method(name, method, behaviour) for name, method in entry["methods"].items()}
        kind = type(name, (_Strict,), {"_entry": entry, "_behaviour": behaviour, **methods})
    if owner:
        setattr(CLASSES[owner], name, kind)
    CLASSES[entry["name"]] = kind
    return kind

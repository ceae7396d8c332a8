"""Reads a JSON schema: without its truisms, and by type for the dialects that do not write arguments as JSON."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

Schema = dict[str, Any]

TYPES = ("string", "number", "boolean", "null", "object", "array")
# Keywords that allow any value.
_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"}
    | {"$schema", "$id", "$comment", "$defs", "definitions"}
)
# Any value meets these, and llguidance would refuse them. zod writes the first for a record, and pydantic the formats.
_TRUISMS = (("propertyNames", {"type": "string"}), *(("format", name) for name in ("path", "password", "binary")))
_HOLD_VALUES = ("const", "enum", "default", "examples")
_HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions")
# Marks an alternative that came from `oneOf`.
EXCLUSIVE = "x-one-of"
_MOST_BRANCHES = 256
_DEEPEST = 16
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object", list: "array"}


class SchemaError(ValueError):
    pass


def without_truisms(schema: Any, edit: Callable[[Schema], Schema] = dict) -> Any:
    """`edit` is given each subschema, and never a constant that looks like one."""
    if isinstance(schema, list):
        return [without_truisms(each, edit) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _HOLD_NAMES and isinstance(value, dict):
            kept[key] = {name: without_truisms(each, edit) for name, each in value.items()}
        elif (key, value) not in _TRUISMS:
            kept[key] = value if key in _HOLD_VALUES else without_truisms(value, edit)
    return edit(kept)


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Alternatives that each have one `type`, and no `$ref`, `anyOf` or `const`."""
    found = list(itertools.islice(_expand(schema, root, 0), _MOST_BRANCHES + 1))
    if len(found) > _MOST_BRANCHES:
        raise SchemaError(f"a value has over {_MOST_BRANCHES} alternatives")
    return [branch for branch in found if branch]


@functools.lru_cache(64)
def argument_types(parameters: str, key: str) -> frozenset[str]:
    """The types that an argument can have."""
    try:
        root = json.loads(parameters)
        objects = [branch for branch in branches(root, root) if branch["type"] == "object"]
        declared = [each["properties"][key] for each in objects if key in each.get("properties", ())]
        schemas = declared or [each.get("additionalProperties", True) for each in objects]
        return frozenset(branch["type"] for branch in branches({"anyOf": schemas}, root)) or frozenset(TYPES)
    except (ValueError, TypeError, RecursionError):  # The grammar refuses such a schema.
        return frozenset(TYPES)


def _expand(schema: Any, root: Schema, depth: int) -> Iterator[Schema]:
    """Each dead end gives an empty schema, so that counting what comes out bounds the work."""
    if depth > _DEEPEST:
        raise SchemaError("$ref and anyOf are nested too deeply")
    if schema is False:
        yield {}
        return
    own = _merged({}, schema)
    if "$ref" in own:
        options = [_resolve(own.pop("$ref"), root)]
    elif isinstance(own.get("allOf"), list) and len(own["allOf"]) == 1:
        options = own.pop("allOf")
    elif "anyOf" in own:
        options = own.pop("anyOf")
    elif "oneOf" in own:
        options, own[EXCLUSIVE] = own.pop("oneOf"), True
    else:
        yield from _by_type(own) or [{}]
        return
    if not (options and isinstance(options, list)):
        raise SchemaError("anyOf and oneOf take a list of schemas")
    for option in options:
        yield from _expand(option is not False and _merged(own, option), root, depth + 1)


def _merged(own: Schema, other: Any) -> Schema:
    if not isinstance(other, dict | bool):
        raise SchemaError(f"{other!r:.40} is no schema")
    more = {key: value for key, value in other.items() if key not in _ANNOTATIONS} if isinstance(other, dict) else {}
    if clash := [key for key in more if own.get(key, more[key]) != more[key]]:
        raise SchemaError(f"`{clash[0]}` stands both beside and inside a $ref, allOf or anyOf")
    return own | more


def _resolve(reference: Any, root: Schema) -> Any:
    first, *steps = str(reference).split("/")
    found: Any = root if first == "#" else None
    for step in steps:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    if found is None:
        raise SchemaError(f"the $ref {reference!r:.80} leads nowhere")
    return found


def _by_type(schema: Schema) -> list[Schema]:
    given = schema.get("type", list(TYPES))
    types = given if isinstance(given, list) else [given]
    if unknown := [each for each in types if each not in (*TYPES, "integer")]:
        raise SchemaError(f"{unknown[0]!r:.40} is no type")
    values = [schema.pop("const")] if "const" in schema else schema.get("enum")
    if values is None:
        return [schema | {"type": each} for each in types]
    if not isinstance(values, list):
        raise SchemaError("enum takes a list")
    grouped: dict[str, list[Any]] = {}
    for value in values:
        grouped.setdefault(_TYPE_NAMES.get(type(value), "null"), []).append(value)
    allowed = {*types, "integer"} if "number" in types else types
    return [schema | {"type": kind, "enum": members} for kind, members in grouped.items() if kind in allowed]

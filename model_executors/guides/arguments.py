"""The grammar of one function's arguments, in each dialect's style. All that it allows fits the function's schema."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from model_executors.guides.lark import Lark, either, literal, one_of, pattern, without
from model_executors.guides.patterns import is_supported, searching
from model_formats.text.dialects.arguments import BRACKETS, NUMBERS, WORDS
from model_formats.text.dialects.form import Function
from model_formats.text.dialects.schemas import EXCLUSIVE, Schema, SchemaError, branches, without_truisms
from model_formats.text.dialects.table import Dialect

_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_COMBINING = ("allOf", "not", "if")
# What cannot be enforced on a value that is not written as JSON.
_UNENFORCED = {
    "object": (
        *("enum", "patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
    "array": ("enum", "prefixItems", "uniqueItems", "contains", "unevaluatedItems"),
}
# Any other format is only a note.
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# A rule's parameter has a bit for each key.
_MOST_KEYS = 64
_KEY = r'(?!\s)[^\n<>{}\[\],:"]+(?<!\s)'
_PLAIN_KEY = r"[A-Za-z0-9_.-]{1,128}"
_ANY_KEY = pattern(_PLAIN_KEY)


class Arguments:
    def __init__(self, lark: Lark, dialect: Dialect, function: Function) -> None:
        self._lark = lark
        self._dialect = dialect
        self._strict = function.strict
        self._root = without_truisms(json.loads(function.parameters), self._enforceable) or {"properties": {}}
        self._bare_rules: dict[str, str] = {}

    def grammar(self) -> str:
        root, style = self._root | {"type": "object"}, self._dialect.arguments
        if style == "json":
            # A key that was not declared is most often a declared one, misspelt.
            closed = "properties" in root and set(root.get("required", ())) <= set(root["properties"])
            closed = closed and not {"$ref", "anyOf", "oneOf", *_COMBINING} & set(root)
            root = ({"additionalProperties": False} if closed else {}) | root
            if closed and _needs_any_order(root):
                return f'"{{" {self._members(root, self._json_member, "/, ?/")} "}}"'
            return self._lark.json(root, self._options())
        found = self._branches(root)
        if len(found) != 1:
            raise SchemaError("its parameters must be one object")
        return self._members(found[0], self._tag, "") if style == "tags" else f'{self._bare_members(found[0])} "}}"'

    def _enforceable(self, schema: Schema) -> Schema:
        """Without what llguidance would refuse, and a tool need not be held to."""
        if (
            schema.get("type") == "string"
            and isinstance(schema.get("format"), str)
            and schema["format"] not in _FORMATS
        ):
            del schema["format"]
        if not self._strict and isinstance(regex := schema.get("pattern"), str) and not is_supported(regex):
            del schema["pattern"]
        return schema

    def _options(self) -> dict[str, Any]:
        return _SPACING | {"lenient": not self._strict, "coerce_one_of": not self._strict}

    def _json(self, schema: Schema) -> str:
        """For a part of the schema, whose references still start at the whole."""
        if '"$ref"' in json.dumps(schema):
            whole = json.dumps(schema | {"$defs": {"tool": self._root}})
            schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/tool'))
        return self._lark.json(schema, self._options())

    def _json_member(self, key: str, schema: Any) -> str:
        return f'"\\"" {key} /": ?/ {self._json(schema)}'

    def _branches(self, schema: Any) -> list[Schema]:
        found = branches(schema, self._root)
        kinds = [each["type"].replace("integer", "number") for each in found if EXCLUSIVE in each]
        if self._strict and any(kinds.count(each["type"]) > 1 and "enum" not in each for each in found):
            raise SchemaError("`oneOf` cannot be enforced on alternatives of one type")
        return found

    def _check(self, schema: Schema) -> None:
        for keyword in (*_COMBINING, *_UNENFORCED.get(schema["type"], ())) if self._strict else ():
            if schema.get(keyword):
                raise SchemaError(f"`{keyword}` cannot be enforced")

    def _members(self, schema: Schema, member: Callable[[str, Any], str], separator: str) -> str:
        """Each key at most once, in any order."""
        self._check(schema)
        lark, others = self._lark, schema.get("additionalProperties", "properties" not in schema)
        required = dict.fromkeys(schema.get("required", ()), schema.get("additionalProperties", True))
        schemas = {key: each for key, each in (required | schema.get("properties", {})).items() if each is not False}
        if len(schemas) > _MOST_KEYS or not set(required) <= set(schemas):
            raise SchemaError(f"an object has over {_MOST_KEYS} properties, or forbids one that it requires")
        if unwritable := [key for key in schemas if not re.fullmatch(_KEY, key)]:
            raise SchemaError(f"the key {unwritable[0]!r:.80} cannot be written")
        if not schemas:
            free = '""' if others is False else lark.rule(member(_ANY_KEY, others))
            return '""' if others is False else f"({free} ({separator} {free})*)?"
        first, further = lark.name(), lark.name()
        choices = [
            f"{member(literal(key), each)} {further}::set_bit({bit}) %if bit_clear({bit})"
            for bit, (key, each) in enumerate(schemas.items())
        ]
        more = f" %if not(is_ones([0:{len(schemas)}]))"
        if others is not False:
            choices.append(f"{member(lark.terminal(f'{_ANY_KEY} & ~{one_of(schemas)}'), others)} {further}::_")
            more = ""
        may_end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        lark.define(f"{first}::_", "\n | ".join(choices))
        lark.define(f"{further}::_", f"{may_end}\n | {separator} {first}::_{more}")
        return lark.rule(f"{first}::0x0") + ("" if required else "?")

    def _string(self, schema: Schema, mark: str) -> str:
        """A terminal for a raw string, which ends at `mark`."""
        self._check(schema)
        parts = [one_of(schema["enum"])] if "enum" in schema else []
        if "minLength" in schema or "maxLength" in schema:
            most = int(schema["maxLength"]) if "maxLength" in schema else ""
            parts.append(pattern(f"(?s:.){{{int(schema.get('minLength', 0))},{most}}}"))
        if regex := schema.get("pattern"):
            with contextlib.nullcontext() if self._strict else contextlib.suppress(SchemaError):
                parts.append(searching(regex))
        return f"({' & '.join([*parts, without(literal(mark.strip()))])})" if parts else "TEXT"

    def _tag(self, key: str, schema: Any) -> str:
        dialect = self._dialect
        if dialect.json_key_close:
            value = either(map(self._typed_tag_value, self._branches(schema)))
        else:
            value = f"{literal(dialect.key_close)} {self._tag_value(schema, dialect.value_close)}"
        return f"{literal(dialect.key_open)} {key} {self._lark.rule(value)}"

    def _typed_tag_value(self, schema: Schema) -> str:
        dialect, close = self._dialect, literal(self._dialect.value_close)
        if schema["type"] != "string":
            return f"{literal(dialect.json_key_close)} {self._json(schema)} {close}"
        return f"{literal(dialect.key_close)} {self._raw(self._string(schema, dialect.value_close))}"

    def _tag_value(self, schema: Any, close: str) -> str:
        """The parser reads as a string whatever is no value of the schema's other types."""
        found = branches(schema, self._root)
        words = [word for each in found for word in _words(each)]
        if not any(each["type"] == "string" for each in found):
            return f"{either([self._json(schema), *map(literal, words)])} {literal(close)}"
        found = self._branches(schema)
        taken, raw, values = [], [*map(literal, words)], []
        for each in found:
            if (kind := each["type"]) in WORDS:
                taken.append(one_of(WORDS[kind]))
            elif kind in NUMBERS and set(each) <= {"type", EXCLUSIVE}:
                raw.append(pattern(NUMBERS[kind]))
            elif kind != "string":
                taken.append(_read_as(kind, close))
                values.append(f"{self._json(each)} {literal(close)}")
        strings = either(self._string(each, close) for each in found if each["type"] == "string")
        raw.append(f"({strings} & ~{either(taken)})" if taken else strings)
        return either([self._raw(either(raw)), *values])

    def _raw(self, value: str) -> str:
        """It ends at the closing tag even without the line breaks around that, or it would take in the next value."""
        before, tag, after = self._dialect.value_close.partition(self._dialect.value_close.strip())
        if before:
            value = either([f"{value} {literal(before)}", f"({value} & ~(TEXT {literal(before)}))"])
        return f"{self._lark.lazy(f'{value} {literal(tag)}')} {literal(after)}"

    def _bare_members(self, schema: Schema) -> str:
        return self._members(schema, lambda key, value: f'{key} ":" {self._bare(value)}', '","')

    def _bare(self, schema: Any) -> str:
        """The rule has its name before its body, since a schema can hold itself."""
        if (name := self._bare_rules.get(key := json.dumps(schema))) is None:
            name = self._bare_rules[key] = self._lark.name()
            if not (found := self._branches(schema)):
                raise SchemaError("it allows no value")
            self._lark.define(name, either(map(self._bare_branch, found)))
        return name

    def _bare_branch(self, schema: Schema) -> str:
        if schema["type"] == "string":
            quote = self._dialect.quote
            return self._lark.lazy(f"{literal(quote)} {self._string(schema, quote)} {literal(quote)}")
        if schema["type"] == "object":
            return f'"{{" {self._bare_members(schema)} "}}"'
        if schema["type"] != "array":
            return either([self._json(schema), *map(literal, _words(schema) * (schema["type"] == "null"))])
        self._check(schema)
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._bare(schema.get("items", True))
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else int(most) - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'


def _needs_any_order(root: Schema) -> bool:
    """llguidance keeps the schema's order, so a model that began with a later key would lose the optional ones."""
    keys = root["properties"]
    plain = len(keys) <= _MOST_KEYS and all(re.fullmatch(_PLAIN_KEY, key) for key in keys)
    return plain and bool(keys.keys() - root.get("required", ())) and not {"const", *_UNENFORCED["object"]} & set(root)


def _read_as(kind: str, close: str) -> str:
    """A terminal for the raw values that the parser takes for a list, an object or a number."""
    if kind in BRACKETS:
        return f"{literal(BRACKETS[kind])} TEXT"
    return f"{pattern(NUMBERS[kind])} ({one_of([close[0], close.strip()[0]])} TEXT)?"


def _words(schema: Schema) -> list[str]:
    spellings = WORDS.get(schema["type"], {})
    return [word for word, value in spellings.items() if json.loads(value) in schema.get("enum", (True, False, None))]

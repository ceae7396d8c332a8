"""The two JSON Lines files of a bulk job."""

import hashlib
import io
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from enginehouse.cli.bulk_openai import COMPLETION_DEFAULTS, TEXT_URL, read_batch_line
from enginehouse.encoding import encode_request
from enginehouse.errors import Error, invalid
from enginehouse.v1.generation_pb2 import Request

Completer = Callable[[dict[str, Any]], dict[str, Any]]
"""Adds the command's options to a line's own."""

HEADING = ("line", "id", "custom_id", "columns", "key")
_RECORD_START = b'{"line": '


@dataclass(frozen=True)
class Task:
    """One line of the input."""

    line: int
    id: Any
    request: Request | Error
    # What its record repeats of it: `custom_id` and `columns`.
    carried: dict[str, Any] = field(default_factory=dict)
    # None unless it is in OpenAI's batch format.
    url: str | None = None

    def heading(self) -> dict[str, Any]:
        """How its record starts. The key tells a later run whether the record still answers this line."""
        heading = {"line": self.line} if self.id is None else {"line": self.line, "id": self.id}
        heading |= self.carried
        if isinstance(self.request, Error):
            return heading
        return heading | {"key": hashlib.sha256(self.request.SerializeToString(deterministic=True)).hexdigest()[:16]}


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Bytes that are not text spoil only their own line."""
    data = path.read_bytes()
    encoding = json.detect_encoding(data)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    try:
        text = io.StringIO(data.decode(encoding, errors), newline=None)
    except UnicodeDecodeError as error:
        raise invalid("INVALID_INPUT", f"{path} is not text: {error}") from None
    # Files that were joined have a byte order mark in the middle.
    lines = [(number, line.lstrip("\ufeff").strip()) for number, line in enumerate(text, 1)]
    lines = [(number, line) for number, line in lines if line]
    if not lines:
        raise invalid("INVALID_INPUT", f"{path} has no prompts.")
    if lines[0][1] in ("[", "{") or lines[0][1].replace(" ", "").startswith("[{"):
        raise invalid("INVALID_INPUT", f"{path} is not JSON Lines: put each request whole on a line of its own.")
    return lines


def parse_task(
    number: int,
    line: str,
    model: str,
    complete: Completer,
    columns: Collection[str] = (),
    aliases: Collection[str] = (),
) -> Task:
    """`columns` are to be carried through, and `aliases` are the model's."""
    label, url = None, None
    carried: dict[str, Any] = {}
    try:
        own = _parse_object(line)
        if "body" in own and "custom_id" in own:
            carried["custom_id"], url = own["custom_id"], str(own.get("url"))
        if kept := {name: own[name] for name in columns if name in own}:
            carried["columns"] = kept
        own = {name: value for name, value in own.items() if name not in kept or name in ("id", "prompt", "messages")}
        label = own.pop("id", None if url is None else f"batch_req_{number}")
        arguments = complete(own) if url is None else _from_batch(own, model, complete, aliases)
        return Task(number, label, encode_request(**{"model": model, **arguments}), carried, url)
    except Error as error:
        return Task(number, label, error, carried, url)


def _from_batch(line: dict[str, Any], model: str, complete: Completer, aliases: Collection[str]) -> dict[str, Any]:
    own = read_batch_line(line)
    name, _, adapter = str(own.pop("model", model)).partition(":")
    own |= {"model": model if name in aliases else name} | ({"lora": adapter} if adapter else {})
    return (COMPLETION_DEFAULTS if line["url"] == TEXT_URL else {}) | complete(own)


def _parse_object(line: str) -> dict[str, Any]:
    try:
        line.encode()
        value = json.loads(line, object_pairs_hook=_without_duplicates)
    except UnicodeEncodeError:
        raise invalid("INVALID_LINE", "It is not valid UTF-8. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise invalid("INVALID_LINE", f"It is not JSON: {error.msg}, column {error.colno}.") from None
    except (ValueError, RecursionError):
        raise invalid("INVALID_LINE", "It holds a number that is too long, or is nested too deeply.") from None
    if not isinstance(value, str | dict):
        raise invalid("INVALID_LINE", 'It must be a string, or an object such as {"prompt": "Hello"}.')
    return {"prompt": value} if isinstance(value, str) else value


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise invalid("INVALID_LINE", f"It gives `{key}` twice.")
        found[key] = value
    return found


def read_records(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """An earlier run's records, raw and parsed, without a last one that was cut short."""
    with path.open("rb") as stream:
        for number, raw in enumerate(stream, 1):
            if not _RECORD_START.startswith(raw[: len(_RECORD_START)]):
                raise foreign_output(path, f"its line {number} is not a result")
            if not raw.endswith(b"\n"):
                return
            try:
                yield raw, json.loads(raw)
            except ValueError:
                raise foreign_output(path, f"its line {number} is damaged") from None


def foreign_output(path: Path, why: str) -> Error:
    return invalid("OUTPUT_MISMATCH", f"Cannot resume {path}: {why}. Remove it, or choose another --output.")

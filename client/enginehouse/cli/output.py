"""Results go to standard output, as text or JSON; notes and errors go to standard error."""

import dataclasses
import json
import math
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar

import grpc

from enginehouse.errors import Error

T = TypeVar("T")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(value: Any) -> Any:
    """A value as JSON can hold it. JSON has no infinity, so a masked logit is null."""
    if isinstance(value, Error):
        return {"code": value.code.name, "reason": value.reason, "message": value.message}
    if dataclasses.is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, datetime):
        return value.isoformat()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: Any) -> None:
    print(json.dumps(plain(value)), flush=True)


def write(text: str, end: str = "\n") -> None:
    """Text from a model or a server must not drive the terminal."""
    print(_CONTROL.sub("", text) if sys.stdout.isatty() else text, end=end, flush=True)


def note(text: str, end: str = "\n") -> None:
    print(_CONTROL.sub("", text), end=end, file=sys.stderr, flush=True)


def report_failure(error: Error | OSError, as_json: bool) -> None:
    if isinstance(error, OSError):
        code = grpc.StatusCode.NOT_FOUND if isinstance(error, FileNotFoundError) else grpc.StatusCode.UNKNOWN
        error = Error(code, "LOCAL_FILE_ERROR", f"{error.filename}: {error.strerror}" if error.filename else str(error))
    note(f"error: {error}")
    if as_json:
        print_json({"error": error})


def answer(arguments: Namespace, value: Any, text: str | None = None) -> None:
    """Print one value: as JSON if asked, else `text`, else all its fields."""
    if "json" in arguments:
        print_json(value)
    else:
        write("\n".join(_outline(plain(value))) if text is None else text)


def table(arguments: Namespace, rows: Sequence[T], columns: Mapping[str, Callable[[T], object]]) -> None:
    cells = [list(columns), *([str(cell(row)) for cell in columns.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    answer(arguments, rows, "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells))


def note_unapplied(options: Mapping[str, str]) -> None:
    for name, why in options.items():
        note(f"note: `{name}` was not applied: {why}")


def note_device(reason: str) -> None:
    if reason:
        note(f"note: the model runs on the CPU, since {reason}")


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def short(digest: str) -> str:
    """Cut the digest in a text down to twelve digits."""
    return re.sub(r"(sha256:[0-9a-f]{12})[0-9a-f]+", r"\1", digest)


def when(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M}"


def _outline(fields: Mapping[str, Any], indent: str = "") -> list[str]:
    lines = []
    for name, value in fields.items():
        if value in (None, "", [], {}):
            continue
        if isinstance(value, dict):
            lines += [f"{indent}{name}:", *_outline(value, f"{indent}  ")]
        elif isinstance(value, list) and isinstance(value[0], dict):
            lines += [f"{indent}{name}:", *(f"{indent}  " + "  ".join(map(str, item.values())) for item in value)]
        else:
            lines.append(f"{indent}{name}: {', '.join(map(str, value)) if isinstance(value, list) else value}")
    return lines

"""The files that a request brings: pictures and recordings. They travel as bytes, and no URL is ever fetched."""

import base64
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from enginehouse.errors import invalid

# The media type is passed over: clients often state a wrong one, and the file says what it is.
_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
# `low` asks for a smaller picture than the model's processor makes.
DETAILS = ("auto", "high", "original")


def file_bytes(name: str, file: Any) -> bytes:
    """`name` is the option's."""
    if isinstance(file, bytes | bytearray):
        return bytes(file)
    if not isinstance(file, str | os.PathLike):
        raise invalid("INVALID_OPTION", f"`{name}` takes a file's path or its bytes, not a {type(file).__name__}.")
    try:
        if isinstance(file, str) and file.startswith(("data:", "http://", "https://")):
            return data_url_bytes(file)
        return Path(file).read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise invalid("INVALID_OPTION", f"`{name}` cannot be read from {file!s:.200}: {cause}") from None


def data_url_bytes(url: object) -> bytes:
    """Raises `ValueError`."""
    if not isinstance(url, str) or not (start := _DATA_URL.match(url)):
        raise ValueError("no URL is fetched, so put the file itself in one such as `data:image/png;base64,...`")
    return base64_bytes(url[start.end() :])


def base64_bytes(text: str) -> bytes:
    """Raises `ValueError`. The `base64` command breaks its lines."""
    try:
        return base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise ValueError("its data is not base64") from None


def content_fields(pieces: Iterable[str | bytes]) -> dict[str, Any]:
    """Texts and pictures' files, as the fields of a `ChatMessage`."""
    pieces = list(pieces)
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return {"content": "".join(texts)}
    return {"parts": [{"text" if isinstance(piece, str) else "image": piece} for piece in pieces if piece != ""]}

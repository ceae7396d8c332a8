"""Text files as people save them: with or without a byte order mark, and with any line ending."""

import codecs
import itertools
import json
from pathlib import Path
from typing import Any

import yaml

from service_core.errors import InvalidArgument, NotFound, PermissionDenied

MAX_TEXT_BYTES = 256 * 2**20
_MAX_YAML_EXPANSION = 100
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(start: bytes, label: str) -> None:
    if start.startswith(_LFS_POINTER):
        raise InvalidArgument(
            "GIT_LFS_POINTER", f"{label} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
        )


def unreadable(path: Path, error: OSError) -> Exception:
    if isinstance(error, FileNotFoundError):
        return NotFound("FILE_NOT_FOUND", f"{path.name} is missing from {path.parent}.")
    if isinstance(error, PermissionError):
        return PermissionDenied("FILE_UNREADABLE", f"The server has no permission to read {path}.")
    return InvalidArgument("FILE_UNREADABLE", f"{path} cannot be read: {error.strerror}.")


def decode_text(data: bytes | memoryview, label: str) -> str:
    """`label` names the file in errors. Every line ending becomes LF."""
    if len(data) > MAX_TEXT_BYTES:
        raise InvalidArgument(
            "FILE_TOO_LARGE", f"{label} is larger than {MAX_TEXT_BYTES >> 20} MiB, the limit for text files."
        )
    data = bytes(data)
    refuse_lfs_pointer(data, label)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise InvalidArgument(
            "FILE_MALFORMED", f"{label} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return decode_text(file.read(min(path.stat().st_size, MAX_TEXT_BYTES) + 1), path.name)
    except OSError as error:
        raise unreadable(path, error) from None


def parse_json(text: str, label: str) -> Any:
    try:
        value = json.loads(text)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair, which no library takes, raises.
        return value
    except (ValueError, RecursionError) as error:
        raise InvalidArgument("FILE_MALFORMED", f"{label} is not valid JSON: {error}.") from None


def parse_yaml(text: str, label: str) -> Any:
    try:
        loader = yaml.SafeLoader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _check_yaml(root, _MAX_YAML_EXPANSION * len(text))
        return loader.construct_document(root)
    except Exception as error:  # A wrong tag, such as `!!bool a`, can raise anything.
        raise InvalidArgument("FILE_MALFORMED", f"{label} is not valid YAML: {error}") from None


def _check_yaml(root: yaml.Node, most_characters: int) -> None:
    """Aliases of aliases let a few lines stand for billions of values."""
    pending = [root]
    while pending:
        node = pending.pop()
        most_characters -= 1 + len(node.value)
        if most_characters < 0:
            raise ValueError(f"its aliases make it over {_MAX_YAML_EXPANSION} times as long")
        if isinstance(node, yaml.ScalarNode):
            node.value.encode()  # as in `parse_json`
        else:
            pending += itertools.chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value


def as_mapping(value: Any, label: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidArgument("FILE_MALFORMED", f"{label} must hold a mapping of names to values.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    """A JSON file that holds an object."""
    return as_mapping(parse_json(read_text(path), path.name), path.name)

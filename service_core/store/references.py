"""The rules for names, and references to artifacts."""

import re
from pathlib import PurePosixPath

import msgspec

from service_core.digests import DIGEST
from service_core.errors import InvalidArgument, NotFound

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_LONGEST_FILE_NAME = 255
_LONGEST_PATH = 1024


def check_name(name: str, kind: str = "name") -> str:
    """Return `name` if it can name an artifact, a tag, a pool, a model or an adapter."""
    if not _NAME.fullmatch(name):
        raise InvalidArgument(
            "INVALID_NAME",
            f"{name[:200]!r} is not a valid {kind}. Use 1 to 128 letters, digits, '.', '_' and '-', "
            "and start with a letter or digit.",
        )
    return name


def check_model_name(name: str) -> str:
    """A served model may be named as on the hub, `owner/name`. `owner` is then a folder among records."""
    owner, slash, rest = name.partition("/")
    is_pair = slash and _NAME.fullmatch(owner) and _NAME.fullmatch(rest) and not owner.endswith(".json")
    return name if is_pair else check_name(name, "model name")


def check_relative_path(path: str) -> PurePosixPath:
    """Return `path` if it stays inside any folder that it is joined to."""
    parts = path.split("/")
    if "\\" in path or "\0" in path or any(part in ("", ".", "..") for part in parts):
        raise InvalidArgument(
            "INVALID_PATH", f"{path[:200]!r} is not a relative path with forward slashes and without '..'."
        )
    if len(path.encode()) > _LONGEST_PATH or any(len(part.encode()) > _LONGEST_FILE_NAME for part in parts):
        raise InvalidArgument(
            "INVALID_PATH", f"{path[:200]!r} is over {_LONGEST_PATH} bytes, or has a part over {_LONGEST_FILE_NAME}."
        )
    return PurePosixPath(path)


class Tag(msgspec.Struct, frozen=True):
    name: str
    tag: str

    def __str__(self) -> str:
        return f"{self.name}:{self.tag}"


class Pinned(msgspec.Struct, frozen=True):
    name: str
    digest: str

    def __str__(self) -> str:
        return f"{self.name}@{self.digest}"


def parse_tag(text: str) -> Tag:
    """`name:tag`, or `name` for `name:latest`."""
    name, colon, tag = text.partition(":")
    return Tag(check_name(name, "artifact name"), check_name(tag, "tag") if colon else "latest")


def parse_reference(text: str) -> Tag | Pinned:
    """`name`, `name:tag` or `name@sha256:...`."""
    name, at, digest = text.partition("@")
    if DIGEST.fullmatch(text):
        raise NotFound(
            "ARTIFACT_NOT_FOUND",
            f"A digest alone names no artifact. Write NAME@{text}; `enginehouse artifacts` lists the names.",
        )
    if not at:
        return parse_tag(text)
    if not DIGEST.fullmatch(digest):
        raise InvalidArgument(
            "INVALID_REFERENCE", f"In {text[:200]!r}, 'sha256:' and 64 hex digits must follow the '@'."
        )
    return Pinned(check_name(name, "artifact name"), digest)

"""Bearer tokens. A `generate` token may use served models; a `manage` token may do everything."""

import hashlib
import logging
import time
from pathlib import Path
from typing import Literal

from service_core.errors import InvalidArgument, PermissionDenied, ServiceError, Unauthenticated

log = logging.getLogger(__name__)

Role = Literal["generate", "manage"]
MIN_TOKEN_LENGTH = 16
_REREAD_SECONDS = 1.0
_MOST_REPORTED = 5


class Tokens:
    """Follows changes to the file, so that tokens rotate without a restart. Without a file, all may call."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._roles, self._problems = _read(path) if path else ({}, [])
        if self._problems:
            raise InvalidArgument("TOKENS_FILE_INVALID", " ".join(self._problems))
        self._read_time = time.monotonic()

    @property
    def required(self) -> bool:
        return self._path is not None

    def check(self, authorization: str | None, role: Role) -> None:
        """`authorization` is the value of that header."""
        if self._path is None:
            return
        self._refresh(self._path)
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("TOKEN_MISSING", "This server needs `authorization: Bearer TOKEN`.")
        granted = self._roles.get(_digest(token.strip()))
        if granted is None:
            raise Unauthenticated("TOKEN_INVALID", "This server does not know the bearer token.")
        if granted not in (role, "manage"):
            raise PermissionDenied("ROLE_MISSING", f"This call needs a {role} token, not a {granted} token.")

    def _refresh(self, path: Path) -> None:
        if time.monotonic() - self._read_time < _REREAD_SECONDS:
            return
        self._read_time = time.monotonic()
        try:
            # The good lines always apply, so that a bad one cannot keep a removed token alive.
            self._roles, problems = _read(path)
            problems = [f"{problem} It is left out." for problem in problems]
        except ServiceError as error:
            problems = [f"Keeping the earlier tokens. {error}"]
        if problems != self._problems:
            for problem in problems:
                log.error("%s", problem)
        self._problems = problems


def _read(path: Path) -> tuple[dict[bytes, str], list[str]]:
    """Each token's role, and what is wrong with the other lines. Bytes that are not text spoil only their own word."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    except OSError as error:
        raise InvalidArgument("TOKENS_FILE_INVALID", f"Cannot read the tokens file {path}: {error.strerror}.") from None
    roles: dict[bytes, str] = {}
    bad_lines = []
    for number, line in enumerate(lines, 1):
        match _without_comment(line.split()):
            case ["generate" | "manage" as role, token] if len(token) >= MIN_TOKEN_LENGTH and token.isascii():
                roles[_digest(token)] = role
            case [_, *_]:
                bad_lines.append(number)
    return roles, [
        f"Line {number} of {path} must be `generate TOKEN` or `manage TOKEN` in UTF-8, "
        f"with a token of at least {MIN_TOKEN_LENGTH} ASCII characters."
        for number in bad_lines[:_MOST_REPORTED]
    ]


def _without_comment(words: list[str]) -> list[str]:
    """A comment starts with a word that starts with `#`. The token itself may start with one."""
    return next((words[:place] for place, word in enumerate(words) if word[0] == "#" and place != 1), words)


def _digest(token: str) -> bytes:
    """Looking up a hash takes a time that says nothing about the token."""
    return hashlib.sha256(token.encode(errors="replace")).digest()

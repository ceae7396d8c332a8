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


class Tokens:
    """Follows changes to the file, so that tokens rotate without a restart. Without a file, all may call."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._roles = _read(path) if path else {}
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
            self._roles = _read(path)
        except ServiceError as error:
            log.error("Keeping the earlier tokens. %s", error)


def _read(path: Path) -> dict[bytes, str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise InvalidArgument("TOKENS_FILE_INVALID", f"Cannot read the tokens file {path}: {cause}.") from None
    roles: dict[bytes, str] = {}
    for number, line in enumerate(lines, 1):
        match line.split():
            case [first, *_] if first.startswith("#"):
                pass
            case ["generate" | "manage" as role, token] if len(token) >= MIN_TOKEN_LENGTH and token.isascii():
                roles[_digest(token)] = role
            case [_, *_]:
                raise InvalidArgument(
                    "TOKENS_FILE_INVALID",
                    f"Line {number} of {path} must be `generate TOKEN` or `manage TOKEN`, "
                    f"with a token of at least {MIN_TOKEN_LENGTH} ASCII characters.",
                )
    return roles


def _digest(token: str) -> bytes:
    """Looking up a hash takes a time that says nothing about the token."""
    return hashlib.sha256(token.encode(errors="replace")).digest()

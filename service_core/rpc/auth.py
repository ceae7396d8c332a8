"""Bearer tokens, and the file that says what each may do."""

import hashlib
import logging
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from service_core.errors import InvalidArgument, ServiceError, Unauthenticated
from service_core.rpc.caller import CALLER, ROLES, Caller, Grant, Role

log = logging.getLogger(__name__)

MIN_TOKEN_LENGTH = 16
_REREAD_SECONDS = 1.0
_MOST_REPORTED = 5
_NAME = "a name of letters, digits, '.', '_' and '-'"
_SETTINGS = {
    "name": _NAME,
    "tenant": _NAME,
    "models": "names or patterns with commas between, and no quotes",
    "max_priority": "a whole number",
    "max_requests": "a whole number from 1 up",
    "tokens_per_minute": "a whole number from 1 up",
    "max_adapters": "a whole number from 1 up",
}
_ANYBODY = Caller()


class Tokens:
    """Follows changes to the file, so that tokens rotate without a restart. Without a file, all may call."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._callers, self._problems = _read(path) if path else ({}, [])
        if self._problems:
            raise InvalidArgument("TOKENS_FILE_INVALID", " ".join(self._problems))
        self._read_time = time.monotonic()

    def enter(self, authorization: str | None, role: Role, headers: Mapping[str, str]) -> None:
        """Check a call's token, and make its owner the present caller."""
        who = self.check(authorization, role)
        if parent := headers.get("traceparent"):
            who = replace(who, traceparent=parent, tracestate=headers.get("tracestate", ""))
        CALLER.set(who)

    def check(self, authorization: str | None, role: Role) -> Caller:
        """`authorization` is the value of that header."""
        if self._path is None:
            return _ANYBODY
        self._refresh(self._path)
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("TOKEN_MISSING", "This server needs `authorization: Bearer TOKEN`.")
        who = self._callers.get(_digest(token.strip()))
        if who is None:
            raise Unauthenticated("TOKEN_INVALID", "This server does not know the bearer token.")
        who.require(role)
        return who

    def _refresh(self, path: Path) -> None:
        if time.monotonic() - self._read_time < _REREAD_SECONDS:
            return
        self._read_time = time.monotonic()
        try:
            # The good lines always apply, so that a bad one cannot keep a removed token alive.
            self._callers, problems = _read(path)
            problems = [f"{problem} It is left out." for problem in problems]
        except ServiceError as error:
            problems = [f"Keeping the earlier tokens. {error}"]
        if problems != self._problems:
            for problem in problems:
                log.error("%s", problem)
        self._problems = problems


def _read(path: Path) -> tuple[dict[bytes, Caller], list[str]]:
    """Each token's caller, and what is wrong with the other lines. Bytes that are not text spoil only their word."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    except OSError as error:
        raise InvalidArgument("TOKENS_FILE_INVALID", f"Cannot read the tokens file {path}: {error.strerror}.") from None
    callers: dict[bytes, Caller] = {}
    problems = []
    for number, line in enumerate(lines, 1):
        try:
            if words := _without_comment(line.split()):
                key, found = _read_line(words)
                # Of two lines with a role alone, the last counts.
                if key in callers and (len(words) > 2 or callers[key] != replace(found, role=callers[key].role)):
                    raise ValueError("repeats the token of an earlier line")
                callers[key] = found
        except ValueError as error:
            problems.append(f"Line {number} of {path} {error}.")
    return callers, problems[:_MOST_REPORTED]


def _read_line(words: list[str]) -> tuple[bytes, Caller]:
    """A complaint quotes nothing, since any word may be a misplaced token."""
    role, token, *rest = words if len(words) > 1 else [*words, ""]
    if role not in ROLES or len(token) < MIN_TOKEN_LENGTH or not token.isascii():
        raise ValueError(
            f"must be `ROLE TOKEN [SETTING=VALUE ...]` in UTF-8, with one of the roles {', '.join(ROLES)} "
            f"and a token of at least {MIN_TOKEN_LENGTH} ASCII characters"
        )
    settings: dict[str, object] = {}
    for name, _, value in (word.partition("=") for word in rest):
        if name not in _SETTINGS or name in settings:
            raise ValueError(f"may have each of {'=, '.join(_SETTINGS)}= once after its token, with no space in any")
        settings[name] = value.split(",") if name == "models" else value
        try:
            msgspec.convert({name: settings[name]}, Grant, strict=False)
        except msgspec.ValidationError:
            raise ValueError(f"must give {name}= {_SETTINGS[name]}") from None
    if role == "manage" and settings.keys() - {"name"}:
        raise ValueError("has the role manage, which may do everything, and so takes only name=")
    if role == "adapt" and "tenant" not in settings:
        raise ValueError("has the role adapt, and so needs tenant=")
    key = _digest(token)
    defaults = {"role": role, "name": f"token-{key.hex()[:8]}", "max_priority": 0 if "tenant" in settings else None}
    return key, msgspec.convert(defaults | settings, Caller, strict=False)


def _without_comment(words: list[str]) -> list[str]:
    """A comment starts with a word that starts with `#`. The token itself may start with one."""
    return next((words[:place] for place, word in enumerate(words) if word[0] == "#" and place != 1), words)


def _digest(token: str) -> bytes:
    """Looking up a hash takes a time that says nothing about the token."""
    return hashlib.sha256(token.encode(errors="replace")).digest()

"""Who makes the present call. Each protocol sets it once the token is checked, and a call's tasks inherit it."""

import contextvars
from fnmatch import fnmatchcase
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from service_core.errors import PermissionDenied

Role = Literal["generate", "adapt", "manage"]
# Each may do all that those before it may.
ROLES: tuple[Role, ...] = ("generate", "adapt", "manage")
_Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,127}\Z")]
_Positive = Annotated[int, Meta(ge=1, lt=2**53)]


class Grant(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a line of the tokens file gives. Without that file, everybody has the default."""

    role: Role = "manage"
    # For the log.
    name: _Name = ""
    tenant: _Name = ""
    # Patterns, as in a shell.
    models: tuple[Annotated[str, Meta(pattern=r"\A[][A-Za-z0-9._/*?!-]+\Z")], ...] = ("*",)
    max_priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | None = None
    max_requests: _Positive | None = None
    tokens_per_minute: _Positive | None = None
    # Of a tenant, on one model.
    max_adapters: _Positive = 256


class Caller(Grant, frozen=True, kw_only=True):
    # Of W3C Trace Context.
    traceparent: str = ""
    tracestate: str = ""

    def may_use(self, model: str) -> bool:
        return any(pattern == "*" or fnmatchcase(model, pattern) for pattern in self.models)

    def require(self, role: Role) -> None:
        if ROLES.index(self.role) < ROLES.index(role):
            enough = " or ".join(ROLES[ROLES.index(role) :])
            raise PermissionDenied("ROLE_MISSING", f"This call needs the role {enough}, and the token has {self.role}.")


# It has no default, so that a way in that checked no token fails.
CALLER = contextvars.ContextVar[Caller]("caller")
caller = CALLER.get


def present_tenant() -> str:
    """For what also runs outside calls, and decides no access."""
    return who.tenant if (who := CALLER.get(None)) else ""

"""The limits in the tokens file: requests at once, tokens a minute, and priority. Each replica counts for itself."""

import collections
import contextlib
import time
from collections.abc import Iterator

from service_core.errors import PermissionDenied, ResourceExhausted
from service_core.rpc.caller import Caller


class _Bucket:
    """Holds a minute's tokens. A request's output is unknown until it ends, so the balance can fall below zero."""

    def __init__(self, per_minute: int) -> None:
        self._per_minute = per_minute
        self._balance, self._time = float(per_minute), time.monotonic()

    def spend(self, tokens: int) -> float:
        """Returns the seconds until there is a token to spend again."""
        now, rate = time.monotonic(), self._per_minute / 60
        self._balance = min(self._balance + (now - self._time) * rate, self._per_minute) - tokens
        self._time = now
        return max(1 - self._balance, 0.0) / rate


class Quotas:
    """A tenant's tokens count together. A token without a tenant counts by its name."""

    def __init__(self) -> None:
        self._unfinished: collections.Counter[tuple[str, str]] = collections.Counter()
        self._buckets: dict[tuple[tuple[str, str], int], _Bucket] = {}

    @contextlib.contextmanager
    def take(self, who: Caller) -> Iterator[None]:
        account = _account(who)
        if who.max_requests and self._unfinished[account] >= who.max_requests:
            raise ResourceExhausted(
                "TOO_MANY_REQUESTS",
                f"This token may have {who.max_requests} unfinished requests, and each prompt is one. "
                "Try again when one has ended.",
            ).retry_in(1)
        self.check_balance(who)
        self._unfinished[account] += 1
        try:
            yield
        finally:
            self._unfinished[account] -= 1

    def check_balance(self, who: Caller) -> None:
        if wait := self.spend(who, 0):
            raise ResourceExhausted(
                "TOKEN_RATE_EXCEEDED",
                f"This token may use {who.tokens_per_minute} prompt and output tokens a minute. "
                f"Try again in {wait:.1f} s.",
            ).retry_in(wait)

    def spend(self, who: Caller, tokens: int) -> float:
        if not who.tokens_per_minute:
            return 0.0
        key = (_account(who), who.tokens_per_minute)
        if key not in self._buckets:
            self._buckets[key] = _Bucket(who.tokens_per_minute)
        return self._buckets[key].spend(tokens)


def _account(who: Caller) -> tuple[str, str]:
    return (who.tenant, "") if who.tenant else ("", who.name)


def allowed_priority(who: Caller, priority: int) -> int:
    """0 is what a request has that sets none, so it gives way to a lower limit."""
    if who.max_priority is None or priority <= who.max_priority:
        return priority
    if priority:
        message = f"priority cannot be {priority}: this token's highest is {who.max_priority}."
        raise PermissionDenied("PRIORITY_TOO_HIGH", message)
    return who.max_priority

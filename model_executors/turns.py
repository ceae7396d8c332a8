"""Tenants take turns at admission, by the tokens that each has been admitted with while it had requests waiting."""

import itertools

# `max_tokens` is often far above what is generated.
_MOST_CHARGED_OUTPUT = 256


class Turns:
    def __init__(self) -> None:
        self._served: dict[str, int] = {}
        self._starts = itertools.count(1)
        # Tenants come from the tokens file, so this stays small.
        self._last_start: dict[str, int] = {}

    def join(self, tenant: str) -> None:
        """Time without a queue earns no credit, and what it was served while nobody waited is no debt."""
        if tenant not in self._served:
            self._served[tenant] = min(self._served.values(), default=0)

    def leave(self, tenant: str) -> None:
        """It has nothing waiting any more."""
        self._served.pop(tenant, None)

    def charge(self, tenant: str, prompt_tokens: int, max_tokens: int, sequences: int = 1) -> None:
        self._served[tenant] += prompt_tokens + sequences * min(max_tokens, _MOST_CHARGED_OUTPUT)
        self._last_start[tenant] = next(self._starts)

    def put_first(self, tenant: str) -> None:
        self._served[tenant] = min(self._served.values()) - 1

    def place(self, tenant: str) -> tuple[int, int]:
        """The lowest goes next."""
        return self._served[tenant], self._last_start.get(tenant, 0)

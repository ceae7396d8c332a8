"""Keeps writers and the garbage collector out of each other's way.

A writer announces its digests and then waits for any collection to end. A collector announces itself and then
reads the writers' digests. Whichever comes second sees the other. A lease lapses soon after its process dies.
"""

import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from service_core.errors import Aborted, ServiceError
from service_core.store.backend import Backend
from service_core.store.records import Records

LEASES = "leases"
_HOLD_SECONDS = 600.0
_COLLECT_SECONDS = 60.0
_RENEW_SECONDS = 10.0


class _Claim(msgspec.Struct, frozen=True):
    expires: float
    digests: tuple[str, ...]


class Lease:
    def __init__(self, claims: Records[_Claim], key: str, seconds: float, digests: tuple[str, ...]) -> None:
        self._claims = claims
        self._key = key
        self._seconds = seconds
        self._digests = digests
        self._safe_until = float("inf")

    def renew(self) -> None:
        self.check()
        now = time.time()
        self._claims.put(self._key, _Claim(now + self._seconds, self._digests))
        # The other half is the margin for clocks that differ.
        self._safe_until = now + self._seconds / 2

    def check(self) -> None:
        if time.time() > self._safe_until:
            raise Aborted("LEASE_LOST", "The store was out of reach for too long to go on safely. Try again.")


class Leases:
    def __init__(self, backend: Backend) -> None:
        self._claims = Records(backend, LEASES, _Claim)

    @contextmanager
    def hold(self, digests: Iterable[str]) -> Iterator[Lease]:
        with self._lease("writers", _HOLD_SECONDS, tuple(digests)) as lease:
            while self._live("collectors"):
                time.sleep(0.1)
            yield lease

    @contextmanager
    def collecting(self) -> Iterator[tuple[Lease, set[str]]]:
        """Keep new writers waiting, and give the digests of those at work."""
        with self._lease("collectors", _COLLECT_SECONDS, ()) as lease:
            yield lease, {digest for claim in self._live("writers") for digest in claim.digests}

    def _live(self, role: str) -> list[_Claim]:
        live = []
        for key, claim in self._claims.items(role).items():
            if claim.expires > time.time():
                live.append(claim)
            else:
                self._claims.purge(key)
        return live

    @contextmanager
    def _lease(self, role: str, seconds: float, digests: tuple[str, ...]) -> Iterator[Lease]:
        key = f"{role}/{uuid.uuid4().hex}"
        lease = Lease(self._claims, key, seconds, digests)
        lease.renew()
        ended = threading.Event()

        def keep_renewing() -> None:
            while not ended.wait(_RENEW_SECONDS):
                with suppress(ServiceError):
                    lease.renew()

        renewer = threading.Thread(target=keep_renewing, daemon=True)
        renewer.start()
        try:
            yield lease
        finally:
            ended.set()
            renewer.join()
            with suppress(ServiceError):
                self._claims.purge(key)

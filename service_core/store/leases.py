"""Keeps writers and the garbage collector out of each other's way.

A writer announces its digests, and then waits for any collector that means to delete one of them. A collector announces
what it means to delete, and then reads the writers' digests. Whichever comes second sees the other. A lease lapses soon
after its process dies.
"""

import logging
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from service_core.errors import Aborted, DataLoss, ServiceError
from service_core.store.backend import Backend
from service_core.store.files import disk_errors, locked
from service_core.store.records import Records, record_key

log = logging.getLogger(__name__)

LEASES = "leases"
_SECONDS = {"writers": 600.0, "collectors": 60.0}
_RENEW_SECONDS = 10.0


class _Claim(msgspec.Struct, frozen=True):
    expires: float
    digests: tuple[str, ...]
    # Without this, a collector may delete anything.
    only: bool = False


class Lease:
    def __init__(self, claims: Records[_Claim], key: str, seconds: float, digests: tuple[str, ...] | None) -> None:
        self._claims = claims
        self._key = key
        self._seconds = seconds
        self._digests = digests
        self._safe_until = float("inf")

    def renew(self) -> None:
        self.check()
        now = time.time()
        self._claims.put(self._key, _Claim(now + self._seconds, self._digests or (), self._digests is not None))
        # The other half is the margin for clocks that differ.
        self._safe_until = now + self._seconds / 2

    def check(self) -> None:
        if time.time() > self._safe_until:
            raise Aborted("LEASE_LOST", "The store was out of reach for too long to go on safely. Try again.")


class Leases:
    def __init__(self, backend: Backend, folder: Path) -> None:
        """A collector holds a lock in `folder`, so that this machine learns of its death at once."""
        self._backend = backend
        self._claims = Records(backend, LEASES, _Claim, remedy="It is removed within ten minutes.")
        self._folder = folder

    @contextmanager
    def hold(self, digests: Iterable[str]) -> Iterator[Lease]:
        own = set(digests)
        with self._lease("writers", uuid.uuid4().hex, tuple(own)) as lease:
            if self._threatened(own):
                log.warning("Waiting for a garbage collection. If its process has died, that takes up to a minute")
                while self._threatened(own):
                    time.sleep(0.1)
            yield lease

    def held(self) -> set[str]:
        """The digests of the writers at work."""
        return {digest for claim in self._live("writers") for digest in claim.digests}

    @contextmanager
    def collecting(self, doomed: Iterable[str] | None = None) -> Iterator[Lease]:
        """Keep new writers of these digests waiting; by default, of any."""
        name = uuid.uuid4().hex
        with ExitStack() as stack:
            with disk_errors(self._folder):
                self._folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(self._folder / name))
            stack.callback((self._folder / name).unlink, missing_ok=True)
            yield stack.enter_context(self._lease("collectors", name, None if doomed is None else tuple(doomed)))

    def _threatened(self, digests: set[str]) -> bool:
        try:
            return any(not claim.only or not digests.isdisjoint(claim.digests) for claim in self._live("collectors"))
        except DataLoss:
            return True

    def _live(self, role: str) -> list[_Claim]:
        """A damaged claim is an error for as long as its holder may live."""
        live = []
        for key in self._claims.versions(role):
            try:
                claim = None if self._has_died(key) else self._claims.get(key)
            except DataLoss:
                entry, claim = self._backend.stat(record_key(LEASES, key)), None
                if entry and entry.modified + _SECONDS[role] > time.time():
                    raise
            if claim and claim.expires > time.time():
                live.append(claim)
            else:
                self._claims.purge(key)
        return live

    def _has_died(self, key: str) -> bool:
        path = self._folder / key.partition("/")[2]
        if path.exists():
            with suppress(OSError), locked(path, wait=False):
                path.unlink()
                return True
        return False

    @contextmanager
    def _lease(self, role: str, name: str, digests: tuple[str, ...] | None) -> Iterator[Lease]:
        key = f"{role}/{name}"
        lease = Lease(self._claims, key, _SECONDS[role], digests)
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

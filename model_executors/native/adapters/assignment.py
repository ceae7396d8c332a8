"""Which adapter may use which slot, and when. No tensors here.

An adapter without a slot waits in line. The first in line takes a free slot, or else the least recently used
one that no request pins. If all are pinned, one slot for each waiting adapter *drains*: it admits no new
requests, so that it must come free however popular it is. Among tenants, the one with the fewest slots is first.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from model_executors.protocol import TensorFile

# A slot admits requests for this long after its first, even if it drains: those that waited for it share a batch.
GRACE_SECONDS = 0.05


@dataclass(eq=False)
class Slot:
    number: int
    digest: str | None = None
    # Whose request it was filled for.
    tenant: str = ""
    pins: int = 0
    # Filled for a request that has not come back for it yet.
    reserved: bool = False
    first_use: float | None = None


class Assignment:
    def __init__(self, count: int, fill: Callable[[int, TensorFile], None]) -> None:
        self._fill = fill
        self._slots: dict[str, Slot] = {}
        # Neither pinned nor reserved, the next to be taken first.
        self._idle = OrderedDict.fromkeys(Slot(number) for number in range(count))
        self._line: dict[str, tuple[TensorFile, str]] = {}
        self._draining: dict[Slot, None] = {}

    def numbers(self) -> dict[str, int]:
        return {digest: slot.number for digest, slot in self._slots.items()}

    def claim(self, file: TensorFile, tenant: str = "") -> int | None:
        """The adapter's slot, kept for it until `pin`, `abandon` or `clear`. None if it must wait."""
        if file.digest not in self._slots and file.digest not in self._line:
            self._line[file.digest] = file, tenant
            self._advance()
        slot = self._slots.get(file.digest)
        if slot is None or self._is_closed(slot):
            return None
        if not slot.pins:
            slot.reserved = True
            self._idle.pop(slot, None)
        return slot.number

    def pin(self, digest: str) -> None:
        slot = self._slots[digest]
        slot.pins += 1
        if slot.first_use is None:
            slot.first_use = time.monotonic()
        if slot.reserved:
            slot.reserved = False
            self._advance()

    def unpin(self, digest: str, before_reuse: Callable[[int], None]) -> None:
        slot = self._slots[digest]
        slot.pins -= 1
        if not slot.pins:
            before_reuse(slot.number)
            self._rest(slot)

    def abandon(self, digest: str) -> None:
        """Other requests that wait for the same adapter renew the claim when they ask again."""
        if self._line.pop(digest, None):
            self._advance()
        elif (slot := self._slots.get(digest)) and slot.reserved:
            self._rest(slot)

    def clear(self, digest: str) -> None:
        """Forget an adapter that could not be loaded."""
        slot = self._slots.pop(digest)
        slot.digest = None
        self._rest(slot)

    def _is_closed(self, slot: Slot) -> bool:
        if slot not in self._draining or slot.first_use is None:
            return False
        return time.monotonic() > slot.first_use + GRACE_SECONDS

    def _rest(self, slot: Slot) -> None:
        slot.reserved = False
        self._draining.pop(slot, None)
        self._idle[slot] = None
        self._idle.move_to_end(slot, last=slot.digest is not None)
        self._advance()

    def _advance(self) -> None:
        while self._line and self._idle:
            file, tenant = self._first_in_line()
            self._hand_over(self._idle.popitem(last=False)[0], file, tenant)
        while len(self._draining) > len(self._line):
            self._draining.popitem()
        if lacking := len(self._line) - len(self._draining):
            open_slots = [slot for slot in self._slots.values() if slot.pins and slot not in self._draining]
            self._draining |= dict.fromkeys(sorted(open_slots, key=lambda slot: slot.pins)[:lacking])

    def _first_in_line(self) -> tuple[TensorFile, str]:
        if not any(tenant for _, tenant in self._line.values()):
            return next(iter(self._line.values()))
        held = Counter(slot.tenant for slot in self._slots.values() if slot not in self._idle)
        # With a single slot nobody holds any, and its last user goes last.
        last = next(iter(self._idle)).tenant
        return min(self._line.values(), key=lambda entry: (held[entry[1]], entry[1] == last))

    def _hand_over(self, slot: Slot, file: TensorFile, tenant: str) -> None:
        if slot.digest is not None:
            del self._slots[slot.digest]
        del self._line[file.digest]
        slot.digest, slot.tenant, slot.reserved, slot.first_use = file.digest, tenant, True, None
        self._slots[file.digest] = slot
        self._fill(slot.number, file)

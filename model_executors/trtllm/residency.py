"""Which adapters the library's host cache holds. It refuses a request that finds the cache full of busy ones."""

from collections import Counter


class Residency:
    """The library evicts unasked, so `sent` is a guess."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._users: Counter[str] = Counter()
        # Oldest first.
        self.sent: dict[str, None] = {}

    @property
    def busy(self) -> tuple[str, ...]:
        return tuple(self._users)

    def has_room(self, digest: str) -> bool:
        return digest in self._users or len(self._users) < self._capacity

    def enter(self, digest: str) -> None:
        self._users[digest] += 1

    def leave(self, digest: str) -> None:
        self._users[digest] -= 1
        if not self._users[digest]:
            del self._users[digest]

    def note_sent(self, digest: str) -> None:
        self.sent.pop(digest, None)
        self.sent[digest] = None
        if len(self.sent) > self._capacity:
            del self.sent[next(held for held in self.sent if held not in self._users)]

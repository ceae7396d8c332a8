"""Which adapters the library's host cache holds. It refuses a request that finds the cache full of busy ones."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import Generic, TypeVar

User = TypeVar("User")


class Residency(Generic[User]):
    """Lets users in, in order, while their adapters fit. The library evicts unasked, so `sent` is a guess."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._users: Counter[str] = Counter()
        self._waiting: deque[tuple[str, User]] = deque()
        # Oldest first.
        self.sent: dict[str, None] = {}

    @property
    def busy(self) -> tuple[str, ...]:
        return tuple(self._users)

    def join(self, digest: str, user: User) -> None:
        self._waiting.append((digest, user))

    def admitted(self) -> Iterator[User]:
        """Each must `leave` in the end. Nobody overtakes, or a popular adapter could starve the others."""
        while self._waiting and (self._waiting[0][0] in self._users or len(self._users) < self._capacity):
            digest, user = self._waiting.popleft()
            self._users[digest] += 1
            yield user

    def leave(self, digest: str) -> None:
        self._users[digest] -= 1
        if not self._users[digest]:
            del self._users[digest]

    def note_sent(self, digest: str) -> None:
        self.sent.pop(digest, None)
        self.sent[digest] = None
        if len(self.sent) > self._capacity:
            del self.sent[next(held for held in self.sent if held not in self._users)]

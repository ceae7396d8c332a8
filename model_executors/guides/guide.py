"""What an executor holds for a guided sequence. `pool.Guides` keeps it up to date."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from model_executors.guides.messages import NO_GUIDE, Grammar
from model_executors.guides.process import GrammarProcess
from service_core.errors import ServiceError


@dataclass(slots=True, eq=False)
class Guide:
    """One sequence's place in its grammar. Once it is `ready`, it has a mask, has failed, or is complete."""

    grammar: Grammar
    end_ids: tuple[int, ...]
    tokens: list[int] = field(default_factory=list)
    ready: bool = False
    # A bit for each token, lowest first, that is set if the token may come next. Equal masks are often one object.
    mask: bytes | None = None
    # The mask after each of the drafts that came with its last token, as far as the grammar goes on after them.
    ahead: Sequence[bytes] = ()
    error: ServiceError | None = None
    # It runs in a slow process.
    slow: bool = False
    # Its masks keep taking long.
    lagging: bool = False
    # Grows with each death of a process that it may have caused.
    suspicion: int = 0
    process: GrammarProcess | None = None
    # New each time that it is given to a process.
    id: int = NO_GUIDE

    @property
    def complete(self) -> bool:
        """Nothing more may follow."""
        return self.ready and self.mask is None and self.error is None

    def after_drafts(self, count: int) -> "Guide":
        """A stand-in that has only the mask."""
        return Guide(self.grammar, self.end_ids, ready=True, mask=self.ahead[count - 1])

    def copy(self) -> "Guide":
        """Only for a guide that is ready."""
        return replace(self, tokens=self.tokens[:], process=None)

"""One reply as a row of blocks, which is how OpenAI's responses and Anthropic's messages give it."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from runtime_service.api.http.calls import Json, event
from runtime_service.api.transcripts import Transcript
from runtime_service.chat.replies import ToolCallDelta, join_calls
from runtime_service.requests.outputs import Delta, Summary

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    # False for a call until its last piece.
    complete: bool = True
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """A stream has one block open at a time. An API says what its events and its whole answer look like."""

    def __init__(self) -> None:
        self.transcript = Transcript()
        self.id = uuid.uuid4().hex
        self.blocks: list[Block] = []
        self._begun = False

    @abstractmethod
    def final(self) -> Json: ...

    @abstractmethod
    def begin(self) -> Iterable[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def add(self, block: Block, piece: str) -> Json: ...

    @abstractmethod
    def close(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def end(self) -> Iterable[Json]: ...

    @property
    def reply(self) -> Delta:
        return self.transcript.sequences(0)[0]

    @property
    def summary(self) -> Summary:
        return self.transcript.summaries[0]

    def whole(self) -> bytes:
        """A call that was cut off is left out, so that nobody runs it."""
        for _ in self._follow(self.reply):
            pass
        self.blocks = [block for block in self.blocks if block.complete]
        return msgspec.json.encode(self.final())

    def chunks(self, batch: Iterable[Delta]) -> bytes:
        opening, self._begun = () if self._begun else self.begin(), True
        return self.encode(opening) + b"".join(self.encode(self._follow(delta)) for delta in batch)

    def last_chunks(self) -> bytes:
        return self.encode(self.close(self.blocks[-1]) if self.blocks else ()) + self.encode(self.end())

    def cost(self, batch: Iterable[Delta] | None = None) -> int:
        return self.transcript.cost if batch is None else sum(delta.cost for delta in batch)

    def encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(event(each, named=True) for each in events)

    def _follow(self, delta: Delta) -> Iterator[Json]:
        calls = join_calls(delta.tool_calls or [])
        # The rest of an open call came before any text beside it.
        yield from self._calls(piece for piece in calls if not piece.id)
        yield from self._words("reasoning", delta.reasoning)
        yield from self._words("text", delta.text)
        yield from self._calls(piece for piece in calls if piece.id)

    def _words(self, kind: Kind, piece: str) -> Iterator[Json]:
        if piece and not (self.blocks and self.blocks[-1].kind == kind):
            yield from self._next(Block(kind, len(self.blocks)))
        yield from self._extend(piece)

    def _calls(self, pieces: Iterable[ToolCallDelta]) -> Iterator[Json]:
        for piece in pieces:
            if piece.id:
                yield from self._next(Block("call", len(self.blocks), piece.id, piece.name, complete=False))
            self.blocks[-1].complete = piece.complete
            yield from self._extend(piece.arguments)

    def _next(self, block: Block) -> Iterator[Json]:
        if self.blocks:
            yield from self.close(self.blocks[-1])
        self.blocks.append(block)
        yield from self.open(block)

    def _extend(self, piece: str) -> Iterator[Json]:
        if piece:
            self.blocks[-1].pieces.append(piece)
            yield self.add(self.blocks[-1], piece)

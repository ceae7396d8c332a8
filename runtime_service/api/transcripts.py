"""What the Triton and OpenAI surfaces share: one call's several prompts, run together and gathered."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Iterable

from model_formats.text.tokenizer import Tokenizer
from runtime_service.requests.inputs import Request
from runtime_service.requests.outputs import Delta, Extras, Summary
from runtime_service.requests.session import ADMISSION_RUN, Session
from service_core.errors import InvalidArgument

MAX_PROMPTS = 4096


def check_prompt_count(field: str, count: int) -> None:
    if not 1 <= count <= MAX_PROMPTS:
        raise InvalidArgument("INVALID_FIELD", f"{field} holds {count} prompts; one call takes 1 to {MAX_PROMPTS}.")


async def start(session: Session, requests: Iterable[Request], whole: bool) -> None:
    """Each request's id is its place among them."""
    for row, request in enumerate(requests):
        session.submit(row, request, whole)
        if (row + 1) % ADMISSION_RUN == 0:
            await asyncio.sleep(0)
    session.complete()


class Transcript:
    """All that the requests have produced so far."""

    def __init__(self) -> None:
        self.summaries: dict[int, Summary] = {}
        self._rows: dict[int, dict[int, Delta]] = {}

    async def follow(self, session: Session) -> AsyncGenerator[list[Delta], None]:
        """Yield each batch once it is recorded. These protocols have no partial failure, so any one is raised."""
        async for batch in session.deltas():
            for delta in batch:
                self._add(delta)
            yield batch

    async def finish(self, session: Session) -> None:
        async for _ in self.follow(session):
            pass

    def sequences(self, row: int) -> list[Delta]:
        """Each as one delta, by index. A row that has produced nothing has one that is empty."""
        return [delta for _, delta in sorted(self._rows.get(row, {}).items())] or [Delta(row, 0, [])]

    def _add(self, delta: Delta) -> None:
        if summary := delta.summary:
            if summary.error:
                raise summary.error.error()
            self.summaries[delta.request_id] = summary
        row = self._rows.setdefault(delta.request_id, {})
        whole = row.setdefault(delta.index, Delta(delta.request_id, delta.index, []))
        whole.token_ids += delta.token_ids
        whole.text += delta.text
        whole.finish_reason = whole.finish_reason or delta.finish_reason
        if new := delta.extras:
            extras = whole.extras = whole.extras or Extras()
            extras.logprobs += new.logprobs
            extras.prompt_logprobs += new.prompt_logprobs
            extras.generation_logits += new.generation_logits
            extras.context_logits += new.context_logits


class Spelling:
    """Tokens as they read in the middle of a text. Decoded alone, a SentencePiece token loses its space."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._skip = len(tokenizer.decode(self._anchor))
        self.token = functools.cache(self._token)

    def _token(self, token_id: int) -> str:
        return self.tokens([token_id])

    def tokens(self, token_ids: Iterable[int]) -> str:
        return str(self._tokenizer.decode([*self._anchor, *filter(self._tokenizer.knows, token_ids)])[self._skip :])

    def gap(self, sequence: Delta) -> str:
        """The space that a sequence's text lacks, if any, when it follows its prompt."""
        first = sequence.token_ids[:1]
        lost = first and self._tokenizer.knows(first[0]) and self.token(first[0]) != self._tokenizer.decode(first)
        return " " if lost and sequence.text else ""

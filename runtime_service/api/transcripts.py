"""What the Triton and HTTP surfaces share: one call's several prompts, run together and gathered."""

import random
from collections.abc import AsyncGenerator, Iterable

from runtime_service.requests.admission import Admitted
from runtime_service.requests.inputs import Request
from runtime_service.requests.outputs import Delta, Extras, Summary
from runtime_service.requests.session import Session
from service_core import lanes
from service_core.errors import DeadlineExceeded, InvalidArgument

MAX_PROMPTS = 4096


def check_prompt_count(field: str, count: int) -> None:
    if not 1 <= count <= MAX_PROMPTS:
        raise InvalidArgument("INVALID_FIELD", f"{field} holds {count} prompts; one call takes 1 to {MAX_PROMPTS}.")


async def start(session: Session, requests: Iterable[Request], whole: bool) -> None:
    """Each request's id is its place among them."""
    async for row, request in lanes.paced(enumerate(requests)):
        session.submit(row, request, whole)
    session.complete()


def one_side(session_id: str) -> str:
    """A session id for all of a call's prompts, so that one version of the model reads and answers them."""
    return session_id or f"{random.getrandbits(64):x}"


def deadline_passed() -> DeadlineExceeded:
    return DeadlineExceeded("DEADLINE_EXCEEDED", "deadline_seconds passed before the first token was generated.")


class Transcript:
    """All that the requests have produced so far."""

    def __init__(self, keeps_prompts: bool = False) -> None:
        self._keeps_prompts = keeps_prompts
        self.prompts: dict[int, list[int]] = {}
        self.summaries: dict[int, Summary] = {}
        # Roughly the microseconds that writing all of it takes.
        self.cost = 0
        self._rows: dict[int, dict[int, Delta]] = {}

    def admit(self, row: int, admitted: Admitted) -> None:
        """For `Session`, if a stream tells of its prompts before they end. The summary fills up as its request runs."""
        self.summaries[row] = admitted.summary
        if self._keeps_prompts:
            self.prompts[row] = admitted.request.source or admitted.request.prompt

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

    def so_far(self, delta: Delta) -> Delta:
        """The whole of the sequence that `delta` is part of."""
        return self._rows.get(delta.request_id, {}).get(delta.index, delta)

    def _add(self, delta: Delta) -> None:
        if summary := delta.summary:
            if summary.error:
                raise summary.error.error()
            self.summaries[delta.request_id] = summary
        row = self._rows.setdefault(delta.request_id, {})
        whole = row.setdefault(delta.index, Delta(delta.request_id, delta.index, []))
        whole.token_ids += delta.token_ids
        whole.text += delta.text
        whole.reasoning += delta.reasoning
        if delta.tool_calls:
            whole.tool_calls = whole.tool_calls or []
            whole.tool_calls += delta.tool_calls
        whole.finish_reason = whole.finish_reason or delta.finish_reason
        whole.stop_string = whole.stop_string or delta.stop_string
        if summary and whole.finish_reason == "deadline" and not summary.output_tokens:
            # No finish reason of theirs would tell this from an empty answer.
            raise deadline_passed()
        self.cost += delta.cost if delta.extras or delta.finish_reason else len(delta.token_ids) // 4
        if new := delta.extras:
            extras = whole.extras = whole.extras or Extras()
            extras.logprobs += new.logprobs
            extras.cumulative_logprob = sum((entry.logprob for entry in new.logprobs), extras.cumulative_logprob or 0.0)
            extras.prompt_logprobs += new.prompt_logprobs
            extras.generation_logits += new.generation_logits
            extras.context_logits += new.context_logits

"""A request's whole output, joined from its deltas."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from enginehouse.values import Delta, FinishReason, Summary, TokenLogprob, ToolCall, ToolCallDelta

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Sequence:
    """One continuation: only new tokens, and no end token."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    logprobs: list[TokenLogprob]
    cumulative_logprob: float | None
    score: float | None
    generation_logits: NDArray[np.float32] | None
    reasoning: str = field(default="", kw_only=True)
    tool_calls: list[ToolCall] = field(default_factory=list, kw_only=True)
    # A call that was cut off, as by `max_tokens`. Its arguments are not whole.
    unfinished_call: ToolCall | None = field(default=None, kw_only=True)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn in OpenAI's shape, to append to `messages`."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        more = {"reasoning": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in more.items() if value}


@dataclass(frozen=True)
class Result(Sequence):
    """All of a request's sequences. The first one's fields are repeated here, since most requests have one."""

    request_id: int
    sequences: list[Sequence]
    context_logits: NDArray[np.float32] | None
    prompt_logprobs: list[TokenLogprob]
    summary: Summary


def join(deltas: list[Delta]) -> Result:
    """Join all the deltas of one request."""
    summary = deltas[-1].summary
    if summary is None:
        raise ValueError("The request has not ended: its last delta has no summary.")
    by_index = defaultdict(list)
    for delta in deltas:
        by_index[delta.index].append(delta)
    sequences = [_join_sequence(by_index[index]) for index in sorted(by_index)]
    return Result(
        **vars(sequences[0]),
        request_id=deltas[-1].request_id,
        sequences=sequences,
        context_logits=_join_rows(delta.context_logits for delta in deltas),
        prompt_logprobs=[entry for delta in deltas for entry in delta.prompt_logprobs],
        summary=summary,
    )


def with_empty_logits(result: Result, width: int) -> Result:
    """Give each sequence that has no generation logits an array without rows."""
    import numpy as np

    empty = np.empty((0, width), np.float32)
    sequences = [
        replace(sequence, generation_logits=empty) if sequence.generation_logits is None else sequence
        for sequence in result.sequences
    ]
    return replace(result, sequences=sequences, generation_logits=sequences[0].generation_logits)


def _join_sequence(deltas: list[Delta]) -> Sequence:
    ending = next((delta for delta in deltas if delta.finish_reason), deltas[-1])
    calls = defaultdict(list)
    for piece in (piece for delta in deltas for piece in delta.tool_calls):
        calls[piece.index].append(piece)
    return Sequence(
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        finish_reason=ending.finish_reason,
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        cumulative_logprob=ending.cumulative_logprob,
        score=ending.score,
        generation_logits=_join_rows(delta.generation_logits for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=[_join_call(pieces) for pieces in calls.values() if pieces[-1].complete],
        unfinished_call=next((_join_call(pieces) for pieces in calls.values() if not pieces[-1].complete), None),
    )


def _join_call(pieces: list[ToolCallDelta]) -> ToolCall:
    return ToolCall(pieces[0].id, pieces[0].name, "".join(piece.arguments for piece in pieces))


def _join_rows(pieces: Iterable[NDArray[np.float32] | None]) -> NDArray[np.float32] | None:
    present = [piece for piece in pieces if piece is not None]
    if not present:
        return None
    import numpy as np

    return np.concatenate(present)

"""Deltas as protobuf messages that stay under gRPC's default limit of 4 MiB."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from enginehouse.v1 import common_pb2, generation_pb2, runtime_pb2
from model_executors.protocol import Logprob
from runtime_service.chat.replies import join_calls
from runtime_service.requests.outputs import Delta, Extras, Logits
from service_core.rpc.messages import to_message

Response = TypeVar("Response", runtime_pb2.GenerateResponse, runtime_pb2.GenerateStreamResponse)

# A message is sent once it passes this size, and no piece is much larger.
_PIECE_BYTES = 1 << 20
MAX_ONCE_LOGITS_BYTES = 256 << 20
_PLAIN_TOKENS = 64
# Generous sizes on the wire.
_DELTA_BYTES = 32
_TOKEN_BYTES = 16
_ALTERNATIVE_BYTES = 8
_REASONS = {name.removeprefix("FINISH_REASON_").lower(): number for name, number in generation_pb2.FinishReason.items()}


def responses(deltas: list[Delta], kind: Callable[[], Response]) -> Iterator[Response]:
    response, size = kind(), 0
    for delta in deltas:
        for piece in (None,) if _is_plain(delta) else _pieces(delta):
            if piece is None:
                size += _add_plain(response, delta)
            else:
                response.deltas.append(piece)
                size += piece.ByteSize()
            if size > _PIECE_BYTES:
                yield response
                response, size = kind(), 0
    if response.deltas:
        yield response


def _is_plain(delta: Delta) -> bool:
    if delta.finish_reason or delta.summary or len(delta.token_ids) > _PLAIN_TOKENS:
        return False
    return not (extras := delta.extras) or not (
        extras.prompt_logprobs or extras.generation_logits or extras.context_logits
    )


def _add_plain(response: Response, delta: Delta) -> int:
    """Nearly every delta comes this way, which builds it in place and estimates its size."""
    added = response.deltas.add(
        request_id=delta.request_id, index=delta.index, token_ids=delta.token_ids, text=delta.text
    )
    if delta.reasoning:
        added.reasoning = delta.reasoning
    if delta.tool_calls:
        for call in join_calls(delta.tool_calls):
            if call.id or call.complete:
                added.tool_calls.add(**msgspec.structs.asdict(call))
            else:
                added.tool_calls.add(index=call.index, arguments=call.arguments)
    size = _DELTA_BYTES + _TOKEN_BYTES * len(delta.token_ids)
    for entry in delta.extras.logprobs if delta.extras else ():
        added.logprobs.add(
            token_id=entry.token_id, logprob=entry.logprob, top_ids=entry.top_ids, top_logprobs=entry.top_logprobs
        )
        size += _DELTA_BYTES + _ALTERNATIVE_BYTES * len(entry.top_ids)
    return size


def whole_sequences(deltas: list[Delta]) -> list[generation_pb2.Delta]:
    """For `GenerateOnce`, which cannot send pieces."""
    extras = [delta.extras or Extras() for delta in deltas]
    return [
        _last_piece(
            delta,
            each,
            0,
            prompt_logprobs=_logprobs(each.prompt_logprobs),
            context_logits=_joined_logits(each.context_logits),
            generation_logits=_joined_logits(each.generation_logits),
        )
        for delta, each in zip(deltas, extras, strict=True)
    ]


def _pieces(delta: Delta) -> Iterator[generation_pb2.Delta]:
    """What is bulky goes first, so that the finish reason and the summary come last."""
    extras = delta.extras or Extras()

    def piece(**fields: Any) -> generation_pb2.Delta:
        return generation_pb2.Delta(request_id=delta.request_id, index=delta.index, **fields)

    step = _entries_in_piece(extras.prompt_logprobs)
    for start in range(0, len(extras.prompt_logprobs), step):
        yield piece(prompt_logprobs=_logprobs(extras.prompt_logprobs[start : start + step]))
    for name in ("context_logits", "generation_logits"):
        for file in getattr(extras, name):
            rows = file.rows()
            step = max(_PIECE_BYTES // (rows.shape[1] * rows.itemsize), 1)
            for start in range(0, len(rows), step):
                yield piece(**{name: _tensor(rows[start : start + step])})
    start, step = 0, _entries_in_piece(extras.logprobs)
    while len(delta.token_ids) - start > step:
        span = slice(start, start + step)
        yield piece(token_ids=delta.token_ids[span], logprobs=_logprobs(extras.logprobs[span]))
        start += step
    yield _last_piece(delta, extras, start)


def _last_piece(delta: Delta, extras: Extras, start: int, **fields: Any) -> generation_pb2.Delta:
    return generation_pb2.Delta(
        request_id=delta.request_id,
        index=delta.index,
        token_ids=delta.token_ids[start:],
        text=delta.text,
        reasoning=delta.reasoning,
        tool_calls=[to_message(call, generation_pb2.ToolCallDelta) for call in join_calls(delta.tool_calls or ())],
        finish_reason=_REASONS[delta.finish_reason or "unspecified"],
        logprobs=_logprobs(extras.logprobs[start:]),
        cumulative_logprob=extras.cumulative_logprob,
        score=extras.score,
        summary=to_message(delta.summary, generation_pb2.Summary) if delta.summary else None,
        **fields,
    )


def _entries_in_piece(entries: Sequence[Logprob]) -> int:
    alternatives = len(entries[0].top_ids) if entries else 0
    return max(_PIECE_BYTES // (_DELTA_BYTES + _ALTERNATIVE_BYTES * alternatives), 1)


def _logprobs(entries: Sequence[Logprob]) -> list[generation_pb2.TokenLogprob]:
    return [
        generation_pb2.TokenLogprob(
            token_id=entry.token_id, logprob=entry.logprob, top_ids=entry.top_ids, top_logprobs=entry.top_logprobs
        )
        for entry in entries
    ]


def _joined_logits(files: list[Logits]) -> common_pb2.Tensor | None:
    # Copying each first closes its file before the next is opened.
    return _tensor(np.concatenate([np.array(file.rows()) for file in files])) if files else None


def _tensor(rows: NDArray[np.float32]) -> common_pb2.Tensor:
    return common_pb2.Tensor(dtype="float32", shape=rows.shape, data=rows.tobytes())

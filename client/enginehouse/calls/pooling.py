"""PoolingService. Options are the fields of each call's request, and of `TextOptions`."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import grpc

from enginehouse.calls.base import Connections
from enginehouse.chats import Messages, chat_fields
from enginehouse.decoding import decode_tensor
from enginehouse.encoding import Prompt, check_ordered
from enginehouse.errors import Error, invalid

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# More are sent in several calls. A character is seldom more than a token, so these keep within the runtime's limits.
_CALL_TEXTS = 2048
_CALL_SIZE = 1 << 22


class PoolingCalls(Connections):
    async def embed(self, /, model: str, texts: Iterable[Prompt], **options: Any) -> NDArray[np.float32]:
        """Return float32 [texts, width]. Each is a text, or token ids that are used as given."""
        answers = await self._pool("Embed", model, _listed("texts", texts), _inputs, options)
        return _joined([decode_tensor(answer.embeddings) for answer in answers])

    async def rerank(self, /, model: str, query: str, documents: Iterable[str], **options: Any) -> NDArray[np.float32]:
        """Return each document's score, in the order given. Higher is more relevant."""
        given = _listed("documents", documents)
        answers = await self._pool("Rerank", model, given, lambda own: {"query": query, "documents": own}, options)
        return _joined([list(answer.scores) for answer in answers])

    async def classify(
        self, /, model: str, texts: Iterable[Prompt | tuple[str, str] | Messages], **options: Any
    ) -> NDArray[np.float32]:
        """Return float32 logits [texts, labels]. Each is a text, a pair of texts, token ids, or a chat's messages."""
        answers = await self._pool("Classify", model, _listed("texts", texts), _inputs, options)
        return _joined([decode_tensor(answer.logits) for answer in answers])

    async def _pool(
        self,
        method: str,
        model: str,
        entries: list[Any],
        fields: Callable[[list[Any]], dict[str, Any]],
        options: Mapping[str, Any],
    ) -> list[Any]:
        answers, batches = [], list(_batches(entries))
        if batches[1:] and not options.get("session_id"):
            # So that a canary answers all of them, or none.
            options = {**options, "session_id": uuid.uuid4().hex}
        for batch in batches:
            answers.append(await self._runtime.call(method, **{**options, "model": model, **fields(batch)}))
            if len({(answer.summary.artifact, answer.summary.lora) for answer in (answers[0], answers[-1])}) > 1:
                message = "The model or its adapter changed between two batches of the texts. Call again."
                raise Error(grpc.StatusCode.ABORTED, "MODEL_CHANGED", message)
        return answers


def _listed(name: str, entries: Iterable[Any]) -> list[Any]:
    check_ordered(name, entries)
    if not isinstance(entries, Iterable):
        raise invalid("INVALID_OPTION", f"`{name}` takes a list, not {entries!r:.80}.")
    return [each.tolist() if hasattr(each, "tolist") else each for each in entries]


def _batches(entries: list[Any]) -> Iterator[list[Any]]:
    """At least one, so that the runtime says what is wrong with none."""
    batch: list[Any] = []
    size = 0
    for entry in entries:
        if batch and (len(batch) == _CALL_TEXTS or size + _size(entry) > _CALL_SIZE):
            yield batch
            batch, size = [], 0
        batch.append(entry)
        size += _size(entry)
    yield batch


def _size(entry: Any) -> int:
    """In characters or ids."""
    if isinstance(entry, Mapping):
        return sum(map(_size, entry.values()))
    if isinstance(entry, list | tuple) and _kind(entry) != "token_ids":
        return sum(map(_size, entry))
    return len(entry) if isinstance(entry, str | list | tuple) else 1


def _kind(entry: Any) -> str:
    if not isinstance(entry, list | tuple):
        return "texts"
    first = entry[0] if entry else 0
    return "chats" if isinstance(first, Mapping) else "pairs" if isinstance(first, str) else "token_ids"


def _inputs(entries: list[Any]) -> dict[str, Any]:
    kind, *others = {_kind(entry) for entry in entries} or {"texts"}
    if others or (kind == "pairs" and any(len(entry) != 2 for entry in entries)):
        raise invalid("INVALID_PROMPT", "Give all texts in one form: texts, pairs of two texts, token ids or chats.")
    if kind == "pairs":
        return {"texts": [first for first, _ in entries], "second_texts": [second for _, second in entries]}
    return {kind: [chat_fields({"messages": entry}) for entry in entries] if kind == "chats" else entries}


def _joined(parts: list[Any]) -> NDArray[np.float32]:
    import numpy as np

    return np.concatenate(parts, dtype=np.float32)

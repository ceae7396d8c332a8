"""Deltas in the shapes that OpenAI's clients read."""

import itertools
import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from model_executors.protocol import Logprob
from model_formats.text.tokenizer import Tokenizer
from runtime_service.api.openai.bodies import Call, ChatBody
from runtime_service.api.openai.chats import write_message
from runtime_service.api.openai.offsets import Cursor, Echo, Spelling
from runtime_service.api.transcripts import Transcript
from runtime_service.requests.inputs import Request
from runtime_service.requests.outputs import Delta
from runtime_service.requests.sequence import reading_of

Json = dict[str, Any]

_FINISH_REASONS = {None: None, "end": "stop", "stop": "stop", "tool_calls": "tool_calls"}
# JSON has no minus infinity.
_LEAST_LOGPROB = -9999.0


def event(value: Json) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


def _encoded(value: Any) -> msgspec.Raw:
    """A large answer is encoded in pieces, since the encoder holds the GIL, and JSON is smaller than its objects."""
    return msgspec.Raw(msgspec.json.encode(value))


class Answer:
    """Makes the whole answer, or its chunks one after another."""

    def __init__(self, call: Call, requests: Sequence[Request], tokenizer: Tokenizer, echoed: Sequence[Echo]) -> None:
        """`echoed` has each prompt if they are to be repeated, and is otherwise empty."""
        self.transcript = Transcript()
        self._chat = isinstance(call.body, ChatBody)
        self._call = call
        self._requests = requests
        self._tokenizer = tokenizer
        self._spelling = Spelling(tokenizer)
        self._echoed = echoed
        self._echo_cost = call.options.n * sum(len(echo.token_ids) for echo in echoed) // 8
        self._begun: set[int] = set()
        self._cursors: dict[int, Cursor] = {}
        self.id = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._created = int(time.time())

    def whole(self) -> bytes:
        sequences = [each for row in range(len(self._requests)) for each in self.transcript.sequences(row)]
        choices = [_encoded(self._choice(each)) for each in sequences]
        return msgspec.json.encode(self._envelope(choices) | {"usage": self._usage()})

    def chunks(self, batch: Iterable[Delta]) -> bytes:
        news = [delta for delta in batch if delta.token_ids or delta.text or delta.finish_reason]
        usage = {"usage": None} if self._call.body.wants_usage else {}
        return b"".join(event(self._envelope([self._choice(delta)]) | usage) for delta in news)

    def last_chunks(self) -> bytes:
        usage = event(self._envelope([]) | {"usage": self._usage()}) if self._call.body.wants_usage else b""
        return usage + b"data: [DONE]\n\n"

    def cost(self, batch: Iterable[Delta] | None = None) -> int:
        """That of `chunks`, or without a batch that of `whole`."""
        own = self.transcript.cost if batch is None else sum(delta.cost for delta in batch)
        # Each of a prompt's sequences repeats it.
        return own * self._call.options.n + self._echo_cost if self._echoed else own

    def _envelope(self, choices: list[Any]) -> Json:
        kind = "chat.completion" + ".chunk" * self._call.body.stream if self._chat else "text_completion"
        return {
            "id": self.id,
            "object": kind,
            "created": self._created,
            "model": self._call.body.model,
            "choices": choices,
        }

    def _usage(self) -> Json:
        summaries = self.transcript.summaries.values()
        prompt = sum(summary.prompt_tokens for summary in summaries)
        completion = 0 if self._call.only_scores else sum(summary.output_tokens for summary in summaries)
        reasoning = sum(summary.reasoning_tokens for summary in summaries)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(summary.cached_tokens for summary in summaries)},
        } | ({"completion_tokens_details": {"reasoning_tokens": reasoning}} if reasoning else {})

    def _choice(self, delta: Delta) -> Json:
        options = self._requests[delta.request_id].options
        if self._call.only_scores:
            delta = Delta(delta.request_id, delta.index, [], finish_reason="length")
        index = delta.request_id * options.n + delta.index
        entries = delta.extras.logprobs if delta.extras else []
        choice: Json = {
            "index": index,
            "finish_reason": _FINISH_REASONS.get(delta.finish_reason, "length"),
            "logprobs": None,
        }
        if delta.finish_reason == "deadline":
            # OpenAI's clients accept no further finish reason.
            choice["stop_reason"] = "deadline"
        if not self._chat:
            if options.logprobs is not None:
                choice["logprobs"] = self._completion_logprobs(index, delta, entries)
            return choice | {"text": (self._echoed[delta.request_id].text if self._echoed else "") + delta.text}
        if options.logprobs is not None:
            choice["logprobs"] = {"content": [_encoded(self._chat_logprob(entry)) for entry in entries]}
        role = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        return choice | {
            "delta" if self._call.body.stream else "message": role | write_message(delta, self._call.body.stream)
        }

    def _chat_logprob(self, entry: Logprob) -> Json:
        alternatives = itertools.starmap(self._token, zip(entry.top_ids, entry.top_logprobs, strict=True))
        return self._token(entry.token_id, entry.logprob) | {"top_logprobs": list(alternatives)}

    def _token(self, token_id: int, logprob: float) -> Json:
        text = self._spelling.token(token_id)
        data = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": data}

    def _completion_logprobs(self, index: int, delta: Delta, entries: list[Logprob]) -> Json:
        """Nothing predicts an echoed prompt's first token, so its values are null."""
        row, offsets = delta.request_id, self._offsets(index, delta, entries)
        first = self._echoed[row].token_ids[:1] if self._echoed else []
        if first and (extras := self.transcript.sequences(row)[0].extras):
            entries = extras.prompt_logprobs + entries
        tokens = [self._spelling.token(token_id) for token_id in (*first, *(entry.token_id for entry in entries))]
        return {
            "tokens": tokens,
            "text_offset": offsets,
            "token_logprobs": [*[None] * len(first), *(max(entry.logprob, _LEAST_LOGPROB) for entry in entries)],
            "top_logprobs": [*[None] * len(first), *(_encoded(self._alternatives(entry)) for entry in entries)],
        }

    def _offsets(self, index: int, delta: Delta, entries: list[Logprob]) -> list[int]:
        row = delta.request_id
        if index not in self._cursors:
            self._cursors[index] = Cursor(reading_of(self._tokenizer, self._requests[row]).detokenizer())
        offsets = self._cursors[index].advance(entry.token_id for entry in entries)
        if delta.finish_reason == "stop":
            # The tokens of a stop string are listed, but its text is cut off.
            offsets = [min(offset, len(self.transcript.so_far(delta).text)) for offset in offsets]
        if not self._echoed:
            return offsets
        echo = self._echoed[row]
        return [*echo.offsets, *(len(echo.text) + offset for offset in offsets)]

    def _alternatives(self, entry: Logprob) -> dict[str, float]:
        """The chosen token is always among them. Of tokens that read alike, the likeliest counts."""
        found: dict[str, float] = {}
        for token_id, logprob in zip(
            [*entry.top_ids, entry.token_id], [*entry.top_logprobs, entry.logprob], strict=True
        ):
            found.setdefault(self._spelling.token(token_id), max(logprob, _LEAST_LOGPROB))
        return found

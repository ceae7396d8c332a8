"""Deltas in the shapes that OpenAI's clients read."""

import itertools
import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from model_executors.protocol import Logprob
from runtime_service.api.http.calls import Call, Json, event
from runtime_service.api.openai.bodies import ChatBody, ChoicesBody
from runtime_service.api.openai.chats import write_message
from runtime_service.api.openai.offsets import LEAST_LOGPROB, Cursor, Echo, Spelling
from runtime_service.api.transcripts import Transcript
from runtime_service.api.vllm.prompts import prompt_fields
from runtime_service.models.instance import ModelInstance
from runtime_service.requests.costs import AnswerLimit
from runtime_service.requests.inputs import Request
from runtime_service.requests.outputs import Delta
from runtime_service.requests.sequence import reading_of

_FINISH_REASONS = {None: None, "end": "stop", "stop": "stop", "tool_calls": "tool_calls"}


def _encoded(value: Any) -> msgspec.Raw:
    """A large answer is encoded in pieces, since the encoder holds the GIL, and JSON is smaller than its objects."""
    return msgspec.Raw(msgspec.json.encode(value))


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class Answer:
    """Makes the whole answer, or its chunks one after another."""

    def __init__(
        self,
        call: Call,
        requests: Sequence[Request],
        instance: ModelInstance,
        echoed: Sequence[Echo],
        limit: AnswerLimit,
    ) -> None:
        """`echoed` has each prompt if they are to be repeated, and is otherwise empty."""
        assert isinstance(call.body, ChoicesBody)
        self.transcript = Transcript(keeps_prompts=call.body.return_token_ids)
        self._body = call.body
        self._limit = limit
        self._prompts: dict[int, Json] = {}
        self._chat = isinstance(call.body, ChatBody)
        self._call = call
        self._requests = requests
        self._instance = instance
        self._spelling = Spelling(instance.tokenizer)
        self._echoed = echoed
        self._echo_cost = call.options.n * sum(len(echo.token_ids) for echo in echoed) // 8
        self._begun: set[int] = set()
        self._cursors: dict[int, Cursor] = {}
        self.id = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._created = int(time.time())

    def whole(self) -> bytes:
        sequences = [each for row in range(len(self._requests)) for each in self.transcript.sequences(row)]
        choices = [_encoded(self._choice(each)) for each in sequences]
        answer = self._envelope(choices) | {"usage": self._usage()} | (self._prompt(0) if self._chat else {})
        warnings = self.transcript.summaries[0].warnings
        return msgspec.json.encode(answer | ({"warnings": warnings} if warnings else {}))

    def chunks(self, batch: Iterable[Delta]) -> bytes:
        return b"".join(self._chunk(delta) for delta in batch if delta.token_ids or delta.text or delta.finish_reason)

    def last_chunks(self) -> bytes:
        usage = event(self._envelope([]) | {"usage": self._usage()}) if self._body.wants_usage else b""
        return usage + b"data: [DONE]\n\n"

    def failure(self, body: Json) -> bytes:
        return event(body)

    def cost(self, batch: Iterable[Delta] | None = None) -> int:
        own = self.transcript.cost if batch is None else sum(delta.cost for delta in batch)
        # Each of a prompt's sequences repeats it.
        own += sum(map(len, self.transcript.prompts.values())) // 32 if len(self._prompts) < len(self._requests) else 0
        return own * self._call.options.n + self._echo_cost if self._echoed else own

    def _chunk(self, delta: Delta) -> bytes:
        more = self._prompt(0) if self._chat and not self._begun else {}
        if self._body.wants_usage:
            more = more | {
                "usage": self._usage_so_far(delta) if self._body.stream_options.continuous_usage_stats else None
            }
        return event(self._envelope([self._choice(delta)]) | more)

    def _prompt(self, row: int) -> Json:
        """Encoded once. Each further sequence that repeats it counts against the answer's limit."""
        if row in self._prompts:
            self._limit.reserve(sum(map(len, self._prompts[row].values())))
        else:
            fields = prompt_fields(self.transcript, row, self._body.prompt_logprobs, self._spelling)
            self._prompts[row] = {name: _encoded(value) for name, value in fields.items()}
        return self._prompts[row]

    def _usage_so_far(self, delta: Delta) -> Json:
        """Of one choice, as vLLM counts it."""
        prompt = self.transcript.summaries[delta.request_id].prompt_tokens
        return _counts(prompt, 0 if self._call.only_scores else len(self.transcript.so_far(delta).token_ids))

    def _envelope(self, choices: list[Any]) -> Json:
        kind = "chat.completion" + ".chunk" * self._body.stream if self._chat else "text_completion"
        return {
            "id": self.id,
            "object": kind,
            "created": self._created,
            "model": self._body.model,
            "choices": choices,
        }

    def _usage(self) -> Json:
        summaries = self.transcript.summaries.values()
        prompt = sum(summary.prompt_tokens for summary in summaries)
        completion = 0 if self._call.only_scores else sum(summary.output_tokens for summary in summaries)
        reasoning = sum(summary.reasoning_tokens for summary in summaries)
        return {
            **_counts(prompt, completion),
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
        elif delta.stop_string:
            choice["stop_reason"] = delta.stop_string
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        first = index not in self._begun
        self._begun.add(index)
        if not self._chat:
            choice |= self._prompt(delta.request_id) if first else {}
            if options.logprobs is not None:
                choice["logprobs"] = self._completion_logprobs(index, delta, entries)
            return choice | {"text": (self._echoed[delta.request_id].text if self._echoed else "") + delta.text}
        if options.logprobs is not None:
            choice["logprobs"] = {"content": [_encoded(self._chat_logprob(entry)) for entry in entries]}
        role = {"role": "assistant"} if first else {}
        return choice | {"delta" if self._body.stream else "message": role | write_message(delta, self._body.stream)}

    def _chat_logprob(self, entry: Logprob) -> Json:
        alternatives = itertools.starmap(self._token, zip(entry.top_ids, entry.top_logprobs, strict=True))
        return self._token(entry.token_id, entry.logprob) | {"top_logprobs": list(alternatives)}

    def _token(self, token_id: int, logprob: float) -> Json:
        text = self._spelling.token(token_id)
        data = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": max(logprob, LEAST_LOGPROB), "bytes": data}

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
            "token_logprobs": [*[None] * len(first), *(max(entry.logprob, LEAST_LOGPROB) for entry in entries)],
            "top_logprobs": [*[None] * len(first), *(_encoded(self._alternatives(entry)) for entry in entries)],
        }

    def _offsets(self, index: int, delta: Delta, entries: list[Logprob]) -> list[int]:
        row = delta.request_id
        if index not in self._cursors:
            self._cursors[index] = Cursor(reading_of(self._instance, self._requests[row]).detokenizer())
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
        count = self._call.options.logprobs
        for token_id, logprob in zip(
            [*entry.top_ids[:count], entry.token_id], [*entry.top_logprobs[:count], entry.logprob], strict=True
        ):
            found.setdefault(self._spelling.token(token_id), max(logprob, LEAST_LOGPROB))
        return found

"""A reply, or a failure, in the shapes that Anthropic's clients read."""

from collections.abc import Iterator

import msgspec

from runtime_service.api.http.blocks import Block, BlockWriter
from runtime_service.api.http.calls import Json
from runtime_service.api.http.signatures import signature_of
from service_core.failure import Failure

_STOP_REASONS = {"end": "end_turn", "stop": "stop_sequence", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def anthropic_error(failure: Failure, status: int, call_id: str) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    error = {"type": kind, "message": failure.message, "code": failure.reason}
    return {"type": "error", "error": error, "request_id": call_id}


class MessageWriter(BlockWriter):
    def __init__(self, model: str, omits_reasoning: bool = False) -> None:
        super().__init__()
        self._model = model
        self._omitted = "reasoning" if omits_reasoning else None

    def final(self) -> Json:
        return self._message(list(map(self._finished, self.blocks))) | self._ending()

    def begin(self) -> Iterator[Json]:
        message = self._message([]) | {"stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": message | {"usage": self._usage() | {"output_tokens": 0}}}

    def open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}

    def add(self, block: Block, piece: str) -> Json:
        kind, name = _DELTAS[block.kind]
        # An empty piece still shows that the reply goes on.
        return _delta(block, {"type": kind, name: "" if block.kind == self._omitted else piece})

    def close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": self._finished(block)["signature"]})
        yield {"type": "content_block_stop", "index": block.index}

    def end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, body: Json) -> bytes:
        return self.encode([body])

    def _finished(self, block: Block) -> Json:
        shown, hidden = ("", block.text) if block.kind == self._omitted else (block.text, "")
        return _content(block, shown) | ({"signature": signature_of(hidden)} if block.kind == "reasoning" else {})

    def _message(self, content: list[Json]) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self._model}
        return head | {"content": content, "usage": self._usage()}

    def _ending(self) -> Json:
        reason = _STOP_REASONS.get(self.reply.finish_reason or "", "max_tokens")
        return {"stop_reason": reason, "stop_sequence": self.reply.stop_string or None}

    def _usage(self) -> Json:
        """Here `input_tokens` leaves out those that were cached."""
        summary = self.summary
        return {
            "input_tokens": summary.prompt_tokens - summary.cached_tokens,
            "cache_read_input_tokens": summary.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": summary.output_tokens,
        }


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block, text: str) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": msgspec.Raw(text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}

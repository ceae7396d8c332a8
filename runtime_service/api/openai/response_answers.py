"""A reply as the items and events of OpenAI's responses."""

import itertools
import time
from collections.abc import Iterable, Iterator

from runtime_service.api.http.blocks import Block, BlockWriter
from runtime_service.api.http.calls import Json
from runtime_service.api.http.signatures import signature_of
from runtime_service.api.openai.response_bodies import ResponsesBody
from runtime_service.requests.options import Options

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
# A response repeats these of its request.
_REPEATED = ("model", "instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning", "metadata")


class ResponseWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, options: Options) -> None:
        super().__init__()
        self._numbers = itertools.count()
        self._namespaced = body.namespaced
        self._head: Json = {name: getattr(body, name) for name in _REPEATED} | {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": int(time.time()),
            "max_output_tokens": options.max_tokens,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "store": False,
            "truncation": "disabled",
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }

    def final(self) -> Json:
        summary = self.summary
        usage = {
            "input_tokens": summary.prompt_tokens,
            "input_tokens_details": {"cached_tokens": summary.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": summary.output_tokens,
            "output_tokens_details": {"reasoning_tokens": summary.reasoning_tokens},
            "total_tokens": summary.prompt_tokens + summary.output_tokens,
        }
        return self._head | {
            "status": "incomplete" if self._cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._cut_off else None,
            "output": list(map(self._finished, self.blocks)),
            "usage": usage,
        }

    def begin(self) -> Iterator[Json]:
        for stage in ("created", "in_progress"):
            yield {"type": f"response.{stage}", "response": self._head}

    def open(self, block: Block) -> Iterator[Json]:
        item = _item(block, "in_progress") | self._names(block)
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield _about(block, "content_part.added") | {"part": _part(block, "")}

    def add(self, block: Block, piece: str) -> Json:
        return _words(block, "delta") | {"delta": piece}

    def close(self, block: Block) -> Iterator[Json]:
        if block.kind != "call":
            yield _words(block, "done") | {"text": block.text}
            yield _about(block, "content_part.done") | {"part": _part(block, block.text)}
        elif block.complete:
            yield _words(block, "done") | {"name": block.name, "arguments": block.text} | self._names(block)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._finished(block)}

    def end(self) -> Iterator[Json]:
        response = self.final()
        yield {"type": f"response.{response['status']}", "response": response}

    def failure(self, body: Json) -> bytes:
        """Clients raise on the first of these for its `error`, or look for the second."""
        error = {"code": body["error"]["code"], "message": body["error"]["message"]}
        failed = {"type": "response.failed", "response": self._head | {"status": "failed", "error": error}}
        return self.encode([{"type": "error", **error, "param": None, **body}, failed])

    def encode(self, events: Iterable[Json]) -> bytes:
        return super().encode(each | {"sequence_number": next(self._numbers)} for each in events)

    @property
    def _cut_off(self) -> bool:
        return self.reply.finish_reason not in ("end", "stop", "tool_calls")

    def _finished(self, block: Block) -> Json:
        reply = self.reply
        # A text that the reply ends in may have had more to come.
        last = block.kind == ("text" if reply.text else "reasoning") and not reply.tool_calls
        unfinished = not block.complete or (last and bool(reply.finish_reason) and self._cut_off)
        return _item(block, "incomplete" if unfinished else "completed") | self._names(block)

    def _names(self, block: Block) -> Json:
        return self._namespaced.get(block.name, {})


def _item(block: Block, status: str) -> Json:
    head, begun = {"id": _id(block), "status": status}, status != "in_progress"
    if block.kind == "call":
        arguments = block.text if begun else ""
        return head | {"type": "function_call", "call_id": block.call_id, "name": block.name, "arguments": arguments}
    own: Json = (
        {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
    )
    if block.kind == "reasoning" and begun:
        own["encrypted_content"] = signature_of(block.text)
    return head | own | {"content": [_part(block, block.text)] if begun else []}


def _part(block: Block, text: str) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": _EVENTS[block.kind], "text": text, **more}


def _words(block: Block, stage: str) -> Json:
    return _about(block, f"{_EVENTS[block.kind]}.{stage}") | ({"logprobs": []} if block.kind == "text" else {})


def _about(block: Block, kind: str) -> Json:
    place = {"item_id": _id(block), "output_index": block.index}
    return {"type": f"response.{kind}", **place} | ({} if block.kind == "call" else {"content_index": 0})


def _id(block: Block) -> str:
    return f"{_PREFIXES[block.kind]}_{block.id}"

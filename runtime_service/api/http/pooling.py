"""`/v1/embeddings` as OpenAI has it, and `/v1/rerank` as Cohere, Jina and vLLM have it."""

import base64
import uuid
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from runtime_service.api.http.calls import Json, put
from runtime_service.api.http.fields import Closed, invalid, read_fields, typed
from runtime_service.api.pooling import TextOptions, pooled_request, rerank_fields
from runtime_service.requests.inputs import Dimensions, Name, Request
from runtime_service.requests.outputs import Summary
from service_core.errors import InvalidArgument
from service_core.rpc.limits import MAX_TEXT_CHARACTERS, MAX_TEXTS, too_many

B = TypeVar("B", bound="PooledBody")


class PooledBody(TextOptions, frozen=True, kw_only=True):
    model: Name = ""

    def request(self, model: str, adapter: dict[str, str]) -> Request:
        if adapter.keys() - {"lora"} or (adapter and self.lora):
            raise invalid("model may name one LoRA adapter, and lora cannot then be given too.")
        return pooled_request(model, msgspec.structs.replace(self, **adapter), self._fields())

    def answer(self, model: str, values: NDArray[np.float32], summary: Summary) -> bytes:
        usage = {"prompt_tokens": summary.prompt_tokens, "total_tokens": summary.prompt_tokens}
        answer = {**self._results(values), "model": self.model or model, "usage": usage}
        return msgspec.json.encode(answer | ({"warnings": summary.warnings} if summary.warnings else {}))

    def _fields(self) -> Json:
        raise TypeError("A body says what its texts are")

    def _results(self, values: NDArray[np.float32]) -> Json:
        raise TypeError("A body says how it is answered")


class EmbeddingsBody(PooledBody, frozen=True, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Dimensions | None = None
    normalize: bool = False

    def _fields(self) -> Json:
        entries: list[Any] = [self.input] if isinstance(self.input, str) else self.input
        if len(kinds := set(map(type, entries))) > 1:
            raise invalid("input takes texts or token ids, and not both.")
        entries = [entries] if kinds == {int} else entries
        if len(entries) > MAX_TEXTS:
            raise too_many("input", len(entries), "entries", MAX_TEXTS)
        given = {"texts": _few("input", entries)} if kinds == {str} else {"token_ids": [{"ids": e} for e in entries]}
        return {"task": "embed", "dimensions": self.dimensions, "normalize": self.normalize, **given}

    def _results(self, values: NDArray[np.float32]) -> Json:
        # Row by row, so that other threads get their turns.
        rows = (
            base64.b64encode(row.tobytes()).decode() if self.encoding_format == "base64" else _json(row)
            for row in values
        )
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        return {"object": "list", "data": data}


class _Document(Closed):
    text: str


class RerankBody(PooledBody, frozen=True, kw_only=True):
    query: str
    documents: Annotated[list[str | _Document], Meta(max_length=MAX_TEXTS)]
    # 0 is vLLM's way to ask for all.
    top_n: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    return_documents: bool = True

    @property
    def _texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def _fields(self) -> Json:
        return rerank_fields(self.query, _few("documents", self._texts))

    def _results(self, values: NDArray[np.float32]) -> Json:
        texts, scores = self._texts, values[:, 0].tolist()
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        results: list[Json] = [{"index": index, "relevance_score": scores[index]} for index in best]
        for result in results if self.return_documents else ():
            result["document"] = {"text": texts[result["index"]]}
        return {"id": f"rerank-{uuid.uuid4().hex}", "results": results}


def read_pooled(data: bytes, kind: type[B]) -> B:
    fields = read_fields(data, {*kind.__struct_fields__, "truncate_prompt_tokens"})
    if (length := fields.pop("truncate_prompt_tokens", None)) not in (None, -1):
        raise InvalidArgument("UNSUPPORTED_FIELD", "`truncate_prompt_tokens` can only be -1 here, the model's length.")
    put(fields, "truncate", True if length else None, "truncate_prompt_tokens")
    # That takes nulls out, and one among the texts would shift the indexes of the others.
    given = msgspec.json.decode(data)
    return typed(fields | {name: given[name] for name in fields.keys() & {"input", "documents"}}, kind)


def _few(name: str, texts: list[str]) -> list[str]:
    if (characters := sum(map(len, texts))) > MAX_TEXT_CHARACTERS:
        raise too_many(name, characters, "characters", MAX_TEXT_CHARACTERS)
    return texts


def _json(row: NDArray[np.float32]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(row.tolist()))

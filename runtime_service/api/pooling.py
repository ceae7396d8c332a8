"""What gRPC and HTTP share of embedding, reranking and classifying: one request for all of a call's texts."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from model_executors.options import Word
from runtime_service.requests.admission import Admission
from runtime_service.requests.inputs import Name, Request, Texts
from runtime_service.requests.options import Options
from runtime_service.requests.outputs import Summary
from runtime_service.requests.session import generate
from service_core.errors import DeadlineExceeded, InvalidArgument
from service_core.options.validation import checked


class TextOptions(msgspec.Struct, frozen=True, kw_only=True):
    prompt_name: Name | None = None
    prompt: Name | None = None
    truncate: bool = True
    lora: Name = ""
    priority: Annotated[int, Meta(ge=-1000, le=1000)] = 0
    deadline_seconds: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    cache_salt: Word | None = None
    session_id: Name = ""


def pooled_request(model: str, options: TextOptions, fields: Mapping[str, Any]) -> Request:
    """`fields` are those of `Texts` that are no options."""
    own = {"prompt_name": options.prompt_name, "prompt": options.prompt, "truncate": options.truncate}
    running = Options(
        priority=options.priority, deadline_seconds=options.deadline_seconds, cache_salt=options.cache_salt
    )
    texts = checked({**fields, **own}, Texts)
    return Request(model=model, texts=texts, lora=options.lora, options=running, session_id=options.session_id)


def rerank_fields(query: str, documents: list[str]) -> dict[str, Any]:
    if not query:
        raise InvalidArgument("PROMPT_EMPTY", "The query is empty.")
    return {"task": "rerank", "texts": [query] * len(documents), "second_texts": documents}


async def pool(admission: Admission, request: Request, call_id: str) -> tuple[NDArray[np.float32], Summary]:
    """One row for each text."""
    assert request.texts
    (answer,), summary = await generate(admission, request, call_id, admission.answer_limit())
    if answer.extras is None or answer.extras.pooled is None:
        raise DeadlineExceeded("DEADLINE_EXCEEDED", "deadline_seconds passed before all texts were read.")
    return np.frombuffer(answer.extras.pooled, np.float32).reshape(request.texts.count, -1), summary

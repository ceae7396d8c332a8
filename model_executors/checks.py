"""Refuses, by field name, a request that an executor cannot honour."""

import functools
from collections.abc import Iterator

import msgspec

from model_executors.protocol import Capabilities, Request
from service_core.errors import Unimplemented, refuse_all

# Where a field of the executor's structs is not the one that the caller set.
_CALLERS_NAMES = {
    "bad_sequences": "bad_words or bad_sequences",
    "forced_last_id": "the model's forced last token (ignore_eos turns it off)",
    "reply": "tools or max_reasoning_tokens",
    "prompt_table": "prompt_table or prompt_embeddings",
}


@functools.cache
def _unclaimed(kind: type[msgspec.Struct], claimed: frozenset[str]) -> list[tuple[str, object]]:
    fields = msgspec.structs.fields(kind)
    return [(field.name, field.default) for field in fields if not field.required and field.name not in claimed]


def check_request(request: Request, capabilities: Capabilities, backend: str) -> None:
    lacking = [
        _CALLERS_NAMES.get(name, name)
        for struct in (request, request.decoding)
        for name, default in _unclaimed(type(struct), capabilities.fields)
        if getattr(struct, name) != default
    ]
    if lacking:
        raise Unimplemented(
            "OPTION_UNSUPPORTED",
            f"As this model is built and loaded, the {backend} backend cannot honour {', '.join(sorted(lacking))}. "
            "An unset field takes the model's default, which GetModel shows.",
        )
    refuse_all("LIMIT_EXCEEDED", "The request passes the model's limits", list(_excesses(request, capabilities)))


def _excesses(request: Request, capabilities: Capabilities) -> Iterator[str]:
    decoding, limits = request.decoding, capabilities.limits
    if decoding.beam_width > limits.max_beam_width:
        yield (
            f"beam_width is {decoding.beam_width}, above max_beam_width {limits.max_beam_width} "
            "(build the artifact with a higher one)"
        )
    if decoding.n > limits.max_batch_size:
        yield f"n is {decoding.n}, above max_batch_size {limits.max_batch_size}"
    for name, count in (("logprobs", decoding.logprobs), ("prompt_logprobs", decoding.prompt_logprobs)):
        if count and count > capabilities.max_top_logprobs:
            yield f"{name} is {count}, above {capabilities.max_top_logprobs}"
    for name in decoding.logits_processors:
        if name not in capabilities.logits_processors:
            installed = ", ".join(sorted(capabilities.logits_processors)) or "none"
            yield f"logits_processors names {name[:100]!r}, which is not installed (installed: {installed})"

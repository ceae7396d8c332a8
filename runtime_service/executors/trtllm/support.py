"""Which options TensorRT-LLM computes as the contract says, alone and in combination."""

import math
from collections.abc import Iterator

from runtime_service.executors.protocol import Decoding, Request
from runtime_service.executors.trtllm.plan import Plan
from service_core.engine_config import Engines
from service_core.errors import InvalidArgument, Unimplemented, refuse_all

MAX_TOP_LOGPROBS = 20
MAX_TOP_K = 1024
# The library reserves pinned memory for the logits of all of `max_tokens` as a request starts.
_LOGITS_BYTES = 4 << 30

_EVERYWHERE = {"id", "prompt", "decoding", "max_tokens", "end_ids", "pad_id", "stop_sequences", "seed", "n"}
# These have no effect on one greedy sequence, though a model's defaults may set them.
_EVERYWHERE |= {"priority", "deadline_seconds", "draft_tokens", "length_penalty", "early_stopping"}
_NOWHERE = {"encoder_output", "beam_diversity_rate", "beam_widths"}


def supported_fields(engines: Engines, plan: Plan) -> frozenset[str]:
    if engines.decoder.speculation:
        return frozenset(_EVERYWHERE)
    conditions = {
        "source": engines.encoder,
        "lora": plan.limits.max_lora_rank,
        "prompt_table": plan.limits.max_virtual_tokens,
        "context_logits": plan.context_logits,
        "prompt_logprobs": plan.context_logits,
        "generation_logits": plan.generation_logits,
    }
    fields = {*Request.__struct_fields__, *Decoding.__struct_fields__} - _NOWHERE
    return frozenset(name for name in fields if conditions.get(name, True))


def changes_logits(decoding: Decoding) -> bool:
    """If so, the library's own log probabilities are not the model's."""
    return bool(
        decoding.temperature not in (0, 1)
        or decoding.repetition_penalty != 1
        or decoding.min_tokens
        or decoding.min_p
        or decoding.presence_penalty
        or decoding.frequency_penalty
        or decoding.no_repeat_ngram_size
        or decoding.bad_sequences
        or decoding.logit_bias
        or needs_shaping(decoding)
    )


def needs_shaping(decoding: Decoding) -> bool:
    """Whether the request has options that the library lacks, which a callback then applies."""
    return bool(
        decoding.logits_processors
        or is_guided(decoding)
        or decoding.forced_first_id is not None
        or decoding.forced_last_id is not None
        or (decoding.min_tokens and len(decoding.end_ids) > 1)
        or penalises_beams(decoding)
    )


def penalises_beams(decoding: Decoding) -> bool:
    """In beam search this penalty is meant for log probabilities, and the library would apply it to logits."""
    return decoding.beam_width > 1 and decoding.repetition_penalty != 1


def is_guided(decoding: Decoding) -> bool:
    return decoding.json_schema is not None or decoding.regex is not None or bool(decoding.choices)


def needs_logits(decoding: Decoding) -> bool:
    if decoding.logprobs is None:
        return decoding.generation_logits
    return decoding.generation_logits or decoding.logprobs > 0 or changes_logits(decoding)


def check_request(request: Request, engines: Engines, plan: Plan) -> None:
    """Refuse what the library would cut, ignore, compute otherwise, or fail the whole batch on."""
    refuse_all("INVALID_REQUEST", "The request cannot run", list(_misfits(request, engines, plan)))
    vocab_size = engines.decoder.model.vocab_size
    gaps = _beam_gaps(request, plan) if request.decoding.beam_width > 1 else _gaps(request, plan, vocab_size)
    if found := [gap for gap, applies in (gaps | _ban_gaps(request)).items() if applies]:
        raise Unimplemented(
            "UNSUPPORTED_COMBINATION", f"The trtllm backend cannot do this (native can): {'; '.join(found)}."
        )


def check_room(request: Request, page_size: int, pages: int) -> None:
    """The library would wait for ever to schedule beams that its cache cannot hold, and all others behind them."""
    decoding = request.decoding
    shared, rest = divmod(_length(request), page_size)
    needed = shared + decoding.beam_width * math.ceil((rest + decoding.max_tokens) / page_size)
    if needed > pages:
        raise InvalidArgument(
            "LIMIT_EXCEEDED",
            f"The request can grow to {needed * page_size} tokens, but the KV cache holds {pages * page_size}. "
            "Lower max_tokens or beam_width, or load a larger cache.",
        )


def _length(request: Request) -> int:
    return len(request.prompt) + (request.prompt_table.count if request.prompt_table else 0)


def _misfits(request: Request, engines: Engines, plan: Plan) -> Iterator[str]:
    limits, decoding, length = plan.limits, request.decoding, _length(request)
    for name, tokens, engine in (
        ("prompt", request.prompt, engines.decoder),
        ("source", request.source, engines.encoder),
    ):
        if engine and not (tokens and min(tokens) >= 0 and max(tokens) < engine.model.vocab_size):
            yield f"{name} needs at least one token, each from 0 to {engine.model.vocab_size - 1}"
    if length > plan.longest_prompt:
        name = "decoder_prefix" if engines.encoder else "prompt"
        yield f"{name} comes to {length} tokens, and the engine takes {plan.longest_prompt}"
    if len(request.source or ()) > limits.max_input_len:
        yield f"source has {len(request.source or ())} tokens, and the engine takes {limits.max_input_len}"
    if length + decoding.max_tokens > limits.max_seq_len:
        yield f"max_tokens is {decoding.max_tokens}, and {max(0, limits.max_seq_len - length)} fit"
    if request.prompt_table and request.prompt_table.count > limits.max_virtual_tokens:
        yield f"prompt_table has {request.prompt_table.count} rows, and the engine takes {limits.max_virtual_tokens}"
    if decoding.beam_width > limits.max_beam_width:
        yield f"beam_width is {decoding.beam_width}, and the engine allows {limits.max_beam_width}"


def _gaps(request: Request, plan: Plan, vocab_size: int) -> dict[str, object]:
    decoding, logits = request.decoding, needs_logits(request.decoding)
    most_rows = _LOGITS_BYTES // (4 * vocab_size)
    return {
        f"top_k above {MAX_TOP_K}": MAX_TOP_K < decoding.top_k < vocab_size,
        "top_p_decay with top_k": decoding.top_p_decay != 1 and 0 < decoding.top_k < vocab_size,
        "min_p with top_p, which it applies in the other order": (
            decoding.min_p and (decoding.top_p < 1 or decoding.top_p_decay != 1)
        ),
        "logprobs above 0, or with options that change the logits, on a model loaded with cuda_graphs": (
            logits and not plan.generation_logits
        ),
        f"max_tokens above {most_rows} with generation_logits or these logprobs": (
            logits and decoding.max_tokens > most_rows
        ),
    }


def _beam_gaps(request: Request, plan: Plan) -> dict[str, object]:
    decoding = request.decoding
    others = {
        "several end_ids (name one)": len(decoding.end_ids) > 1,
        "stop_sequences": decoding.stop_sequences,
        "logits_processors": decoding.logits_processors,
        "json_schema, regex or choices": is_guided(decoding),
        "generation_logits": decoding.generation_logits,
        "logprobs above 0, or logprobs and options that change the logits": (
            decoding.logprobs is not None and needs_logits(decoding)
        ),
        "a negative length_penalty": decoding.length_penalty < 0,
        "a prompt and max_tokens that outgrow the attention window": (
            plan.windows and _length(request) + decoding.max_tokens > min(plan.windows)
        ),
    }
    return {f"beam_width with {name}": applies for name, applies in others.items()}


def _ban_gaps(request: Request) -> dict[str, object]:
    """The library bans tokens after ours are forced, and would write outside the logits for a virtual one."""
    decoding = request.decoding
    forced = {(token,) for token in (decoding.forced_first_id, decoding.forced_last_id) if token is not None}
    return {
        "no_repeat_ngram_size=1 with a prompt_table or a forced token": (
            decoding.no_repeat_ngram_size == 1 and (request.prompt_table or forced)
        ),
        "a forced token that is among the bad_sequences": forced.intersection(decoding.bad_sequences),
    }

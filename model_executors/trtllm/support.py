"""Which options TensorRT-LLM computes as the contract says, alone and in combination."""

from collections.abc import Iterator

from model_executors.protocol import Decoding, Request
from model_executors.trtllm.backend import Trtllm
from model_executors.trtllm.pieces import most_logit_rows, prompt_length
from model_executors.trtllm.plan import Plan
from model_formats.trtllm.engine_config import Engines
from service_core.errors import Unimplemented, refuse_all

MAX_TOP_LOGPROBS = 20
MAX_TOP_K = 1024

# What an engine that speculates takes. The second row has no effect on one greedy sequence, though defaults set it.
_WHEN_SPECULATING = frozenset(
    {"max_tokens", "end_ids", "pad_id", "stop_sequences", "seed", "n"}
    | {"priority", "deadline_seconds", "draft_tokens", "length_penalty", "early_stopping"}
    | {"tenant", "cache_salt"}
)


def supported_fields(engines: Engines, plan: Plan) -> frozenset[str]:
    if engines.decoder.speculation:
        return _WHEN_SPECULATING
    conditions = {
        "source": engines.encoder,
        "lora": plan.limits.max_lora_rank,
        "prompt_table": plan.limits.max_virtual_tokens,
        "context_logits": plan.context_logits,
        "prompt_logprobs": plan.context_logits,
        "generation_logits": plan.generation_logits,
    }
    return frozenset(name for name in Trtllm.request_options if conditions.get(name, True))


def changes_logits(decoding: Decoding) -> bool:
    """If so, the library's own log probabilities are not the model's."""
    return bool(decoding.temperature not in (0, 1) or decoding.min_p or decoding.edits_logits or decoding.guided)


def needs_shaping(decoding: Decoding, done: int) -> bool:
    """Whether the request has options that the library lacks or gets wrong, which a callback then applies.

    Here and below, `done` is the number of tokens that earlier pieces generated.
    """
    return bool(
        decoding.logits_processors
        or decoding.logit_bias
        or decoding.penalises
        or decoding.guided
        or decoding.forced_first_id is not None
        or decoding.forced_last_id is not None
        or (decoding.min_tokens and len(decoding.end_ids) > 1)
        or masked_steps(decoding, done) == 1
    )


def masked_steps(decoding: Decoding, done: int = 0) -> int:
    """The library's `min_tokens`. It defaults to 1, which it applies only while some other request has another value.

    It masks the end token even where a forced last token has left nothing else.
    """
    if not decoding.end_ids:
        return 0
    return max(0, min(decoding.min_tokens, decoding.max_tokens - (decoding.forced_last_id is not None)) - done)


def needs_logits(decoding: Decoding) -> bool:
    if decoding.logprobs is None:
        return decoding.generation_logits
    return decoding.generation_logits or decoding.logprobs > 0 or changes_logits(decoding)


def check_request(request: Request, engines: Engines, plan: Plan, longest_piece: int) -> None:
    """Refuse what the library would cut, ignore, compute otherwise, or fail the whole batch on."""
    refuse_all("INVALID_REQUEST", "The request cannot run", list(_misfits(request, engines, plan)))
    vocab_size = engines.decoder.model.vocab_size
    gaps = (
        _beam_gaps(request, plan)
        if request.decoding.beam_width > 1
        else _gaps(request, plan, vocab_size, longest_piece)
    )
    if found := [gap for gap, applies in (gaps | _ban_gaps(request)).items() if applies]:
        raise Unimplemented(
            "UNSUPPORTED_COMBINATION", f"The trtllm backend cannot do this (native can): {'; '.join(found)}."
        )


def _misfits(request: Request, engines: Engines, plan: Plan) -> Iterator[str]:
    limits, decoding, length = plan.limits, request.decoding, prompt_length(request)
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


def _gaps(request: Request, plan: Plan, vocab_size: int, longest_piece: int) -> dict[str, object]:
    decoding, logits = request.decoding, needs_logits(request.decoding)
    most_rows = most_logit_rows(vocab_size)
    return {
        f"top_k above {MAX_TOP_K}": MAX_TOP_K < decoding.top_k < vocab_size,
        "top_p_decay with top_k": decoding.top_p_decay != 1 and 0 < decoding.top_k < vocab_size,
        "min_p with top_p, which it applies in the other order": (
            decoding.min_p and (decoding.top_p < 1 or decoding.top_p_decay != 1)
        ),
        "logprobs above 0, or with options that change the logits, on a model loaded with cuda_graphs": (
            logits and not plan.generation_logits
        ),
        f"max_tokens above {most_rows} with generation_logits or these logprobs, in an output that it cannot split": (
            logits and longest_piece > most_rows
        ),
    }


def _beam_gaps(request: Request, plan: Plan) -> dict[str, object]:
    decoding = request.decoding
    others = {
        "several end_ids (name one)": len(decoding.end_ids) > 1,
        "stop_sequences": decoding.stop_sequences,
        # The callback sees neither a beam's history nor, since a softmax follows it, its log probabilities.
        "repetition_penalty, presence_penalty or frequency_penalty": decoding.penalises,
        "logit_bias": decoding.logit_bias,
        "min_tokens=1": masked_steps(decoding) == 1,
        "logits_processors": decoding.logits_processors,
        "tools, json_schema, regex or choices": decoding.guided,
        "generation_logits": decoding.generation_logits,
        # In a batch it gathers the values of single tokens with the wrong stride. A beam's sum is sound.
        "logprobs": decoding.logprobs is not None,
        "a negative length_penalty": decoding.length_penalty < 0,
        # In that mode an end token that comes too late to rank leaves the step's other beams unwritten.
        "early_stopping=never and a length_penalty": decoding.early_stopping == "never" and decoding.length_penalty > 0,
        "a prompt and max_tokens that outgrow the attention window": (
            plan.windows and prompt_length(request) + decoding.max_tokens > min(plan.windows)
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

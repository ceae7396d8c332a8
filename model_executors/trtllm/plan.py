"""What a load comes to, given its options and what the engines allow. Needs no TensorRT-LLM."""

import math
from collections import Counter

import msgspec

from model_formats.trtllm.engine_config import Engines, narrowed
from service_core.errors import refuse_all
from service_core.options.build import Limits
from service_core.options.load import LoadOptions

Tree = list[list[int]]

_WINDOWED_CHUNK = 256


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    limits: Limits
    # The decoder's, which for an encoder-decoder model is its start token and forced prefix.
    longest_prompt: int
    # For each layer in turn, repeating; None if attention sees every token.
    windows: list[int] | None
    # The library keeps a pool of pages for each window size. These are the sizes, each with its layers on a rank.
    pools: dict[int, int]
    chunked_prefill: bool
    prefix_reuse: bool
    cuda_graphs: bool
    context_logits: bool
    generation_logits: bool
    gpu_weights_fraction: float
    draft_tree: Tree | None
    lookahead: tuple[int, int, int] | None
    unapplied: dict[str, str]


def plan_load(engines: Engines, built: Limits, options: LoadOptions) -> Plan:
    decoder = engines.decoder
    limits = _lowered(narrowed(built, engines.limits()), options)
    windows = _windows(engines, options)
    lacking = _lacking(engines, limits, windows is not None)
    chunked = "chunked_prefill" not in lacking and options.chunked_prefill is not False
    longest_prompt = decoder.longest_prompt(chunked, limits.max_num_tokens)
    if engines.encoder:
        # The executor would admit more, which this kind of engine has no shapes for.
        longest_prompt = min(longest_prompt, decoder.build.max_input_len)
    else:
        limits = msgspec.structs.replace(limits, max_input_len=min(limits.max_input_len, longest_prompt))
    least_step = min(longest_prompt, _chunk_unit(limits, windows, longest_prompt)) if chunked else longest_prompt
    complaints = _complaints(engines, limits, options, max(least_step, limits.max_beam_width))
    draft_tree = _draft_tree(engines, options, complaints)
    lookahead = _lookahead(engines, options, complaints)
    refuse_all("INVALID_LOAD_OPTIONS", "The trtllm backend cannot load this", complaints)
    streamed = options.executor.gpu_weights_fraction if decoder.build.weight_streaming else None
    graphs = bool(options.cuda_graphs) and "cuda_graphs" not in lacking
    return Plan(
        limits=limits,
        longest_prompt=longest_prompt,
        windows=windows,
        pools=_pools(engines, windows),
        chunked_prefill=chunked,
        prefix_reuse="prefix_reuse" not in lacking and options.prefix_reuse is not False,
        cuda_graphs=graphs,
        context_logits=decoder.build.gather_context_logits and not decoder.speculation,
        # Gathering moves the logits to another buffer at each step, and a graph replays the old address.
        generation_logits=not graphs and not decoder.speculation,
        gpu_weights_fraction=1.0 if streamed is None else streamed,
        draft_tree=draft_tree,
        lookahead=lookahead,
        unapplied=_unapplied(lacking, options),
    )


def _lowered(limits: Limits, options: LoadOptions) -> Limits:
    step_tokens = limits.max_num_tokens
    return msgspec.structs.replace(
        limits,
        max_batch_size=min(limits.max_batch_size, options.max_batch_size or limits.max_batch_size),
        max_num_tokens=step_tokens and min(step_tokens, options.max_num_tokens or step_tokens),
    )


def _windows(engines: Engines, options: LoadOptions) -> list[int] | None:
    """The executor does not apply a model's own windows unless it is given them."""
    length = engines.decoder.build.max_seq_len
    defaults = engines.decoder.model.runtime_defaults
    sizes = (defaults and defaults.max_attention_window) or [length]
    windows = [min(size, length, options.attention_window or length) for size in sizes]
    return windows if min(windows) < length else None


def _pools(engines: Engines, windows: list[int] | None) -> dict[int, int]:
    model, sizes = engines.decoder.model, windows or [engines.decoder.build.max_seq_len]
    layers = math.ceil(model.num_hidden_layers / model.mapping.pp_size) if model.has_attention else 0
    return dict(Counter(sizes[layer % len(sizes)] for layer in range(layers)))


def _chunk_unit(limits: Limits, windows: list[int] | None, longest_prompt: int) -> int:
    """Chunks of a prompt are rounded down to multiples of this, so a smaller step would never take any."""
    windowed = windows and longest_prompt > max(windows)
    return max(limits.tokens_per_block or 1, _WINDOWED_CHUNK if windowed else 1)


def _lacking(engines: Engines, limits: Limits, windowed: bool) -> dict[str, str]:
    """The speed-only options that cannot apply to these engines, and why."""
    lacking = {"overlap": "TensorRT-LLM's overlap would show logits processors their tokens a step late"}
    if engines.encoder:
        reason = "an encoder-decoder model's cache depends on its source"
        lacking |= {"prefix_reuse": reason, "chunked_prefill": "an encoder reads its source in one step"}
    elif engines.decoder.model.is_recurrent:
        lacking |= dict.fromkeys(("prefix_reuse", "chunked_prefill"), "TensorRT-LLM has none for recurrent models")
    elif not engines.can_chunk:
        reason = "the engine speculates" if engines.decoder.speculation else "the engine has no paged_context_fmha"
        lacking |= {"prefix_reuse": reason, "chunked_prefill": reason}
    elif engines.decoder.build.gather_context_logits:
        lacking["prefix_reuse"] = "the engine gathers context logits, which reused tokens would lack"
    elif windowed:
        lacking["prefix_reuse"] = "an attention window drops the start of a prompt from the cache"
    if limits.max_beam_width > 1:
        lacking["cuda_graphs"] = "with max_beam_width above 1, a graph would replay the buffers of another width"
    if not engines.decoder.model.has_attention:
        lacking |= dict.fromkeys(("kv_cache_tokens", "kv_cache_fraction"), "the model has no KV cache")
    if not engines.encoder:
        lacking["cross_kv_cache_fraction"] = "the model has no cross-attention"
    if not engines.decoder.build.weight_streaming:
        lacking["gpu_weights_fraction"] = "the engine was built without engine.weight_streaming"
    return lacking


def _unapplied(lacking: dict[str, str], options: LoadOptions) -> dict[str, str]:
    unapplied = {name: why for name, why in lacking.items() if getattr(options, name, None)}
    if "gpu_weights_fraction" in lacking and options.executor.gpu_weights_fraction not in (None, 1.0):
        unapplied["executor.gpu_weights_fraction"] = lacking["gpu_weights_fraction"]
    return unapplied


def _complaints(engines: Engines, limits: Limits, options: LoadOptions, least_step: int) -> list[str]:
    step_tokens = limits.max_num_tokens or 0
    kept = min(options.attention_window or limits.max_seq_len, limits.max_seq_len)
    found = {
        f"max_num_tokens is {step_tokens}, and one step must hold {least_step}": step_tokens < least_step,
        f"kv_cache_tokens is {options.kv_cache_tokens}, and one sequence can need {kept}": (
            engines.decoder.model.has_attention and (options.kv_cache_tokens or kept) < kept
        ),
        "cross_kv_cache_fraction must be below 1, to leave room for self-attention": (
            engines.encoder and options.cross_kv_cache_fraction == 1
        ),
        "attention_window needs a decoder-only model with attention": (
            options.attention_window and (engines.encoder or not engines.decoder.model.has_attention)
        ),
    }
    return engines.complaints() + [complaint for complaint, applies in found.items() if applies]


def _draft_tree(engines: Engines, options: LoadOptions, complaints: list[str]) -> Tree | None:
    tree = None
    for kind in ("medusa", "eagle"):
        if (text := getattr(options.executor, f"{kind}_choices")) is None:
            continue
        if engines.decoder.speculation != kind:
            complaints.append(f"executor.{kind}_choices needs an imported engine that speculates by {kind}")
        try:
            tree = msgspec.json.decode(text, type=Tree)
        except msgspec.DecodeError as error:
            complaints.append(f"executor.{kind}_choices must be JSON such as [[0], [0, 0], [1]]: {error}")
    return tree


def _lookahead(engines: Engines, options: LoadOptions, complaints: list[str]) -> tuple[int, int, int] | None:
    given = options.executor
    window, ngram, verified = given.lookahead_window, given.lookahead_ngram, given.lookahead_verification_set
    names = "executor.lookahead_window, lookahead_ngram and lookahead_verification_set"
    if engines.decoder.speculation != "lookahead":
        if (window, ngram, verified) != (None, None, None):
            complaints.append(f"{names} need an imported engine that speculates by lookahead")
    elif window is None or ngram is None or verified is None:
        complaints.append(f"a lookahead engine needs all of {names}")
    else:
        return window, ngram, verified
    return None

"""The flags of `trtllm-build` for each engine of a model."""

from model_formats.trtllm.engine_config import unfused_score_bytes
from model_formats.trtllm.uniform import UniformStack
from service_core.options.build import EngineOptions, Limits

# A switch is True; None and False leave a flag out.
Flags = dict[str, str | int | bool | list[str] | None]

_STEP_TOKENS = 8192
_BATCH_SIZE = 256
_SCORE_BYTES = 8 << 30
# The start token and a forced prefix. Unfused attention reserves memory by the square of this.
_DECODER_PREFIX = 64
_FUSED_HEAD_SIZES = (32, 40, 48, 64, 72, 80, 96, 104, 128, 160, 192, 256)


def has_fused_attention(spec: UniformStack) -> bool:
    """Otherwise the plugin falls back at run time while the engine's config still promises paged prefill."""
    return spec.dtype != "float32" and spec.relative is None and spec.head_size in _FUSED_HEAD_SIZES


def default_batch_size(heads: int, longest_input: int, *, fused: bool) -> int:
    """An engine reserves memory by its batch size: for logits, and without fused attention for every score."""
    if fused:
        return _BATCH_SIZE
    return max(1, min(_BATCH_SIZE // 4, _SCORE_BYTES // unfused_score_bytes(heads, longest_input)))


def decoder_only_flags(options: EngineOptions, limits: Limits, *, fused: bool, fp8: bool, fp8_cache: bool) -> Flags:
    # Paged prefill reads an FP8 cache only with FP8 weights.
    paged = fused and options.paged_context_fmha is not False and (fp8 or not fp8_cache)
    # Without paged prefill a prompt cannot be read in chunks, so one step must hold it.
    step_tokens = _STEP_TOKENS if paged else max(_STEP_TOKENS, limits.max_input_len)
    return {
        **_shared_flags(options, limits, fused),
        **_decoder_flags(options, limits, step_tokens),
        **_lora_flags(options, limits),
        "max_input_len": limits.max_input_len,
        "use_paged_context_fmha": _switch(paged),
        # The plugin has no FP8 kernels for batches, and weights that it holds cannot be streamed.
        "gemm_plugin": options.gemm_plugin or (None if fp8 or options.weight_streaming else "auto"),
        "max_prompt_embedding_table_size": limits.max_virtual_tokens * limits.max_batch_size or None,
    }


def pair_flags(options: EngineOptions, limits: Limits, spec: UniformStack) -> Flags:
    """For the encoder or the decoder of an encoder-decoder model."""
    flags: Flags = {
        **_shared_flags(options, limits, has_fused_attention(spec)),
        "use_paged_context_fmha": "disable",
        "moe_plugin": "disable",
        "gemm_plugin": options.gemm_plugin or (None if options.weight_streaming else spec.dtype),
        "bert_attention_plugin": spec.dtype,
        "gpt_attention_plugin": options.gpt_attention_plugin or spec.dtype,
    }
    if not spec.causal:
        return flags | {
            "max_input_len": limits.max_input_len,
            "max_num_tokens": max(limits.max_num_tokens or _STEP_TOKENS, limits.max_input_len),
            "paged_kv_cache": "disable",
        }
    return {
        **flags,
        **_decoder_flags(options, limits, _STEP_TOKENS),
        "max_input_len": min(_DECODER_PREFIX, limits.max_seq_len - 1),
        "max_encoder_input_len": limits.max_input_len,
    }


def as_arguments(flags: Flags) -> list[str]:
    arguments = []
    for name, value in flags.items():
        if value is True:
            arguments.append(f"--{name}")
        elif value is not None and value is not False:
            arguments += [f"--{name}", *(value if isinstance(value, list) else [str(value)])]
    return arguments


def _shared_flags(options: EngineOptions, limits: Limits, fused: bool) -> Flags:
    return {
        "max_batch_size": limits.max_batch_size,
        "max_beam_width": limits.max_beam_width,
        "remove_input_padding": "enable",
        "context_fmha": _switch(fused),
        "gpt_attention_plugin": options.gpt_attention_plugin,
        "weight_streaming": options.weight_streaming,
    }


def _decoder_flags(options: EngineOptions, limits: Limits, step_tokens: int) -> Flags:
    return {
        "max_seq_len": limits.max_seq_len,
        "max_num_tokens": limits.max_num_tokens or max(step_tokens, limits.max_batch_size * limits.max_beam_width),
        "opt_num_tokens": options.opt_num_tokens,
        "tokens_per_block": limits.tokens_per_block,
        "multiple_profiles": _switch(options.multiple_profiles),
        "reduce_fusion": _switch(options.reduce_fusion),
        "gather_context_logits": options.gather_context_logits,
    }


def _lora_flags(options: EngineOptions, limits: Limits) -> Flags:
    if not limits.max_lora_rank:
        return {}
    return {
        "lora_plugin": "auto",
        "max_lora_rank": limits.max_lora_rank,
        "lora_target_modules": list(limits.lora_targets),
        "dora_plugin": _switch(options.dora),
    }


def completed_targets(targets: tuple[str, ...], gated: bool) -> tuple[str, ...]:
    """Modules that share one fused product take adapters together or not at all."""
    groups = [("attn_q", "attn_k", "attn_v"), ("mlp_h_to_4h", "mlp_gate") if gated else ()]
    added = [name for group in groups if set(group) & set(targets) for name in group]
    return tuple(dict.fromkeys([*targets, *added]))


def _switch(value: bool | None) -> str | None:
    return None if value is None else "enable" if value else "disable"

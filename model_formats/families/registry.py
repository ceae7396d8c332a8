"""The Hugging Face families, by the `model_type` in their config."""

import re
from collections.abc import Callable
from contextlib import suppress

from model_formats.families import (
    bart,
    bert,
    deepseek,
    experts,
    gemma,
    gemma4,
    gpt,
    gpt_oss,
    granite,
    llama,
    nemotron_h,
    qwen_next,
    t5,
    vision_language,
    whisper,
)
from model_formats.families.hf_config import HfConfig, Mapped, Tensors
from model_formats.families.passed_over import within_plain_attention
from service_core.errors import InvalidArgument

Family = Callable[[HfConfig, Tensors], Mapped]
FAMILIES: dict[str, Family] = {
    **bert.ENCODERS,
    **vision_language.FAMILIES,
    "bart": bart.bart,
    "blip-2": t5.blip2,
    "bloom": gpt.bloom,
    "deepseek_v2": deepseek.deepseek_v2,
    "deepseek_v3": deepseek.deepseek_v3,
    "falcon": gpt.falcon,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3,
    "gemma4": gemma4.gemma4,
    "gemma4_text": gemma4.gemma4,
    "glm4_moe": experts.glm4_moe,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "gpt2": gpt.gpt2,
    "gpt_bigcode": gpt.starcoder,
    "gpt_neox": gpt.gpt_neox,
    "gpt_oss": gpt_oss.gpt_oss,
    "gptj": gpt.gptj,
    "granite": granite.granite,
    "granitemoe": granite.granitemoe,
    "granitemoehybrid": granite.granitemoehybrid,
    "kimi_k2": deepseek.deepseek_v3,
    "llama": llama.llama,
    "mbart": bart.bart,
    "mistral": llama.mistral,
    "mixtral": experts.mixtral,
    "mt5": t5.t5,
    "nemotron": llama.nemotron,
    "nemotron_h": nemotron_h.nemotron_h,
    "opt": gpt.opt,
    "phi3": llama.phi3,
    "pix2struct": t5.pix2struct,
    "qwen2": llama.qwen2,
    "qwen2_moe": experts.qwen2_moe,
    "qwen3": llama.qwen3,
    "qwen3_5": qwen_next.qwen3_5,
    "qwen3_5_moe": qwen_next.qwen3_5_moe,
    "qwen3_5_moe_text": qwen_next.qwen3_5_moe,
    "qwen3_5_text": qwen_next.qwen3_5,
    "qwen3_moe": experts.qwen3_moe,
    "qwen3_next": qwen_next.qwen3_next,
    "starcoder2": llama.starcoder2,
    "t5": t5.t5,
    "vision-encoder-decoder": bart.vision_encoder_decoder,
    "whisper": whisper.whisper,
}
# TensorRT-LLM's own converter makes engines of these, and our checkpoints of them are for `native` alone.
UPSTREAM_TYPES = frozenset({"deepseek_v2", "gemma3_text", "granite", "granitemoe", "qwen2_moe", "qwen3_moe"})
# Of the keys that families refuse, those that transformers honours. It ignores most others, such as `scoring_func`.
_HONOURED_KEYS = {"layer_norm_elementwise_affine", "mlp_bias", "scale_attn_by_inverse_layer_idx", "swiglu_alpha"}


def map_model(config: HfConfig, tensors: Tensors, implementation: str, *, preview: bool = False) -> Mapped:
    """`auto` takes transformers' own modules for a type that no family has, or a config that only they can honour.

    A `preview` runs those modules once, and leaves their other checks to the build. Its result is not to be built.
    """
    return within_plain_attention(_implemented(config, tensors, implementation, preview), config)


def _implemented(config: HfConfig, tensors: Tensors, implementation: str, preview: bool) -> Mapped:
    known = config.get("model_type", str, "") in FAMILIES and not vision_language.has_untuned_text(config)
    if implementation == "transformers" or (implementation == "auto" and not known):
        return _from_modules(config, tensors, preview)
    mapped = family_of(config)(config, tensors)
    refused_keys = set(re.findall(r"config\.json sets (\w+)=", "\n".join(config.complaints)))
    if config.complaints and implementation == "auto" and refused_keys <= _HONOURED_KEYS:
        with suppress(InvalidArgument):
            mapped = _from_modules(config, tensors, preview)
            config.complaints.clear()
    return mapped


def _from_modules(config: HfConfig, tensors: Tensors, preview: bool) -> Mapped:
    # Only now, since it imports torch.
    from model_formats.hf_modules.family import hf_modules

    return hf_modules(config, tensors, preview)


def family_of(config: HfConfig) -> Family:
    """Also checks the keys that transformers reads for every family."""
    model_type = config.get("model_type", str, "")
    if model_type not in FAMILIES:
        raise InvalidArgument(
            "UNKNOWN_ARCHITECTURE",
            f"The architecture {config.values.get('architectures')} (model_type {model_type!r}) has no tuned "
            f"implementation. These have one: {', '.join(FAMILIES)}.",
        )
    config.only("is_causal", True)
    if model_type != "gemma4_text":
        config.only("per_layer_config", {})
    config.only("transformers_weights", "model.safetensors")
    return FAMILIES[model_type]

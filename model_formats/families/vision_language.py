"""The text models of families that put a vision tower before one. `model_formats/pictures` has their towers."""

import dataclasses
from collections.abc import Callable
from functools import partial

from model_formats.families import experts, llama
from model_formats.families.hf_config import HfConfig, Mapped, Tensors

_TOWERS = ("*vision_tower.*", "*multi_modal_projector.*", "*vision_model.*", "*connector.*", "*visual.*")
_TEXT_FAMILIES = {"llama": llama.llama, "mistral": llama.mistral, "qwen2": llama.qwen2, "qwen3": llama.qwen3}
# These take any text model, and this one if the config names none.
_USUAL_TEXT = {"llava": "llama", "idefics3": "llama", "smolvlm": "llama", "mistral3": "mistral"}
# A nested config leaves out what equals these.
_SIZES = {"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_DEFAULTS = {
    "llama": _SIZES | {"intermediate_size": 11008},
    "mistral": _SIZES | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072},
}


def has_untuned_text(whole: HfConfig) -> bool:
    return whole.values.get("model_type") in _USUAL_TEXT and _text_type(whole) not in _TEXT_FAMILIES


def around_any_text(whole: HfConfig, tensors: Tensors) -> Mapped:
    if (kind := _text_type(whole)) not in _TEXT_FAMILIES:
        whole.complaints.append(f"its text model is a {kind}, and the tuned ones are {', '.join(_TEXT_FAMILIES)}")
    text = whole.section("text_config").with_defaults(**_DEFAULTS.get(kind, {}))
    return _text_half(_TEXT_FAMILIES.get(kind, llama.llama), whole, text, tensors)


def qwen2_vl(whole: HfConfig, tensors: Tensors) -> Mapped:
    """Also Qwen2.5-VL. The published configs have the text model's keys at the top."""
    text = whole.section("text_config") if whole.values.get("text_config") else whole
    text = text.with_defaults(rms_norm_eps=1e-5, rope_theta=1e6, max_window_layers=80, max_position_embeddings=32768)
    # "mrope" scales nothing, and text has one position on all three of its axes.
    rope = {key: value for key, value in text.rope_block().values.items() if value != "mrope"}
    text = text.with_values({**text.values, "rope_scaling": None, "rope_parameters": rope})
    return _text_half(llama.qwen2, whole, text, tensors)


def qwen3_vl(whole: HfConfig, tensors: Tensors) -> Mapped:
    text = whole.section("text_config").with_defaults(rope_theta=5e5, max_position_embeddings=128000)
    return _text_half(llama.qwen3, whole, text, tensors)


def qwen3_vl_moe(whole: HfConfig, tensors: Tensors) -> Mapped:
    text = whole.section("text_config").with_defaults(rope_theta=5e5, max_position_embeddings=128000)
    # transformers always normalizes the chosen experts' weights, and only the whole config ties the head.
    text = text.with_values({**text.values, "norm_topk_prob": True, "tie_word_embeddings": False})
    return _text_half(partial(experts.qwen3_moe, may_be_transposed=True), whole, text, tensors)


def _text_type(whole: HfConfig) -> str:
    return whole.section("text_config").get("model_type", str, _USUAL_TEXT[whole.values["model_type"]])


def _text_half(
    family: Callable[[HfConfig, Tensors], Mapped], whole: HfConfig, text: HfConfig, tensors: Tensors
) -> Mapped:
    # Which of the two configs says so differs between versions of transformers.
    key = "tie_word_embeddings"
    tie = whole.flag(key, whole.values["model_type"] == "mistral3") or text.flag(key, False)
    mapped = family(text.with_values({**text.values, key: tie}), tensors)
    return dataclasses.replace(mapped, ignored=(*mapped.ignored, *_TOWERS))


FAMILIES = {
    **dict.fromkeys(_USUAL_TEXT, around_any_text),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), qwen2_vl),
    "qwen3_vl": qwen3_vl,
    "qwen3_vl_moe": qwen3_vl_moe,
}

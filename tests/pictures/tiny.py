"""Tiny random vision models with their processors, as Hugging Face folders."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.support import tiny_models, tiny_tokenizers
from tests.support.newer_models import SMALL_GEMMA4
from tests.support.tiny_models import DECODERS, VISION_MODELS, VOCAB_SIZE

if transformers.__version__.startswith("4."):
    pytest.skip("towers need transformers 5", allow_module_level=True)

# They follow the tokenizer's first `_WORDS` ids.
_SPECIAL = [
    *("<image>", "<begin>", "<end>", "<sound>", "<video>", "[IMG_BREAK]", "[IMG_END]"),
    *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|video|>"),
]
_WORDS = VOCAB_SIZE - len(_SPECIAL)
IMAGE, _BEGIN, _END, SOUND, VIDEO = range(_WORDS, _WORDS + 5)
_ROLES = {"image": "<image>", "boi": "<begin>", "eoi": "<end>", "video": "<video>"}
_ROLES |= dict.fromkeys(("audio", "boa", "eoa"), "<sound>")
# As LLaVA's and SmolVLM's, it takes only lists of parts.
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|start|>{{ message['role'] }}\n{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}MARKER{% else %}{{ part['text'] }}{% endif %}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_SQUARE = _VISION | {"image_size": 32, "patch_size": 8}
_32 = {"height": 32, "width": 32}


def _text(family, **changes):
    model_type, settings = DECODERS[family]
    return settings | {"model_type": model_type} | changes


def _qwen(model_type, text, sections, vision):
    text = {key: value for key, value in text.items() if key != "model_type"}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    sizes = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    config = {"text_config": text, "vision_config": sizes | {"patch_size": 4} | vision}
    config |= {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": _BEGIN}
    return model_type, config, "Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2560}}, {}


def _gemma4(text):
    vision = _VISION | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "pooling_kernel_size": 2}
    vision |= {"position_embedding_size": 512, "use_clipped_linears": True}
    config = {"text_config": text | {"use_bidirectional_attention": "vision"}, "vision_config": vision}
    config |= {"image_token_id": IMAGE, "boi_token_id": _BEGIN, "eoi_token_id": _END}
    config |= {"video_token_id": VIDEO, "audio_token_id": SOUND}
    return "gemma4", config, "Gemma4", {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}, {}


def _idefics(model_type):
    config = {"text_config": _text("llama"), "vision_config": _SQUARE, "image_token_id": IMAGE, "pad_token_id": 0}
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    return model_type, config | {"scale_factor": 2}, "Idefics3", sizes, {"image_seq_len": 4}


def _trocr(**changes):
    decoder = {"model_type": "trocr", "vocab_size": VOCAB_SIZE, "d_model": 64, "decoder_layers": 2}
    decoder |= {"decoder_attention_heads": 4, "decoder_ffn_dim": 96, "pad_token_id": 0} | changes
    config = {"encoder": _SQUARE | {"model_type": "vit"}, "decoder": decoder}
    return "vision-encoder-decoder", config | {"decoder_start_token_id": 2, "pad_token_id": 0}, "ViT", {"size": _32}, {}


def _blip2(**changes):
    model_type, config = VISION_MODELS["blip2"]
    return model_type, config | changes, "Blip", {"size": {"height": 28, "width": 28}}, {}


_LLAVA = {"vision_config": _SQUARE | {"model_type": "clip_vision_model"}, "image_token_index": IMAGE}
_CLIP = (
    "CLIP",
    {"size": {"shortest_edge": 32}, "crop_size": _32},
    {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
)
_QWEN3_VISION = {"num_position_embeddings": 16}
# `model_type`, config, the image processor's class and settings, and the whole processor's settings.
FAMILIES = {
    "llava": ("llava", _LLAVA | {"text_config": _text("llama")}, *_CLIP),
    # Its text model has no tuned form inside LLaVA.
    "llava-starcoder2": ("llava", _LLAVA | {"text_config": _text("starcoder2")}, *_CLIP),
    "idefics3": _idefics("idefics3"),
    "smolvlm": _idefics("smolvlm"),
    "mistral3": (
        "mistral3",
        {
            "text_config": _text("mistral", sliding_window=None),
            "vision_config": _VISION | {"model_type": "pixtral", "image_size": 64, "patch_size": 4, "head_dim": 16},
            "image_token_index": IMAGE,
        },
        "Pixtral",
        {"size": {"longest_edge": 48}, "patch_size": 4},
        {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<image>"},
    ),
    "qwen2_vl": _qwen("qwen2_vl", _text("qwen2"), [2, 3, 3], {"embed_dim": 32, "hidden_size": 64}),
    "qwen2_5_vl": _qwen("qwen2_5_vl", _text("qwen2"), [2, 3, 3], {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": _qwen("qwen3_vl", _text("qwen3"), [6, 5, 5], _QWEN3_VISION | {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_vl_moe": _qwen(
        "qwen3_vl_moe",
        _text("qwen3", moe_intermediate_size=24, num_experts=4, num_experts_per_tok=2),
        [6, 5, 5],
        _QWEN3_VISION | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_5": _qwen("qwen3_5", _text("qwen3.5"), [2, 1, 1], _QWEN3_VISION),
    "gemma3": (
        "gemma3",
        {
            "text_config": _text("gemma3"),
            "vision_config": _VISION | {"image_size": 48, "patch_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 36,
            "image_token_index": IMAGE,
            "boi_token_index": _BEGIN,
            "eoi_token_index": _END,
        },
        "Gemma3",
        {"size": {"height": 48, "width": 48}},
        {"image_seq_length": 36},
    ),
    "gemma4": _gemma4(_text("gemma4")),
    "gemma4-small": _gemma4(_text("gemma4", **SMALL_GEMMA4)),
    "nougat": (*VISION_MODELS["nougat"], "Nougat", {"size": _32}, {}),
    "trocr": _trocr(cross_attention_hidden_size=32),
    "trocr-sinusoids": _trocr(use_learned_position_embeddings=False, layernorm_embedding=False, scale_embedding=True),
    "pix2struct": (
        *VISION_MODELS["pix2struct"],
        "Pix2Struct",
        {"max_patches": 14, "patch_size": {"height": 4, "width": 4}},
        {},
    ),
    "blip2": _blip2(),
    "blip2-opt": _blip2(text_config=_text("opt")),
}


def write_source(family, folder, seed=0):
    """A float32 model with its tokenizer and processor. Returns the folder."""
    folder = Path(folder)
    model_type, settings, processor, processing, whole = copy.deepcopy(FAMILIES[family])
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    tiny_models._randomize(model, seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # A patch has many values, and with sharper scores transformers' own rounding passes the tests' tolerance.
            if "patch_embed" in name and weight.ndim > 2:
                weight.mul_(0.3)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": f"{processor}ImageProcessor", **processing})
    )
    (folder / "processor_config.json").write_text(json.dumps(whole))
    if family in ("pix2struct", "blip2"):
        tiny_tokenizers.write_sentencepiece_like(folder, VOCAB_SIZE)
    else:
        _write_tokenizer(folder, marker(family))
    return folder


def marker(family):
    return "<begin>" if family == "gemma3" else "<image>"


def _write_tokenizer(folder, mark):
    tiny_tokenizers.write_byte_level(folder, _WORDS)
    tokenizer = tiny_tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(_SPECIAL)
    assert tokenizer.token_to_id("<image>") == IMAGE
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["extra_special_tokens"] = {f"{role}_token": token for role, token in _ROLES.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": _TEMPLATE.replace("MARKER", mark)}))


def picture(seed, width=56, height=40):
    coarse = np.random.default_rng(seed).integers(256, size=(5, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))

"""Tiny Hugging Face models of every family, with seeded random values in every tensor, norms included."""

from pathlib import Path

import pytest
import torch
import transformers

from builder_service.verify.reference_model import unclamp_time_steps
from tests.support import tiny_tokenizers
from tests.support.tiny_tokenizers import BYTE_LEVEL_IDS, SENTENCEPIECE_IDS

VOCAB_SIZE = 320

_SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_BASE = _SIZES | BYTE_LEVEL_IDS | {"max_position_embeddings": 512}
_LLAMA = _BASE | {"intermediate_size": 96, "num_key_value_heads": 2}
_SPARSE = _LLAMA | {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
_LATENT = _SPARSE | _GROUPED | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "q_lora_rank": 24}
_LATENT |= {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 2.0}
_GRANITE4 = _LLAMA | _GRANITE | {"num_local_experts": 0, "shared_intermediate_size": 64, "mamba_n_heads": 8}
_GRANITE4 |= {"mamba_d_state": 16, "mamba_chunk_size": 32, "layer_types": ["mamba", "attention"]}
_NEMOTRON_H = _SPARSE | _GROUPED | {"hybrid_override_pattern": "M*-EM", "head_dim": 16, "chunk_size": 32}
_NEMOTRON_H |= {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 16}
_NEMOTRON_H |= {"moe_shared_expert_intermediate_size": 48, "num_hidden_layers": 5}
_DELTA = _LLAMA | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_key_head_dim": 16}
_DELTA |= {"linear_value_head_dim": 24, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_SPARSE_DELTA = _DELTA | _SPARSE | {"num_experts": 4, "shared_expert_intermediate_size": 64}
_GEMMA3 = _LLAMA | {"head_dim": 32, "sliding_window": 8, "query_pre_attn_scalar": 24}
_GEMMA3 |= {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = _LLAMA | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 8, "hidden_size_per_layer_input": 0}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 30.0}
_GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4 |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_GPT_OSS = _LLAMA | {"head_dim": 16, "sliding_window": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
_T5 = SENTENCEPIECE_IDS | {
    "vocab_size": VOCAB_SIZE,
    "d_model": 64,
    "d_kv": 16,
    "d_ff": 96,
    "num_layers": 2,
    "num_heads": 4,
}
_FLAN_T5 = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_heads": 6}
_BART = BYTE_LEVEL_IDS | {"vocab_size": VOCAB_SIZE, "d_model": 64, "max_position_embeddings": 512}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 96}
_VISION = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}

# Each family's `model_type` and config.
DECODERS = {
    "llama": ("llama", _LLAMA),
    "gpt2": ("gpt2", _BASE),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 8}),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 32}),
    "gemma": ("gemma", _LLAMA | {"head_dim": 32}),
    "gemma2": (
        "gemma2",
        _LLAMA | {"head_dim": 32, "sliding_window": 8, "query_pre_attn_scalar": 24, "attn_logit_softcapping": 5.0},
    ),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gpt-oss": ("gpt_oss", _GPT_OSS | {"max_position_embeddings": 131072}),
    "qwen2-moe": ("qwen2_moe", _SPARSE | {"num_experts": 4, "shared_expert_intermediate_size": 64}),
    "qwen3-moe": ("qwen3_moe", _SPARSE | {"num_experts": 4, "head_dim": 32, "norm_topk_prob": True}),
    "glm4-moe": ("glm4_moe", _SPARSE | _GROUPED | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True}),
    "deepseek-v2": ("deepseek_v2", _LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("deepseek_v3", _LATENT),
    "glm4-moe-lite": ("glm4_moe_lite", _LATENT),
    "granite": ("granite", _LLAMA | _GRANITE),
    "granitemoe": ("granitemoe", _LLAMA | _GRANITE | {"num_local_experts": 4}),
    "granite4": ("granitemoehybrid", _GRANITE4),
    "nemotron-h": ("nemotron_h", _NEMOTRON_H),
    "qwen3-next": ("qwen3_next", _SPARSE_DELTA),
    "qwen3.5": ("qwen3_5_text", _DELTA),
    "qwen3.5-moe": ("qwen3_5_moe_text", _SPARSE_DELTA),
    "phi3": ("phi3", _LLAMA),
    "starcoder": ("gpt_bigcode", _BASE),
    "starcoder2": ("starcoder2", _LLAMA),
    "nemotron": ("nemotron", _LLAMA),
    "falcon": ("falcon", _BASE),
    "gpt-neox": ("gpt_neox", _BASE | {"intermediate_size": 96}),
    "gptj": ("gptj", _BASE | {"rotary_dim": 8}),
    "opt": ("opt", _BASE | {"ffn_dim": 96}),
    "bloom": ("bloom", _SIZES | BYTE_LEVEL_IDS),
}
# The oldest transformers that we support lacks some.
_TOO_NEW = {family for family, (model_type, _) in DECODERS.items() if model_type not in transformers.CONFIG_MAPPING}
DECODERS = {family: entry for family, entry in DECODERS.items() if family not in _TOO_NEW}
ENCODER_DECODERS = {
    "t5": ("t5", _T5),
    "flan-t5": ("t5", _FLAN_T5),
    "mt5": ("mt5", _FLAN_T5 | {"num_layers": 3, "num_decoder_layers": 2}),
    "bart": ("bart", _BART | {"decoder_start_token_id": 2}),
    "mbart": ("mbart", _BART | {"decoder_start_token_id": 2, "scale_embedding": True}),
}
# The text halves of these read features that a vision model computes.
VISION_MODELS = {
    "nougat": (
        "vision-encoder-decoder",
        {
            "encoder": {"model_type": "donut-swin", "image_size": 32, "embed_dim": 64, "depths": [1], "num_heads": [4]},
            "decoder": _BART | {"model_type": "mbart", "scale_embedding": True, "tie_word_embeddings": False},
            "decoder_start_token_id": 1,
            "pad_token_id": 0,
        },
    ),
    "pix2struct": (
        "pix2struct",
        {
            "text_config": _T5 | {"hidden_size": 64},
            "vision_config": _VISION | {"d_ff": 64, "d_kv": 16, "patch_embed_hidden_size": 48, "seq_len": 16},
        },
    ),
    "blip2": (
        "blip-2",
        {
            "text_config": _FLAN_T5 | {"model_type": "t5"},
            "vision_config": _VISION | {"intermediate_size": 64, "image_size": 28},
            "qformer_config": _VISION | {"intermediate_size": 64, "vocab_size": 8},
            "num_query_tokens": 4,
        },
    ),
}
FAMILIES = DECODERS | ENCODER_DECODERS | VISION_MODELS
_LEARNT_BUFFERS = ("final_logits_bias", "e_score_correction_bias", "layer_scalar")
_SENTENCEPIECE_TYPES = ("t5", "mt5", "pix2struct", "blip-2")


def tiny_model(family, folder, seed=0, **config_overrides):
    """Write a float32 model of `family` with its tokenizer into `folder`, and return the folder."""
    if family in _TOO_NEW:
        pytest.skip(f"this version of transformers has no {family}")
    folder = Path(folder)
    model_type, settings = FAMILIES[family]
    settings = {key: dict(value) if isinstance(value, dict) else value for key, value in settings.items()}
    config = transformers.AutoConfig.for_model(model_type, **settings | config_overrides)
    model = _auto_class(config).from_config(config)
    if "tie_word_embeddings" in settings and not (settings | config_overrides)["tie_word_embeddings"]:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    _randomize(model, seed)
    model.save_pretrained(folder)
    vocab_size = config_overrides.get("vocab_size", VOCAB_SIZE)
    if model_type in _SENTENCEPIECE_TYPES:
        tiny_tokenizers.write_sentencepiece_like(folder, vocab_size)
    else:
        tiny_tokenizers.write_byte_level(folder, vocab_size, "<s> $A" if family in DECODERS else "<s> $A </s>")
    return folder


def reference_model(folder, dtype=torch.float32):
    """The model in `folder` as transformers runs it. Only its eager attention applies every option."""
    config = transformers.AutoConfig.from_pretrained(folder)
    # Except for Falcon, where the eager attention of transformers 4 adds ALiBi twice.
    attention = "sdpa" if config.model_type == "falcon" else "eager"
    model = _auto_class(config).from_pretrained(folder, dtype=dtype, attn_implementation=attention).eval()
    unclamp_time_steps(model)
    return model


def _auto_class(config):
    if config.model_type in (model_type for model_type, _ in VISION_MODELS.values()):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


@torch.no_grad()
def _randomize(model, seed):
    generator = torch.Generator().manual_seed(seed)
    tensors = dict(model.named_parameters())
    tensors |= {name: buffer for name, buffer in model.named_buffers() if name.endswith(_LEARNT_BUFFERS)}
    for name, tensor in sorted(tensors.items()):
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith(("A_log", "dt_bias")):
            # Slow decay, so that a state's early tokens still count.
            tensor.copy_(noise - 2)
        elif name.endswith("conv1d.weight"):
            # Taps that sum to zero would leave only rounding of a repeated token, which the norms then magnify.
            tensor.copy_(0.3 * noise)
        elif tensor.ndim == 1:
            tensor.copy_(tensor.mean().round() + (0.03 if name.endswith("bias") else 0.1) * noise)
        else:
            # Rows that sum to zero cancel the activation's mean, which would favour one token everywhere.
            tensor.copy_((noise - noise.mean(-1, keepdim=True)) * _spread(model.config, name, tensor))


def _spread(config, name, tensor):
    """The layers must outweigh the embeddings, or a tied head only repeats its last token."""
    if "relative_attention_bias" in name:
        return 1.0
    if "embed_positions" in name and config.is_encoder_decoder:
        return 2.0
    if config.model_type in _SENTENCEPIECE_TYPES and name.endswith((".q.weight", ".query.weight")):
        # T5 does not scale its scores. With sharper ones, transformers' own float32 rounding passes 1e-4.
        return 0.05
    if config.model_type.startswith("gemma") and VOCAB_SIZE in tensor.shape:
        return 0.03
    if ".encoder_attn.out_proj." in name or ".self_attn.out_proj." in name:
        return 0.05
    return 0.2

"""A tiny random model of any causal type, from its default config. Every length at which it changes is made short."""

import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from builder_service.verify.reference_model import unclamp_time_steps
from tests.support import tiny_tokenizers
from tests.support.tiny_models import DECODERS, VOCAB_SIZE, _randomize

CAUSAL_TYPES = tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MOST_PARAMETERS = 20_000_000
_MOST_LAYERS = 6
_DEPTH = "num_hidden_layers|num_layers|n_layers?|decoder_layers|encoder_layers"
# By a pattern of the key; the first match counts. A key that is unset or 0 stays so.
_SIZES = {
    r".*vocab_size.*": VOCAB_SIZE,
    r"hidden_size|d_model|n_embd|embedding_size|word_embed_proj_dim|emb_dim": 64,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 256,
    r"(.*_)?(num_key_value_heads|kv_n_heads|num_kv_heads)|num_global_key_value_heads": 2,
    r"(.*_)?(num_attention_heads|n_heads?|num_heads|attention_heads)": 4,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"qk_head_dim|v_head_dim": 24,
    r".*head_dim|kv_channels|hidden_size_per_layer_input|laurel_rank": 16,
    r".*lora_rank": 32,
    r"(moe|expert|shared).*(intermediate|ffn_hidden)_size": 32,
    r".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|n_inner|dff|d_ff": 96,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"(moe_)?num_(local_|routed_)?experts|n_routed_experts|zero_expert_num": 8,
    r"n_group|num_expert_groups?": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    # The thresholds.
    r".*window(_size)?|index_topk|floor_scale": 12,
    r".*chunk_size|local_attention|original_max_position_embeddings": 24,
    r"depth": 1,
}
# Where a type needs more, or its default leaves out what its published models have.
_OWN = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 2.0, "kv_n_heads": 2}, "ffn_config": {"hidden_size": 64}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 8, "num_experts_per_tok": 2},
    "gemma3n_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "intermediate_size": [96] * 4}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "activation_sparsity_pattern": [0.9, 0.9, 0.0, 0.0]},
    # Its layers run in loops, and many rounds would only magnify rounding.
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 2, "L_cycles": 1, "num_hidden_layers": 4},
    **{key: {"head_dim": 16} for key in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{key: {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2} for key in ("lfm2", "lfm2_moe")},
    "nemotron": {"num_key_value_heads": 2},
    "phimoe": {"sliding_window": 12},
}
# The tiny models of the other tests, where sizes depend on each other in ways that no pattern knows.
_BY_HAND = ("granite4", "nemotron-h", "qwen3-next", "qwen3.5", "qwen3.5-moe", "gemma4", "falcon")


def tiny_config(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    by_hand = dict(DECODERS[family] for family in _BY_HAND if family in DECODERS)
    values = by_hand.get(model_type) or _shrunk(kind().to_dict())
    return kind.from_dict(_merged(_merged(values, _OWN.get(model_type, {})), changes))


def write_tiny(model_type, folder, **changes):
    """Save a model with its tokenizer, and return the model, with eager attention."""
    config = tiny_config(model_type, **changes)
    # Llama 4 is published with its vision tower, which its causal class would leave out.
    causal = model_type in CAUSAL_TYPES and model_type != "llama4"
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        if (size := auto.from_config(tiny_config(model_type, **changes)).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {size} parameters")
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    _randomize(model, 0)
    unclamp_time_steps(model)
    model.save_pretrained(folder)
    tiny_tokenizers.write_byte_level(Path(folder), VOCAB_SIZE)
    return model


def _merged(values, changes):
    nested = {
        key: _merged(values[key], value)
        for key, value in changes.items()
        if isinstance(value, dict) and isinstance(values.get(key), dict)
    }
    return values | changes | nested


def _shrunk(values):
    depths = {key: value for key, value in values.items() if re.fullmatch(_DEPTH, key) and isinstance(value, int)}
    depth = max(depths.values(), default=0)
    by_layer = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == depth > 0}
    # Enough layers for one of each kind.
    kinds = [repr(row) for row in zip(*by_layer.values(), strict=True)]
    layers = min(max([2, *(kinds.index(kind) + 1 for kind in kinds)]), _MOST_LAYERS)
    shrunk = {key: _value(key, value[:layers] if key in by_layer else value) for key, value in values.items()}
    if values.get("num_key_value_heads") == values.get("num_attention_heads") and "kv_lora_rank" in values:
        shrunk["num_key_value_heads"] = shrunk["num_attention_heads"]
    if "kv_lora_rank" in values and values.get("head_dim") == values.get("qk_rope_head_dim"):
        shrunk["head_dim"] = shrunk.get("qk_rope_head_dim")
    if values.get("per_layer_config"):
        shrunk["per_layer_config"] = {key: own for key, own in shrunk["per_layer_config"].items() if int(key) < layers}
    if "is_decoder" in values:
        shrunk["is_decoder"] = True
    return shrunk | dict.fromkeys(depths, layers)


def _value(key, value):
    if isinstance(value, dict):
        return _shrunk({str(name): item for name, item in value.items()})
    if isinstance(value, list):
        return [_value(key, item) for item in value]
    if type(value) is not int or value <= 0:
        return value
    if re.search(r"token_(id|index)$", key):
        return value if value < VOCAB_SIZE else 3
    return next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), value)

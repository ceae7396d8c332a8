"""The model configs of NeMo 1 and NeMo 2, in one vocabulary: NeMo 2's, which is Megatron Core's."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from model_formats.nemo.documents import class_name, section
from model_formats.spec.feed_forward import Activation
from service_core.errors import InvalidArgument
from service_core.options.build import Dtype, NonNegative, Positive

_Real = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=4096)]

MODEL_TYPES = ("gpt", "gptnext", "llama", "falcon", "starcoder", "mixtral", "gemma")
_TYPES_BY_CLASS = {
    "GPTModel": "gpt",
    "NemotronModel": "gptnext",
    "StarcoderModel": "starcoder",
    "Starcoder2Model": "starcoder",
    "LlamaModel": "llama",
    "MistralModel": "llama",
    "MixtralModel": "mixtral",
    "GemmaModel": "gemma",
}
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "geglu": "gelu",
    "openai_gelu": "gelu_tanh",
    "approx_gelu": "quick_gelu",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swiglu": "silu",
    "relu": "relu",
    "reglu": "relu",
    "squared_relu": "squared_relu",
}
_DTYPES: dict[str, Dtype] = {
    **dict.fromkeys(("bf16", "bfloat16"), "bfloat16"),
    **dict.fromkeys(("16", "fp16", "float16"), "float16"),
    **dict.fromkeys(("32", "fp32", "float32"), "float32"),
}
# Options that change the computation in a way that no spec describes, with the values at which they do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "activation_func_clamp_value": (),
    "apply_residual_connection_post_layernorm": (False,),
    "attention_output_gate": (False,),
    "attention_type": ("multihead",),
    "attn_logit_softcapping": (0,),
    "drop_layers": ([],),
    "final_logit_softcapping": (0,),
    "glu_linear_offset": (0,),
    "headscale": (False,),
    "heterogeneous_block_specs": (False,),
    "is_hybrid_model": (False,),
    "moe_apply_probs_on_input": (False,),
    "moe_expert_capacity_factor": (),
    "moe_layer_freq": (1,),
    "moe_router_enable_expert_bias": (False,),
    "moe_router_group_topk": (),
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "none"),
    "moe_router_score_function": ("softmax",),
    "moe_router_topk_limited_devices": (),
    "moe_router_topk_scaling_factor": (1,),
    "moe_shared_expert_intermediate_size": (),
    "mrope_section": (),
    "multi_latent_attention": (False,),
    "multi_query_attention": (False,),
    "no_rope_freq": (),
    "position_embedding_type": ("learned_absolute", "rope"),
    "qk_l2_norm": (False,),
    "qk_layernorm": (False,),
    "query_pre_attn_scalar": (),
    "rope_scaling": (False,),
    "rope_type": ("rope",),
    "softmax_type": ("vanilla",),
    "transformer_block_type": ("pre_ln",),
    "window_attn_skip_freq": (),
}
_REFERENCE = re.compile(r"\$\{(?:\.|model\.)?(\w+)\}")


class Config(msgspec.Struct, frozen=True, kw_only=True):
    num_layers: _Count
    hidden_size: Positive
    num_attention_heads: Positive
    seq_length: Positive
    ffn_hidden_size: Positive | None = None
    num_query_groups: Positive | None = None
    kv_channels: Positive | None = None
    share_embeddings_and_output_weights: bool = True
    apply_embedding_scaling: bool = False

    normalization: str = "layernorm"
    layernorm_epsilon: _Real = 1e-5
    layernorm_zero_centered_gamma: bool = False
    activation: Activation = "gelu"
    gated_linear_unit: bool = False

    position_embedding_type: str = "learned_absolute"
    rotary_base: _Real = 10000.0
    rotary_percent: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    rotary_interleaved: bool = False
    seq_len_interpolation_factor: _Real | None = None
    # Llama 3.1's scaling.
    scale_positional_embedding: bool = False
    scale_factor: _Real = 8.0
    low_freq_factor: _Real = 1.0
    high_freq_factor: _Real = 4.0
    old_context_len: Positive = 8192
    # How many keys a query sees before and after itself; -1 for all.
    window_size: tuple[int, int] | None = None
    softmax_scale: _Real | None = None

    num_moe_experts: NonNegative | None = None
    moe_ffn_hidden_size: Positive | None = None
    moe_router_topk: Positive = 2
    moe_router_pre_softmax: bool = False

    # Falcon's layers.
    new_decoder_architecture: bool | None = None
    parallel_attention: bool | None = None

    megatron_legacy: bool = False
    tensor_model_parallel_size: Positive = 1
    pipeline_model_parallel_size: Positive = 1

    # What follows is worked out here, and has no key of its own.
    model_type: str | None = None
    dtype: Dtype | None = None
    complaints: tuple[str, ...] = ()


def nemo1_config(document: Mapping[str, Any], label: str) -> Config:
    keys = _resolved({**document, **section(document, "mcore_customization_config")})
    activation, name = str(keys.get("activation", "gelu")), keys.get("name")
    complaints = []
    if "target" in keys and "GPT" not in class_name(keys["target"]):
        complaints.append(f"{class_name(keys['target'])} is not supported; only NeMo's GPT-style decoders are")
    if str(name).startswith(("megatron_gemma2", "te_gpt_hyena")):
        complaints.append(f"name={name} is not supported")
    # Megatron Core sizes positions by the second key, and the models before it by the first.
    lengths = [keys[key] for key in ("max_position_embeddings", "encoder_seq_length") if key in keys]
    derived = {
        "seq_length": max(lengths, key=lambda length: length if isinstance(length, int) else 0, default=None),
        "rotary_percent": keys.get("rotary_percentage", 1.0),
        "gated_linear_unit": activation.endswith("glu"),
        "model_type": "falcon" if name == "megatron_falcon_gpt" else None,
        "dtype": _DTYPES.get(str(keys.get("precision")).lower().partition("-")[0]),
    }
    if not keys.get("mcore_gpt") and keys.get("normalize_attention_scores") is False:
        # Without the usual scale, only the factor of query-key layer scaling would remain.
        derived["softmax_scale"] = 1.0
        if keys.get("apply_query_key_layer_scaling"):
            complaints.append("apply_query_key_layer_scaling is not supported with normalize_attention_scores=false")
    if not keys.get("mcore_gpt") and keys.get("num_moe_experts") == 1:
        derived["num_moe_experts"] = None
    activation = "openai_gelu" if keys.get("openai_gelu") else activation.removeprefix("fast-").replace("-", "_")
    return _config(keys | derived, activation, complaints, label)


def nemo2_config(document: Mapping[str, Any], label: str) -> Config:
    keys, model = section(document, "config"), class_name(document)
    complaints = []
    if model not in _TYPES_BY_CLASS:
        complaints.append(f"{model} is not supported; these NeMo 2 models are: {', '.join(_TYPES_BY_CLASS)}")
    derived = {
        "model_type": _TYPES_BY_CLASS.get(model),
        "dtype": _DTYPES.get(class_name(keys.get("params_dtype"))),
        "apply_embedding_scaling": model == "GemmaModel",
        # A subclass with another name still has the scaling's fields.
        "scale_positional_embedding": class_name(keys).startswith(("Llama31", "Llama32")) or "old_context_len" in keys,
    }
    return _config(keys | derived, class_name(keys.get("activation_func", "gelu")), complaints, label)


def _resolved(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Without nulls, and with references such as `${.encoder_seq_length}` followed."""
    matches = {key: isinstance(value, str) and _REFERENCE.fullmatch(value) for key, value in keys.items()}
    values = {str(key): keys.get(match[1], keys[key]) if match else keys[key] for key, match in matches.items()}
    return {key: value for key, value in values.items() if value is not None}


def _config(keys: dict[str, Any], activation: str, complaints: list[str], label: str) -> Config:
    if activation in ("gelu", "geglu") and keys.get("bias_activation_fusion"):
        # Megatron's fused kernels compute the tanh form.
        activation = "openai_gelu"
    if activation not in _ACTIVATIONS:
        complaints.append(f"the activation {activation} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    for key, neutral in _NEUTRAL.items():
        if key in keys and keys[key] not in neutral and (keys.get("num_moe_experts") or not key.startswith("moe_")):
            hint = f"; use {' or '.join(neutral)}" if neutral and isinstance(neutral[0], str) else ""
            complaints.append(f"{key}={keys[key]} is not supported{hint}")
    normalization = str(keys.get("normalization", "layernorm")).lower().removeprefix("low_precision_")
    if normalization not in ("layernorm", "layernorm1p", "rmsnorm"):
        complaints.append(f"normalization={normalization} is not supported; use layernorm, layernorm1p or rmsnorm")
    keys = keys | {"activation": _ACTIVATIONS.get(activation), "normalization": normalization, "complaints": complaints}
    try:
        return msgspec.convert({k: value for k, value in keys.items() if value is not None}, Config, strict=False)
    except msgspec.ValidationError as error:
        detail = "; ".join([*complaints, str(error).replace("`seq_length`", "`seq_length` (`encoder_seq_length`)")])
        raise InvalidArgument("INVALID_CONFIG", f"{label} cannot be used: {detail}.") from None

"""gpt-oss, with its experts in floats or, as published, in MXFP4."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from model_formats.families.hf_config import HfConfig, Mapped, Tensors
from model_formats.families.llama_like import Names, mapped, read_attention, read_stack, with_windows
from model_formats.families.rules import Rule
from model_formats.spec.feed_forward import mlp
from model_formats.spec.weight_formats import Mxfp4

if TYPE_CHECKING:
    from torch import Tensor

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
# Each matrix's tensor, and its outputs there: those of `gate_proj` and `up_proj` alternate.
_MATRICES = {
    "gate_proj": ("gate_up_proj", slice(0, None, 2)),
    "up_proj": ("gate_up_proj", slice(1, None, 2)),
    "down_proj": ("down_proj", slice(None)),
}


def gpt_oss(given: HfConfig, tensors: Tensors) -> Mapped:
    config = given.with_defaults(rope_parameters=_YARN, rms_norm_eps=1e-5, max_position_embeddings=131072)
    config.only("swiglu_alpha", 1.702)
    attention = read_attention(config, head_size=64, base=150000.0, null_logits=True)
    experts = mlp(config.size("intermediate_size"), "quick_gelu", gated=True, bias=True).as_experts(
        config.size("num_local_experts num_experts"), config.size("num_experts_per_tok", 4)
    )
    experts = replace(experts, router_bias=True, limit=config.number("swiglu_limit", 7.0), shift=1.0)
    packed = config.section("quantization_config").values.get("quant_method") == "mxfp4"
    if tensors:
        # Training tools return to floats, and leave the config as it was.
        packed = any(name.endswith(".gate_up_proj_blocks") for name in tensors)
    spec = read_stack(
        config,
        "GptOssForCausalLM",
        attention.with_matrices(bias=config.flag("attention_bias", True)),
        experts.with_matrices(format=Mxfp4()) if packed else experts,
    )
    names: Names = {"attention.null_logits.weight": "self_attn.sinks", "mlp.router": "mlp.router"}
    for matrix, (source, outputs) in _MATRICES.items():
        source, pick = f"mlp.experts.{source}", partial(_outputs, outputs)
        weight = Rule(f"{source}_blocks", pick) if packed else Rule(source, partial(_columns, outputs))
        names[f"mlp.{matrix}.weight"] = weight
        names[f"mlp.{matrix}.weight_exponents"] = Rule(f"{source}_scales", pick)
        names[f"mlp.{matrix}.bias"] = Rule(f"{source}_bias", pick)
    return mapped(with_windows(spec, config, 128, range(0, spec.num_layers, 2)), config, tensors, names)


def _outputs(outputs: slice, tensor: Tensor) -> Tensor:
    """Of [experts, outputs, ...]. Codes come as [..., groups, 16]."""
    return tensor[:, outputs].flatten(2) if tensor.ndim > 2 else tensor[:, outputs]


def _columns(outputs: slice, tensor: Tensor) -> Tensor:
    """Floats are stored as [experts, inputs, outputs]."""
    return tensor.mT[:, outputs]

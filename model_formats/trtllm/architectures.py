"""TensorRT-LLM 1.2's model classes: the config keys that each one reads, and what it then computes.

`read` must describe the class as it is, hard-wired values included. `config.inexpressible` relies on that: it
writes a spec, reads it back, and takes every difference for something that the class cannot do.
"""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

from model_formats.spec.rope import LongRopeScaling, RopeSpec
from model_formats.spec.stack import RelativeSpec
from model_formats.trtllm import keys
from model_formats.trtllm.keys import Config, Fields
from model_formats.trtllm.uniform import UniformStack

_ALL_BIASES: Fields = {"qkv_bias": True, "dense_bias": True, "mlp_bias": True}


class Architecture(ABC):
    """Holds what is particular to one class; `config` handles the keys that all of them share."""

    # Keys that say nothing about the computation but must be present.
    defaults: ClassVar[Config] = {}
    # Whether the class passes its states between pipeline stages.
    pipelines = True

    def write(self, spec: UniformStack) -> Fields:
        return {}

    @abstractmethod
    def read(self, config: Config) -> Fields:
        """Fields of `UniformStack`. `config` has the shared keys' defaults filled in."""

    def module_names(self, spec: UniformStack) -> dict[str, str]:
        """Modules of a layer whose stored name is not the usual one."""
        return {}

    def joins_mlp(self, spec: UniformStack) -> bool:
        """Whether `gate` and `fc` are stored as one matrix, in that order."""
        return spec.moe is not None


class Llama(Architecture):
    def write(self, spec: UniformStack) -> Fields:
        return {"attn_bias": spec.qkv_bias, "mlp_bias": spec.mlp_bias} | keys.rope(spec) | keys.moe(spec)

    def read(self, config: Config) -> Fields:
        bias, moe = config.get("attn_bias", False), keys.read_moe(config)
        return {
            "norm": "rms",
            "gated": keys.names_a_gate(config) if moe else True,
            "moe": moe,
            "qkv_bias": bias,
            "dense_bias": bias,
            "mlp_bias": config.get("mlp_bias", False),
            "rope": keys.read_rope(config, style="neox"),
        }


class Qwen(Llama):
    defaults: ClassVar[Config] = {"seq_length": 8192}

    def write(self, spec: UniformStack) -> Fields:
        return super().write(spec) | {"qwen_type": "qwen3" if spec.qk_norm else "qwen2"}

    def read(self, config: Config) -> Fields:
        own = {"dense_bias": False, "qk_norm": config["qwen_type"] == "qwen3"}
        return super().read({"attn_bias": True, **config}) | own


class Gemma(Llama):
    def read(self, config: Config) -> Fields:
        return super().read({**config, "moe": None}) | {"embedding_scale": math.sqrt(config["hidden_size"])}


class Gemma2(Gemma):
    def write(self, spec: UniformStack) -> Fields:
        return super().write(spec) | {
            "query_pre_attn_scalar": round(spec.attention_scale**-2),
            "attn_logit_softcapping": spec.attention_soft_cap,
            "final_logit_softcapping": spec.logit_soft_cap,
        }

    def read(self, config: Config) -> Fields:
        return super().read(config) | {
            "norm_position": "sandwich",
            "attention_scale": config["query_pre_attn_scalar"] ** -0.5,
            "attention_soft_cap": config.get("attn_logit_softcapping"),
            "logit_soft_cap": config.get("final_logit_softcapping"),
        }

    def module_names(self, spec: UniformStack) -> dict[str, str]:
        return {
            "attention_output_norm": "post_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp_output_norm": "post_feedforward_layernorm",
        }


class Phi3(Architecture):
    pipelines = False

    def write(self, spec: UniformStack) -> Fields:
        own = keys.rope(spec) | keys.partial_rope(spec) | keys.gate(spec)
        if spec.rope and isinstance(scaling := spec.rope.scaling, LongRopeScaling):
            own |= {
                "position_embedding_type": "long_rope",
                "original_max_position_embeddings": scaling.original_max_positions,
                "longrope_scaling_short_factors": scaling.short_factors,
                "longrope_scaling_long_factors": scaling.long_factors,
            }
        return own

    def read(self, config: Config) -> Fields:
        scaling = None
        if "longrope_scaling_short_factors" in config:
            scaling = {
                "type": "longrope",
                "original_max_position_embeddings": config["original_max_position_embeddings"],
                "short_factor": config["longrope_scaling_short_factors"],
                "long_factor": config["longrope_scaling_long_factors"],
            }
        rope = keys.read_rope({**config, "rotary_scaling": scaling}, "neox", config.get("rotary_pct", 1.0))
        return {"norm": "rms", "gated": keys.names_a_gate(config), "rope": rope} | keys.derived_head_size(config)

    def joins_mlp(self, spec: UniformStack) -> bool:
        return True


class Gpt(Architecture):
    defaults: ClassVar[Config] = {"gpt_variant": "gpt2", "apply_query_key_layer_scaling": False}

    def write(self, spec: UniformStack) -> Fields:
        own = {
            "bias": spec.qkv_bias,
            "q_scaling": keys.q_scaling(spec),
            "embedding_scale": None if spec.embedding_scale == 1 else spec.embedding_scale,
        }
        return own | keys.rope(spec) | keys.partial_rope(spec) | keys.gate(spec) | keys.moe(spec)

    def read(self, config: Config) -> Fields:
        return dict.fromkeys(_ALL_BIASES, config.get("bias", True)) | {
            "gated": keys.names_a_gate(config),
            "moe": keys.read_moe(config),
            "attention_scale": keys.read_attention_scale(config),
            "embedding_scale": config.get("embedding_scale") or 1.0,
            **keys.read_positions(config, config.get("rotary_pct", 1.0)),
        }


class Falcon(Architecture):
    def write(self, spec: UniformStack) -> Fields:
        two_norms = spec.parallel_residual == "separate_norms"
        return keys.rope(spec) | {
            "bias": spec.qkv_bias,
            "parallel_attention": spec.parallel_residual is not None,
            "new_decoder_architecture": two_norms,
            "num_ln_in_parallel_attn": 2 if two_norms else None,
        }

    def read(self, config: Config) -> Fields:
        parallel = "shared_norm" if config.get("parallel_attention") else None
        if config.get("new_decoder_architecture") and config.get("num_ln_in_parallel_attn") != 1:
            parallel = "separate_norms"
        bias = config.get("bias", True)
        # A parallel layer adds its biases on every rank, before the ranks' sum.
        summed_bias = bias and not (parallel and config["mapping"].get("tp_size", 1) > 1)
        return {
            "parallel_residual": parallel,
            "qkv_bias": bias,
            "dense_bias": summed_bias,
            "mlp_bias": summed_bias,
            "norm_epsilon": 1e-5,
            **keys.read_positions({**config, "rotary_scaling": None}),
            **keys.derived_head_size(config),
        }

    def module_names(self, spec: UniformStack) -> dict[str, str]:
        return {"mlp_norm": "mlp_layernorm"} if spec.parallel_residual else {}


class GptNeoX(Architecture):
    pipelines = False

    def write(self, spec: UniformStack) -> Fields:
        own = keys.rope(spec) | keys.partial_rope(spec)
        return own | {"rotary_emb_base": own.get("rotary_base", 10000.0)}

    def read(self, config: Config) -> Fields:
        rope_keys = {"rotary_base": config["rotary_emb_base"], "rotary_scaling": None}
        return _ALL_BIASES | {
            "parallel_residual": "separate_norms",
            "norm_epsilon": 1e-5,
            "intermediate_size": 4 * config["hidden_size"],
            "rope": keys.read_rope({**config, **rope_keys}, "neox", config["rotary_pct"]),
        }

    def module_names(self, spec: UniformStack) -> dict[str, str]:
        return {"mlp_norm": "post_attention_layernorm"}


class GptJ(Architecture):
    pipelines = False

    def write(self, spec: UniformStack) -> Fields:
        return {"rotary_dim": spec.rope.dim} if spec.rope else {}

    def read(self, config: Config) -> Fields:
        return {
            "parallel_residual": "shared_norm",
            "mlp_bias": True,
            "head_bias": True,
            "norm_epsilon": 1e-5,
            "intermediate_size": 4 * config["hidden_size"],
            "rope": RopeSpec(dim=config.get("rotary_dim", 64), style="gptj"),
        }


class Opt(Architecture):
    pipelines = False

    def write(self, spec: UniformStack) -> Fields:
        return {"do_layer_norm_before": spec.norm_position == "pre"}

    def read(self, config: Config) -> Fields:
        before = config.get("do_layer_norm_before", False)
        norms = {"norm_position": "pre" if before else "post", "final_norm": before, "norm_epsilon": 1e-5}
        return _ALL_BIASES | norms | {"learned_positions": True}


class Bloom(Architecture):
    pipelines = False

    def read(self, config: Config) -> Fields:
        fixed = {"activation": "gelu_tanh", "embedding_norm": True, "alibi_scale": 1.0, "norm_epsilon": 1e-5}
        return _ALL_BIASES | fixed


class Encoder(Architecture):
    defaults: ClassVar[Config] = {"model_type": "t5"}

    def write(self, spec: UniformStack) -> Fields:
        return {
            "has_position_embedding": spec.learned_positions,
            "relative_attention": spec.relative is not None,
            "num_buckets": spec.relative.num_buckets if spec.relative else 0,
            "max_distance": spec.relative.max_distance if spec.relative else 0,
            "layernorm_type": int(spec.norm == "rms"),
            "layernorm_position": int(spec.norm_position == "post"),
            "has_embedding_layernorm": spec.embedding_norm,
            "has_model_final_layernorm": spec.final_norm,
            "has_embedding_scale": spec.embedding_scale != 1,
            "has_attention_qkvo_bias": spec.qkv_bias,
            "has_mlp_bias": spec.mlp_bias,
            "q_scaling": keys.q_scaling(spec),
            "mlp_type": int(spec.gated),
            "gated_act": spec.gated,
        }

    def read(self, config: Config) -> Fields:
        relative = None
        if config.get("relative_attention"):
            relative = RelativeSpec(num_buckets=config["num_buckets"], max_distance=config["max_distance"])
        return {
            "causal": False,
            "learned_positions": config.get("has_position_embedding", False),
            "relative": relative,
            "norm": "rms" if config.get("layernorm_type") == 1 else "layer",
            "norm_position": "post" if config.get("layernorm_position") == 1 else "pre",
            "embedding_norm": config.get("has_embedding_layernorm", False),
            "final_norm": config.get("has_model_final_layernorm", False),
            "embedding_scale": math.sqrt(config["hidden_size"]) if config.get("has_embedding_scale") else 1.0,
            "qkv_bias": config.get("has_attention_qkvo_bias", False),
            "dense_bias": config.get("has_attention_qkvo_bias", False),
            "mlp_bias": config.get("has_mlp_bias", False),
            "attention_scale": keys.read_attention_scale(config),
            "gated": bool(config.get("mlp_type")),
        }

    def module_names(self, spec: UniformStack) -> dict[str, str]:
        return {"attention_norm": "attention_layernorm", "mlp_norm": "mlp_layernorm"}


class Decoder(Encoder):
    defaults: ClassVar[Config] = {"model_type": "t5", "skip_cross_kv": False, "use_implicit_relative_attention": False}

    def write(self, spec: UniformStack) -> Fields:
        return super().write(spec) | {
            "rescale_before_lm_head": spec.head_scale != 1,
            "has_lm_head_bias": spec.head_bias,
            "encoder_hidden_size": spec.encoder_hidden_size,
            # These two size the cross-attention cache, which has the decoder's heads.
            "encoder_num_heads": spec.num_heads,
            "encoder_head_size": spec.head_size,
        }

    def read(self, config: Config) -> Fields:
        return super().read(config) | {
            "causal": True,
            # Cross-attention has one matrix for q, k and v, so the encoder must be as wide as the decoder.
            "encoder_hidden_size": config["hidden_size"],
            "head_scale": config["hidden_size"] ** -0.5 if config.get("rescale_before_lm_head") else 1.0,
            "head_bias": config.get("has_lm_head_bias", False),
        }

    def module_names(self, spec: UniformStack) -> dict[str, str]:
        return super().module_names(spec) | {
            "attention": "self_attention",
            "attention_norm": "self_attention_layernorm",
        }


# By their keys in TensorRT-LLM's `MODEL_MAP`.
ARCHITECTURES: dict[str, Architecture] = {
    **dict.fromkeys(("LlamaForCausalLM", "MistralForCausalLM", "MixtralForCausalLM"), Llama()),
    **dict.fromkeys(("Qwen2ForCausalLM", "Qwen3ForCausalLM", "QWenForCausalLM"), Qwen()),
    **dict.fromkeys(("GPTForCausalLM", "GPT2LMHeadModel", "GPTBigCodeForCausalLM"), Gpt()),
    **dict.fromkeys(("Starcoder2ForCausalLM", "NemotronForCausalLM"), Gpt()),
    "GemmaForCausalLM": Gemma(),
    "Gemma2ForCausalLM": Gemma2(),
    "Phi3ForCausalLM": Phi3(),
    "FalconForCausalLM": Falcon(),
    "GPTNeoXForCausalLM": GptNeoX(),
    "GPTJForCausalLM": GptJ(),
    "OPTForCausalLM": Opt(),
    "BloomForCausalLM": Bloom(),
    "EncoderModel": Encoder(),
    "DecoderModel": Decoder(),
}

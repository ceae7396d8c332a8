"""Decoders in GPT's line: layer norms with biases, and an MLP without a gate."""

from typing import Any

from msgspec.structs import replace

from model_formats.families.hf_config import HfConfig, Mapped, Tensors, decoder_only, embedding_and_head, prefix_of
from model_formats.families.rules import Rule, fused_qkv, layer_rules, qkv_rules, rows, transposed
from model_formats.spec.rope import RopeSpec
from model_formats.spec.stack import StackSpec

_Names = dict[str, Rule | str]
# Causal masks that older versions of transformers saved with the weights.
_MASKS = ("*.attn.bias", "*.attn.masked_bias", "*.attention.bias", "*.attention.masked_bias")
_MEGATRON_MLP: _Names = {"mlp.fc": "mlp.dense_h_to_4h", "mlp.proj": "mlp.dense_4h_to_h"}
_MEGATRON_NORMS: _Names = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_GPT2_LINEARS = {"attention.dense": "attn.c_proj", "mlp.fc": "mlp.c_fc", "mlp.proj": "mlp.c_proj"}


def gpt2(config: HfConfig, tensors: Tensors) -> Mapped:
    config.only("scale_attn_by_inverse_layer_idx", False)
    spec = _gpt2_spec(config, "GPT2LMHeadModel", "gelu_new")
    names: _Names = {module: Rule(source, transposed) for module, source in _GPT2_LINEARS.items()}
    for part in "qkv":
        names[f"attention.{part}"] = Rule("attn.c_attn", lambda tensor, part=part: fused_qkv(spec, part)(tensor.t()))
    return _gpt2_mapped(spec, names, config, tensors, "gpt2")


def starcoder(config: HfConfig, tensors: Tensors) -> Mapped:
    spec = _gpt2_spec(config, "GPTBigCodeForCausalLM", "gelu_pytorch_tanh")
    spec = replace(spec, num_kv_heads=1) if config.flag("multi_query", True) else spec
    names = qkv_rules(spec, "attn.c_attn", spec.num_kv_heads) | _GPT2_LINEARS
    return _gpt2_mapped(spec, names, config, tensors, "starcoder")


def _gpt2_spec(config: HfConfig, architecture: str, activation: str) -> StackSpec:
    config.only("add_cross_attention", False)
    spec = _spec(config, architecture, "n_inner", learned_positions=True)
    scale = spec.attention_scale if config.flag("scale_attn_weights", True) else 1.0
    return replace(spec, activation=config.activation("activation_function", activation), attention_scale=scale)


def _gpt2_mapped(spec: StackSpec, names: _Names, config: HfConfig, tensors: Tensors, variant: str) -> Mapped:
    root = prefix_of(tensors, "transformer.")
    rules = layer_rules(f"{root}h.{{i}}.", names | {"attention_norm": "ln_1", "mlp_norm": "ln_2"})
    rules |= {"position_embedding": f"{root}wpe", "final_norm": f"{root}ln_f"}
    keys = {"gpt_variant": variant}
    return decoder_only(spec, rules, config, tensors, f"{root}wte", tie=True, keys=keys, ignored=_MASKS)


def gptj(config: HfConfig, tensors: Tensors) -> Mapped:
    spec = _spec(config, "GPTJForCausalLM", "n_inner", qkv_bias=False, dense_bias=False, head_bias=True)
    spec = replace(
        spec,
        activation=config.activation("activation_function", "gelu_new"),
        parallel_residual="shared_norm",
        rope=RopeSpec(dim=int(config.optional("rotary_dim", 64) or spec.head_size), style="gptj"),
    )
    root = prefix_of(tensors, "transformer.")
    names: _Names = {f"attention.{part}": f"attn.{part}_proj" for part in "qkv"}
    names |= {"attention.dense": "attn.out_proj", "attention_norm": "ln_1"}
    rules = layer_rules(f"{root}h.{{i}}.", names | {"mlp.fc": "mlp.fc_in", "mlp.proj": "mlp.fc_out"})
    rules |= {"final_norm": f"{root}ln_f", "head.bias": "lm_head.bias"}
    return decoder_only(spec, rules, config, tensors, f"{root}wte", ignored=_MASKS)


def gpt_neox(config: HfConfig, tensors: Tensors) -> Mapped:
    bias = config.flag("attention_bias", True)
    spec = _spec(config, "GPTNeoXForCausalLM", "intermediate_size", qkv_bias=bias, dense_bias=bias)
    parallel = config.flag("use_parallel_residual", True)
    spec = replace(
        spec,
        # TensorRT-LLM's own class for this family is always parallel.
        architecture=spec.architecture if parallel else "GPTForCausalLM",
        parallel_residual="separate_norms" if parallel else None,
        activation=config.activation("hidden_act", "gelu"),
        norm_epsilon=config.number("layer_norm_eps", 1e-5),
        **config.rope(
            spec.head_size, spec.max_positions, config.number("rotary_emb_base", 1e4), config.number("rotary_pct", 0.25)
        ),
    )
    root = prefix_of(tensors, "gpt_neox.")
    names = qkv_rules(spec, "attention.query_key_value", spec.num_heads) | {"attention.dense": "attention.dense"}
    rules = layer_rules(f"{root}layers.{{i}}.", names | _MEGATRON_MLP | _MEGATRON_NORMS)
    rules["final_norm"] = f"{root}final_layer_norm"
    head = "lm_head" if "lm_head.weight" in tensors else "embed_out"
    return decoder_only(spec, rules, config, tensors, f"{root}embed_in", head, ignored=_MASKS)


def falcon(config: HfConfig, tensors: Tensors) -> Mapped:
    bias, grouped = config.flag("bias", False), config.flag("new_decoder_architecture", False)
    spec = _spec(config, "FalconForCausalLM", "ffn_hidden_size", qkv_bias=bias, dense_bias=bias, mlp_bias=bias)
    spec = replace(spec, activation=config.activation("activation", "gelu"))
    if grouped or config.flag("multi_query", True):
        spec = replace(spec, num_kv_heads=config.size("num_kv_heads", spec.num_heads) if grouped else 1)
    if config.flag("alibi", False):
        spec = replace(spec, alibi_scale=spec.attention_scale)
    else:
        spec = replace(spec, **config.rope(spec.head_size, spec.max_positions))
    norms = _MEGATRON_NORMS
    if grouped and config.size("num_ln_in_parallel_attn", 2) == 2:
        spec = replace(spec, parallel_residual="separate_norms")
        norms = {"attention_norm": "ln_attn", "mlp_norm": "ln_mlp"}
    elif grouped or config.flag("parallel_attn", True):
        spec = replace(spec, parallel_residual="shared_norm")
    return _bloom_mapped(spec, norms, config, tensors)


def bloom(config: HfConfig, tensors: Tensors) -> Mapped:
    config.only("apply_residual_connection_post_layernorm", False)
    if config.size("pretraining_tp", 1) > 1:
        # With both, transformers leaves out two biases of each layer.
        config.only("slow_but_exact", False)
    spec = _spec(config, "BloomForCausalLM", "", activation="gelu_tanh", alibi_scale=1.0, embedding_norm=True)
    return _bloom_mapped(spec, _MEGATRON_NORMS, config, tensors)


def _bloom_mapped(spec: StackSpec, norms: _Names, config: HfConfig, tensors: Tensors) -> Mapped:
    root = prefix_of(tensors, "transformer.")
    names = qkv_rules(spec, "self_attention.query_key_value", spec.num_kv_heads) | _MEGATRON_MLP | norms
    rules = layer_rules(f"{root}h.{{i}}.", names | {"attention.dense": "self_attention.dense"})
    rules |= {"embedding_norm": f"{root}word_embeddings_layernorm", "final_norm": f"{root}ln_f"}
    return decoder_only(spec, rules, config, tensors, f"{root}word_embeddings", tie=True)


def opt(config: HfConfig, tensors: Tensors) -> Mapped:
    config.only("layer_norm_elementwise_affine", True)
    bias, before = config.flag("enable_bias", True), config.flag("do_layer_norm_before", True)
    spec = replace(
        _spec(config, "OPTForCausalLM", "ffn_dim", qkv_bias=bias, dense_bias=bias, mlp_bias=bias),
        activation=config.activation("activation_function", "relu"),
        learned_positions=True,
        norm_position="pre" if before else "post",
        final_norm=before and not config.flag("_remove_final_layer_norm", False),
    )
    root = prefix_of(tensors, "model.") + "decoder."
    names: _Names = {f"attention.{part}": f"self_attn.{part}_proj" for part in "qkv"}
    names |= {"attention.dense": "self_attn.out_proj", "attention_norm": "self_attn_layer_norm"}
    rules = layer_rules(
        f"{root}layers.{{i}}.", names | {"mlp.fc": "fc1", "mlp.proj": "fc2", "mlp_norm": "final_layer_norm"}
    )
    rules |= {"position_embedding": Rule(f"{root}embed_positions", rows(2)), "final_norm": f"{root}final_layer_norm"}
    if config.size("word_embed_proj_dim", spec.hidden_size) != spec.hidden_size:
        # A narrow embedding is projected in and out; both projections fold into the tables beside them.
        tables = embedding_and_head(config, tensors, f"{root}embed_tokens", "lm_head", tie=True)
        rules["embedding"] = Rule(
            (tables["embedding"], f"{root}project_in"), lambda table, into: table.float() @ into.float().t()
        )
        rules["head"] = Rule((tables["head"], f"{root}project_out"), lambda table, out: table.float() @ out.float())
    return decoder_only(spec, rules, config, tensors, f"{root}embed_tokens", tie=True)


def _spec(config: HfConfig, architecture: str, mlp_key: str, **fields: Any) -> StackSpec:
    """Where a config has two spellings of a size, transformers takes the one listed first here."""
    hidden = config.size("n_embed hidden_size n_embd")
    heads = config.size("num_attention_heads n_head")
    head_size = max(hidden // heads, 1)
    spec = StackSpec(
        architecture=architecture,
        dtype="float32",
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        intermediate_size=config.size(mlp_key, 4 * hidden),
        num_layers=config.size("num_hidden_layers n_layer"),
        num_heads=heads,
        num_kv_heads=heads,
        head_size=head_size,
        max_positions=config.size("max_position_embeddings n_positions seq_length", 2048),
        norm="layer",
        norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        activation="gelu",
        qkv_bias=True,
        dense_bias=True,
        mlp_bias=True,
        attention_scale=head_size**-0.5,
    )
    return replace(spec, **fields)

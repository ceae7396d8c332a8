"""Decoders in GPT's line: layer norms with biases, and an MLP without a gate."""

from typing import Any

from msgspec.structs import replace

from model_formats.families.hf_config import HfConfig, Mapped, Tensors, decoder_only, embedding_and_head, prefix_of
from model_formats.families.rules import Rule, fused_qkv, layer_rules, qkv_rules, rows, transposed
from model_formats.spec.attention import QKV, Attention
from model_formats.spec.feed_forward import Activation, Mlp, mlp
from model_formats.spec.rope import RopeSpec
from model_formats.spec.stack import Layer, StackSpec

_Names = dict[str, Rule | str]
# Causal masks that older versions of transformers saved with the weights.
_MASKS = ("*.attn.bias", "*.attn.masked_bias", "*.attention.bias", "*.attention.masked_bias")
_MEGATRON_MLP: _Names = {"mlp.up_proj": "mlp.dense_h_to_4h", "mlp.down_proj": "mlp.dense_4h_to_h"}
_MEGATRON_NORMS: _Names = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_GPT2_LINEARS = {"attention.o_proj": "attn.c_proj", "mlp.up_proj": "mlp.c_fc", "mlp.down_proj": "mlp.c_proj"}


def gpt2(config: HfConfig, tensors: Tensors) -> Mapped:
    config.only("scale_attn_by_inverse_layer_idx", False)
    attention = _gpt2_attention(config)
    spec = _gpt2_spec(config, "GPT2LMHeadModel", attention, "gelu_new")
    names: _Names = {module: Rule(source, transposed) for module, source in _GPT2_LINEARS.items()}
    for part in QKV:
        names[f"attention.{part}"] = Rule("attn.c_attn", lambda fused, part=part: fused_qkv(attention, part)(fused.t()))
    return _gpt2_mapped(spec, names, config, tensors, "gpt2")


def starcoder(config: HfConfig, tensors: Tensors) -> Mapped:
    attention = _gpt2_attention(config)
    attention = replace(attention, num_kv_heads=1) if config.flag("multi_query", True) else attention
    spec = _gpt2_spec(config, "GPTBigCodeForCausalLM", attention, "gelu_pytorch_tanh")
    names = qkv_rules(attention, "attn.c_attn", attention.num_kv_heads) | _GPT2_LINEARS
    return _gpt2_mapped(spec, names, config, tensors, "starcoder")


def _gpt2_attention(config: HfConfig) -> Attention:
    config.only("add_cross_attention", False)
    attention = _attention(config)
    return attention if config.flag("scale_attn_weights", True) else replace(attention, scale=1.0)


def _gpt2_spec(config: HfConfig, architecture: str, attention: Attention, activation: str) -> StackSpec:
    feed_forward = _mlp(config, "n_inner", config.activation("activation_function", activation))
    return _spec(config, architecture, attention, feed_forward, learned_positions=True)


def _gpt2_mapped(spec: StackSpec, names: _Names, config: HfConfig, tensors: Tensors, variant: str) -> Mapped:
    root = prefix_of(tensors, "transformer.")
    rules = layer_rules(f"{root}h.{{i}}.", names | {"attention_norm": "ln_1", "mlp_norm": "ln_2"})
    rules |= {"position_embedding": f"{root}wpe", "final_norm": f"{root}ln_f"}
    keys = {"gpt_variant": variant}
    return decoder_only(spec, rules, config, tensors, f"{root}wte", tie=True, keys=keys, ignored=_MASKS)


def gptj(config: HfConfig, tensors: Tensors) -> Mapped:
    attention = _attention(config, bias=False)
    rope = RopeSpec(dim=int(config.optional("rotary_dim", 64) or attention.head_size), style="gptj")
    feed_forward = _mlp(config, "n_inner", config.activation("activation_function", "gelu_new"))
    spec = _spec(config, "GPTJForCausalLM", replace(attention, rope=rope), feed_forward)
    spec = replace(spec, parallel_residual="shared_norm", head_bias=True)
    root = prefix_of(tensors, "transformer.")
    names: _Names = {f"attention.{part}": f"attn.{part}" for part in QKV}
    names |= {"attention.o_proj": "attn.out_proj", "attention_norm": "ln_1"}
    rules = layer_rules(f"{root}h.{{i}}.", names | {"mlp.up_proj": "mlp.fc_in", "mlp.down_proj": "mlp.fc_out"})
    rules |= {"final_norm": f"{root}ln_f", "head.bias": "lm_head.bias"}
    return decoder_only(spec, rules, config, tensors, f"{root}wte", ignored=_MASKS)


def gpt_neox(config: HfConfig, tensors: Tensors) -> Mapped:
    attention = _attention(config, bias=config.flag("attention_bias", True))
    base, share = config.number("rotary_emb_base", 1e4), config.number("rotary_pct", 0.25)
    attention = replace(attention, rope=config.rope(attention.head_size, _positions(config), base, share))
    parallel = config.flag("use_parallel_residual", True)
    spec = _spec(
        config,
        # TensorRT-LLM's own class for this family is always parallel.
        "GPTNeoXForCausalLM" if parallel else "GPTForCausalLM",
        attention,
        _mlp(config, "intermediate_size", config.activation("hidden_act", "gelu")),
        parallel_residual="separate_norms" if parallel else None,
        norm_epsilon=config.number("layer_norm_eps", 1e-5),
    )
    root = prefix_of(tensors, "gpt_neox.")
    names = qkv_rules(attention, "attention.query_key_value", attention.num_heads)
    names["attention.o_proj"] = "attention.dense"
    rules = layer_rules(f"{root}layers.{{i}}.", names | _MEGATRON_MLP | _MEGATRON_NORMS)
    rules["final_norm"] = f"{root}final_layer_norm"
    head = "lm_head" if "lm_head.weight" in tensors else "embed_out"
    return decoder_only(spec, rules, config, tensors, f"{root}embed_in", head, ignored=_MASKS)


def falcon(config: HfConfig, tensors: Tensors) -> Mapped:
    bias, grouped = config.flag("bias", False), config.flag("new_decoder_architecture", False)
    attention = _attention(config, bias)
    if grouped or config.on_if_absent("multi_query"):
        attention = replace(attention, num_kv_heads=config.size("num_kv_heads", attention.num_heads) if grouped else 1)
    if config.flag("alibi", False):
        attention = replace(attention, alibi_scale=attention.scale)
    else:
        attention = replace(attention, rope=config.rope(attention.head_size, _positions(config)))
    feed_forward = _mlp(config, "ffn_hidden_size", config.activation("activation", "gelu"), bias)
    spec = _spec(config, "FalconForCausalLM", attention, feed_forward)
    norms = _MEGATRON_NORMS
    if grouped and config.size("num_ln_in_parallel_attn", 2) == 2:
        spec = replace(spec, parallel_residual="separate_norms")
        norms = {"attention_norm": "ln_attn", "mlp_norm": "ln_mlp"}
    elif grouped or config.on_if_absent("parallel_attn"):
        spec = replace(spec, parallel_residual="shared_norm")
    return _bloom_mapped(spec, norms, config, tensors)


def bloom(config: HfConfig, tensors: Tensors) -> Mapped:
    config.only("apply_residual_connection_post_layernorm", False)
    if config.size("pretraining_tp", 1) > 1:
        # With both, transformers leaves out two biases of each layer.
        config.only("slow_but_exact", False)
    attention = replace(_attention(config), alibi_scale=1.0)
    spec = _spec(config, "BloomForCausalLM", attention, _mlp(config, "", "gelu_tanh"), embedding_norm=True)
    return _bloom_mapped(spec, _MEGATRON_NORMS, config, tensors)


def _bloom_mapped(spec: StackSpec, norms: _Names, config: HfConfig, tensors: Tensors) -> Mapped:
    root = prefix_of(tensors, "transformer.")
    attention = spec.blocks(Attention)[0]
    names = qkv_rules(attention, "self_attention.query_key_value", attention.num_kv_heads) | _MEGATRON_MLP | norms
    rules = layer_rules(f"{root}h.{{i}}.", names | {"attention.o_proj": "self_attention.dense"})
    rules |= {"embedding_norm": f"{root}word_embeddings_layernorm", "final_norm": f"{root}ln_f"}
    return decoder_only(spec, rules, config, tensors, f"{root}word_embeddings", tie=True)


def opt(config: HfConfig, tensors: Tensors) -> Mapped:
    config.only("layer_norm_elementwise_affine", True)
    bias, before = config.flag("enable_bias", True), config.flag("do_layer_norm_before", True)
    spec = _spec(
        config,
        "OPTForCausalLM",
        _attention(config, bias),
        _mlp(config, "ffn_dim", config.activation("activation_function", "relu"), bias),
        learned_positions=True,
        norm_position="pre" if before else "post",
        final_norm=before and not config.flag("_remove_final_layer_norm", False),
    )
    root = prefix_of(tensors, "model.") + "decoder."
    names: _Names = {f"attention.{part}": f"self_attn.{part}" for part in QKV}
    names |= {"attention.o_proj": "self_attn.out_proj", "attention_norm": "self_attn_layer_norm"}
    rules = layer_rules(
        f"{root}layers.{{i}}.", names | {"mlp.up_proj": "fc1", "mlp.down_proj": "fc2", "mlp_norm": "final_layer_norm"}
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


def _hidden_size(config: HfConfig) -> int:
    """Where a config has two spellings of a size, transformers takes the one listed first here."""
    return config.size("n_embed hidden_size n_embd")


def _positions(config: HfConfig) -> int:
    return config.size("max_position_embeddings n_positions seq_length", 2048)


def _attention(config: HfConfig, bias: bool = True) -> Attention:
    heads = config.size("num_attention_heads n_head")
    size = max(_hidden_size(config) // heads, 1)
    return Attention(num_heads=heads, num_kv_heads=heads, head_size=size, scale=size**-0.5).with_matrices(bias=bias)


def _mlp(config: HfConfig, size_key: str, activation: Activation, bias: bool = True) -> Mlp:
    return mlp(config.size(size_key, 4 * _hidden_size(config)), activation, bias=bias)


def _spec(config: HfConfig, architecture: str, attention: Attention, feed_forward: Mlp, **fields: Any) -> StackSpec:
    spec = StackSpec(
        architecture=architecture,
        dtype="float32",
        vocab_size=config.size("vocab_size"),
        hidden_size=_hidden_size(config),
        max_positions=config.context_length(attention.rope, _positions(config)),
        norm="layer",
        norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        layers=Layer(mixer=attention, feed_forward=feed_forward).repeated(config.size("num_hidden_layers n_layer")),
    )
    return replace(spec, **fields)

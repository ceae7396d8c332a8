"""BERT and the encoders that follow it. They have no decoder: each ends in a pooler, and embeds or classifies."""

from collections.abc import Mapping

from msgspec.structs import replace

from model_formats.families.hf_config import HfConfig, Mapped, Tensors, prefix_of
from model_formats.families.poolers import Head, is_classifier, with_classifier, with_mean
from model_formats.families.rules import Rule, Stack, layer_rules, rows, transposed
from model_formats.spec.attention import QKV, Attention
from model_formats.spec.feed_forward import mlp
from model_formats.spec.stack import Layer, RelativeSpec, StackSpec

Names = dict[str, Rule | str]
# Buffers, and the heads of other tasks.
_UNUSED = ("*embeddings.position_ids", "*embeddings.token_type_ids", "cls.*", "lm_head.*", "vocab_*", "qa_outputs.*")
_MLP: Names = {"mlp.up_proj": "intermediate.dense", "mlp.down_proj": "output.dense", "mlp_norm": "output.LayerNorm"}
_BERT: Names = {
    **{f"attention.{name}": f"attention.self.{own}" for name, own in zip(QKV, ("query", "key", "value"), strict=True)},
    "attention.o_proj": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    **_MLP,
}
_MPNET: Names = {
    **{f"attention.{letter}_proj": f"attention.attn.{letter}" for letter in "qkvo"},
    "attention_norm": "attention.LayerNorm",
    **_MLP,
}
_DISTILBERT: Names = {
    **{f"attention.{letter}_proj": f"attention.{letter}_lin" for letter in "qkv"},
    "attention.o_proj": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "mlp.up_proj": "ffn.lin1",
    "mlp.down_proj": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}
_ROBERTA_HEAD: Head = (("classifier.dense", "tanh"), ("classifier.out_proj", None))
# MPNet's are fixed in its code.
_MPNET_BIAS = RelativeSpec(num_buckets=32, max_distance=128)
_MPNET_FIRST_POSITION = 2


def bert(config: HfConfig, tensors: Tensors) -> Mapped:
    root = prefix_of(tensors, "bert.")
    spec = replace(_spec(config, "BertModel", 30522), token_types=config.size("type_vocab_size", 2))
    stack = Stack(spec, _rules(root, "encoder", _BERT, tensors))
    return _mapped(stack, config, root, ((f"{root}pooler.dense", "tanh"), ("classifier", None)))


def roberta(config: HfConfig, tensors: Tensors) -> Mapped:
    """Also XLM-R and CamemBERT. Their positions begin after the padding token's id."""
    root, first = prefix_of(tensors, "roberta."), 1 + config.get("pad_token_id", int, 1)
    spec = replace(_spec(config, "RobertaModel", 50265, first), token_types=config.size("type_vocab_size", 2))
    return _mapped(Stack(spec, _rules(root, "encoder", _BERT, tensors, first)), config, root, _ROBERTA_HEAD)


def mpnet(config: HfConfig, tensors: Tensors) -> Mapped:
    config.only("relative_attention_num_buckets", _MPNET_BIAS.num_buckets)
    root = prefix_of(tensors, "mpnet.")
    spec = replace(_spec(config, "MPNetModel", 30527, _MPNET_FIRST_POSITION), relative=_MPNET_BIAS)
    rules = _rules(root, "encoder", _MPNET, tensors, _MPNET_FIRST_POSITION)
    rules["relative_bias"] = Rule(f"{root}encoder.relative_attention_bias", transposed)
    return _mapped(Stack(spec, rules), config, root, _ROBERTA_HEAD)


def distilbert(config: HfConfig, tensors: Tensors) -> Mapped:
    root = prefix_of(tensors, "distilbert.")
    as_bert = {
        "hidden_size": config.size("dim", 768),
        "intermediate_size": config.size("hidden_dim", 3072),
        "num_attention_heads": config.size("n_heads", 12),
        "num_hidden_layers": config.size("n_layers", 6),
        "hidden_act": config.get("activation", str, "gelu"),
        "layer_norm_eps": 1e-12,
    }
    spec = _spec(config.with_values({**config.values, **as_bert}), "DistilBertModel", 30522)
    stack = Stack(spec, _rules(root, "transformer", _DISTILBERT, tensors))
    return _mapped(stack, config, root, (("pre_classifier", "relu"), ("classifier", None)))


ENCODERS = {
    "bert": bert,
    "camembert": roberta,
    "distilbert": distilbert,
    "mpnet": mpnet,
    "roberta": roberta,
    "xlm-roberta": roberta,
}


def unplaced_id(config: HfConfig) -> int | None:
    """The padding token, in a family where transformers gives it no position."""
    family = ENCODERS.get(config.get("model_type", str, ""))
    if family is mpnet:
        return _MPNET_FIRST_POSITION - 1
    return config.get("pad_token_id", int, 1) if family is roberta else None


def _spec(config: HfConfig, architecture: str, vocab_size: int, first_position: int = 0) -> StackSpec:
    config.only("position_embedding_type", "absolute")
    config.only("is_decoder", False)
    config.only("add_cross_attention", False)
    hidden, heads = config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    head_size = max(hidden // heads, 1)
    attention = Attention(num_heads=heads, num_kv_heads=heads, head_size=head_size, scale=head_size**-0.5)
    layer = Layer(
        mixer=attention.with_matrices(bias=True),
        feed_forward=mlp(config.size("intermediate_size", 3072), config.activation("hidden_act", "gelu"), bias=True),
    )
    return StackSpec(
        architecture=architecture,
        dtype="float32",
        causal=False,
        vocab_size=config.size("vocab_size", vocab_size),
        hidden_size=hidden,
        max_positions=config.size("max_position_embeddings", 512) - first_position,
        norm="layer",
        norm_epsilon=config.number("layer_norm_eps", 1e-12),
        norm_position="post",
        embedding_norm=True,
        final_norm=False,
        learned_positions=True,
        layers=layer.repeated(config.size("num_hidden_layers", 12)),
    )


def _rules(root: str, layers: str, names: Names, tensors: Tensors, first_position: int = 0) -> Names:
    rules = layer_rules(f"{root}{layers}.layer.{{i}}.", names)
    rules |= {
        "embedding": f"{root}embeddings.word_embeddings",
        "position_embedding": Rule(f"{root}embeddings.position_embeddings", rows(first_position)),
        "token_type_embedding": f"{root}embeddings.token_type_embeddings",
        "embedding_norm": f"{root}embeddings.LayerNorm",
    }
    return rules | _tensorflow_norms(rules) if f"{rules['embedding_norm']}.gamma" in tensors else rules


def _tensorflow_norms(rules: Mapping[str, Rule | str]) -> Names:
    """The first releases kept these names."""
    return {
        f"{name}.{suffix}": f"{source}.{own}"
        for name, source in rules.items()
        if name.endswith("_norm")
        for suffix, own in (("weight", "gamma"), ("bias", "beta"))
    }


def _mapped(stack: Stack, config: HfConfig, root: str, head: Head) -> Mapped:
    if is_classifier(config):
        # Only BERT's classifier reads the model's own pooler.
        unused = [] if "pooler." in head[0][0] else [f"{root}pooler.*"]
        return Mapped(decoder=with_classifier(stack, config, "cls", head), ignored=(*_UNUSED, *unused))
    return Mapped(decoder=with_mean(stack), ignored=(*_UNUSED, f"{root}pooler.*", "classifier.*", "pre_classifier.*"))

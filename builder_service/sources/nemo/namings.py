"""A model in memory may have Megatron's tensor names or Hugging Face's, whichever config describes it."""

from collections.abc import Mapping
from dataclasses import replace

from builder_service.sources.base import Source
from builder_service.sources.nemo import family
from model_formats.families.hf_config import HfConfig
from model_formats.families.registry import FAMILIES
from model_formats.families.rules import Stack, plus_one, rule_for
from model_formats.nemo.names import EMBEDDING, canonical_name
from model_formats.nemo.weights import Weights
from model_formats.spec.attention import Attention
from model_formats.spec.feed_forward import Experts, FeedForward
from model_formats.spec.stack import StackSpec
from model_formats.tensor_files import LazyTensor


def with_megatron_names(source: Source) -> Source:
    """A Hugging Face source, read by Megatron's names if its tensors have those."""
    if source.encoder or not any(name.endswith(EMBEDDING) for name in source.tensors):
        return source
    weights = Weights({canonical_name(name): tensor for name, tensor in source.tensors.items()})
    spec = source.decoder.spec
    centred = rule_for(source.decoder.rules, "final_norm.weight").transform is plus_one
    stack = Stack(spec, family.rules(spec, weights, centred), source.decoder.config)
    return replace(source, format="nemo", decoder=stack, tensors=weights.tensors, ignored=family.ignored(spec))


def hugging_face_names(spec: StackSpec, tensors: Mapping[str, LazyTensor]) -> tuple[Stack, list[str]] | None:
    """The stack of a NeMo config, and the tensors to ignore, if the tensors have the names of Llama's kin."""
    if not any(name.endswith("embed_tokens.weight") for name in tensors):
        return None
    feed_forward = spec.blocks(FeedForward)[0]
    if spec.norm == "layer":
        kind = "nemotron" if feed_forward.activation == "squared_relu" else "starcoder2"
    else:
        kind = "mixtral" if spec.blocks(Experts) else "llama" if spec.embedding_scale == 1 else "gemma"
    # Only the table of names is taken, and that depends on little of the config.
    config = {
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": feed_forward.intermediate_size,
        "num_hidden_layers": spec.num_layers,
        "num_attention_heads": spec.blocks(Attention)[0].num_heads,
        "tie_word_embeddings": spec.tied_head,
    }
    mapped = FAMILIES[kind](HfConfig(config), tensors)
    return Stack(spec, mapped.decoder.rules), list(mapped.ignored)

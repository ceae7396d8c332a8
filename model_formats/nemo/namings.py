"""A model in memory may have Megatron's tensor names or Hugging Face's, whichever config describes it."""

from collections.abc import Mapping

from model_formats.families.hf_config import HfConfig
from model_formats.families.registry import FAMILIES
from model_formats.families.rules import Stack, plus_one, rule_for
from model_formats.nemo import family
from model_formats.nemo.weights import Weights
from model_formats.spec.attention import Attention
from model_formats.spec.feed_forward import Experts, FeedForward
from model_formats.spec.stack import StackSpec
from model_formats.tensor_files import LazyTensor


def megatron_names(stack: Stack, weights: Weights) -> Stack:
    """A Hugging Face family's stack, read by Megatron's names."""
    centred = rule_for(stack.rules, "final_norm.weight").transform is plus_one
    return Stack(stack.spec, family.rules(stack.spec, weights, centred), stack.config)


def hugging_face_names(spec: StackSpec, tensors: Mapping[str, LazyTensor]) -> tuple[Stack, list[str]]:
    """The stack, read by the names of Llama's kin, and the tensors to ignore."""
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

"""A Hugging Face config may come with the tensors of a Megatron model in memory."""

from dataclasses import replace

from builder_service.sources.base import Source
from model_formats.nemo import family
from model_formats.nemo.names import EMBEDDING, canonical_name
from model_formats.nemo.namings import megatron_names
from model_formats.nemo.weights import Weights


def with_megatron_names(source: Source) -> Source:
    """A Hugging Face source, read by Megatron's names if its tensors have those."""
    if source.encoder or not any(name.endswith(EMBEDDING) for name in source.tensors):
        return source
    weights = Weights({canonical_name(name): tensor for name, tensor in source.tensors.items()})
    stack = megatron_names(source.decoder, weights)
    return replace(source, format="nemo", decoder=stack, tensors=weights.tensors, ignored=family.ignored(stack.spec))

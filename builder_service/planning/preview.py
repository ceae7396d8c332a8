"""Refuse a Hugging Face model by its config and its index of shards, before its weights are downloaded or hashed."""

from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from builder_service.compile.remote_code import require_known_type
from builder_service.planning.outline import outline, refuse
from builder_service.sources.quantized.schemes import refuse_unsupported
from model_formats.families.hf_config import HfConfig
from model_formats.families.poolers import is_classifier, pooled
from model_formats.families.registry import FAMILIES, UPSTREAM_TYPES, map_model
from model_formats.generation_defaults import GenerationDefaults
from service_core.options.build import BuildOptions
from service_core.textfiles import read_json

# Read if they lie beside the config.
INDEXES = "*.index.json"


def preview_config(
    path: Path, options: BuildOptions, upstream_converts: bool = False, listing: Collection[str] = ()
) -> None:
    """`upstream_converts` says that TensorRT-LLM's own converter would get an architecture that we do not know.

    `listing` names all of the source's files.
    """
    config = HfConfig(read_json(path))
    upstream_converts &= options.implementation != "transformers"
    if upstream_converts and (model_type := config.get("model_type", str, "")) not in FAMILIES.keys() - UPSTREAM_TYPES:
        require_known_type(model_type)
        return
    refuse_unsupported(path.parent, config)
    if options.task not in (None, "generate") or is_classifier(config):
        mapped = pooled(map_model(config, {}, "tuned"), config)
    else:
        mapped = map_model(config, {}, options.implementation)
    # Only the weights say whether the head is tied, and another file may name the decoder's start token.
    planned = outline(
        mapped.encoder,
        mapped.decoder,
        replace(options, use_embedding_sharing=False),
        generation=GenerationDefaults(decoder_start_id=0),
        virtual_tokens=mapped.virtual_tokens,
        complaints=config.complaints,
    )
    refuse(planned.complaints)

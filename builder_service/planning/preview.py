"""Refuse a Hugging Face model by its config alone, before its weights are downloaded or hashed."""

from pathlib import Path

from msgspec.structs import replace

from builder_service.compile.remote_code import require_known_type
from builder_service.planning.outline import outline, refuse
from model_formats.families.hf_config import HfConfig
from model_formats.families.registry import FAMILIES, UPSTREAM_TYPES, family_of, unsupported_quantization
from model_formats.generation_defaults import GenerationDefaults
from service_core.options.build import BuildOptions
from service_core.textfiles import read_json

# Their weights are packed. Methods from which training tools return to floats, leaving the config as it was, are
# judged by the weights.
_PACKED_METHODS = ("aqlm", "awq", "gptq")


def preview_config(path: Path, options: BuildOptions, upstream_converts: bool = False) -> None:
    """`upstream_converts` says that TensorRT-LLM's own converter would get an architecture that we do not know."""
    config = HfConfig(read_json(path))
    if upstream_converts and (model_type := config.get("model_type", str, "")) not in FAMILIES.keys() - UPSTREAM_TYPES:
        require_known_type(model_type)
        return
    mapped = family_of(config)(config, {})
    if (method := config.section("quantization_config").values.get("quant_method")) in _PACKED_METHODS:
        raise unsupported_quantization(method)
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

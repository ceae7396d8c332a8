"""Refuse a Hugging Face model by its config and its tensors' names, before its weights are downloaded or hashed."""

from collections.abc import Callable, Collection
from pathlib import Path

from msgspec.structs import replace

from builder_service.compile.remote_code import require_known_type
from builder_service.planning.outline import outline, refuse
from builder_service.sources import PROCESSOR_FILES
from builder_service.sources.quantized.schemes import refuse_unsupported
from model_formats.families.hf_config import HfConfig
from model_formats.families.poolers import is_classifier, pooled
from model_formats.families.registry import FAMILIES, UPSTREAM_TYPES, map_model
from model_formats.generation_defaults import GenerationDefaults
from model_formats.speech import FFT, FRAMES_PER_POSITION, FRAMES_PER_SECOND, HOP, SAMPLE_RATE
from service_core.options.build import BuildOptions
from service_core.textfiles import read_json


def preview_config(
    path: Path,
    options: BuildOptions,
    upstream_converts: bool = False,
    tensor_names: Callable[[], Collection[str]] = tuple,
) -> None:
    """`upstream_converts` says that TensorRT-LLM's own converter would get an architecture that we do not know."""
    config = HfConfig(read_json(path))
    upstream_converts &= options.implementation != "transformers"
    if upstream_converts and (model_type := config.get("model_type", str, "")) not in FAMILIES.keys() - UPSTREAM_TYPES:
        require_known_type(model_type)
        return
    refuse_unsupported(path.parent, config, tensor_names)
    if options.task not in (None, "generate") or is_classifier(config):
        mapped = pooled(map_model(config, {}, "tuned"), config)
    else:
        mapped = map_model(config, {}, options.implementation, preview=True)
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


def check_features(config: HfConfig, folder: Path) -> None:
    """Refuse a Whisper whose `PROCESSOR_FILES` in `folder` describe another spectrogram than ours."""
    ours = {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": config.size("num_mel_bins", 80),
        "chunk_length": config.size("max_source_positions", 1500) * FRAMES_PER_POSITION / FRAMES_PER_SECOND,
        "sampling_rate": SAMPLE_RATE,
        "hop_length": HOP,
        "n_fft": FFT,
        "dither": 0,
        "padding_value": 0,
        "padding_side": "right",
    }
    complaints = []
    for name in (name for name in PROCESSOR_FILES if (folder / name).exists()):
        file = HfConfig(read_json(folder / name), label=name)
        values = {**file.values, **file.section("feature_extractor").values}
        complaints += [
            f"{name} sets {key}={values[key]!r:.80}, and only {value} is supported"
            for key, value in ours.items()
            if values.get(key) not in (None, value)
        ]
    refuse({"UNSUPPORTED_CONFIG": complaints})

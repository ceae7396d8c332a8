"""The checkpoints that `write_samples.py` made."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from builder_service.convert import plan_conversion
from model_executors.native.model import load_transformer
from service_core.options.build import BuildOptions
from tests.model.running import all_logits
from tests.support import tiny_tokenizers

SAMPLES = Path(__file__).parents[1] / "data" / "quantized"
VOCABULARY = 272
IDS = [1, 200, 17, 93, 141, 8, 255, 64, 30, 177, 121, 52]


def sample(name, folder):
    """A copy with a tokenizer."""
    shutil.copytree(SAMPLES / name, folder)
    tiny_tokenizers.write_byte_level(folder, VOCABULARY, "<s> $A")
    return folder


def library_logits(name):
    return load_file(SAMPLES / name / "logits.st")["logits"]


def converted(folder, artifact, weight_only=False, **options):
    conversion = plan_conversion(folder, BuildOptions(dtype="float32", **options), weight_only)
    conversion.write(artifact)
    return conversion


def logits(artifact, **load):
    model = load_transformer(artifact / "checkpoint", torch.device("cpu"), max_positions=64, **load)
    # TensorRT-LLM's format pads the vocabulary.
    return all_logits(model, [IDS])[0][:, :VOCABULARY]


def error(actual, expected):
    """At the typical position, since an input on the edge between two codes may round to either."""
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median().item()

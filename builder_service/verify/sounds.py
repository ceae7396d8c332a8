"""A probe's sound as transformers hears it, so that verification covers our spectrogram too."""

from typing import Any

import torch
import transformers

from model_executors.probes import stand_in_sound
from model_formats.speech import FRAMES_PER_POSITION, HOP, SAMPLE_RATE
from service_core.store.load_sample import Probe


def heard_features(config: Any, probe: Probe) -> torch.Tensor:
    extractor: Any = transformers.WhisperFeatureExtractor
    samples = config.max_source_positions * FRAMES_PER_POSITION * HOP
    made = extractor(config.num_mel_bins)(stand_in_sound(probe), sampling_rate=SAMPLE_RATE, max_length=samples)
    return torch.tensor(made["input_features"][0])[None]

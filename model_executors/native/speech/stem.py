"""The two convolutions that make the encoder's input of a window of the spectrogram."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional

from model_executors.native.model.group import ALONE
from model_executors.native.model.shard import Shard, ShardReader
from model_executors.protocol import Audio
from model_formats.checkpoint.spec_file import read_stack_spec
from model_formats.speech import FRAMES_PER_POSITION
from service_core.errors import DataLoss


class Stem:
    def __init__(self, encoder: Path, device: torch.device) -> None:
        spec = read_stack_spec(encoder)
        reader = ShardReader(encoder, Shard(spec, ALONE), device)
        self._device, self._dtype, self._frames = device, reader.dtype, spec.max_positions * FRAMES_PER_POSITION
        self._layers = [(reader.tensor(f"stem.{i}.weight"), reader.tensor(f"stem.{i}.bias")) for i in (0, 1)]

    def __call__(self, audio: Audio) -> Tensor:
        """[positions, hidden], on the device."""
        end = min(audio.start + self._frames, audio.spectrogram.count)
        try:
            with safe_open(audio.spectrogram.file.path, "np") as file:
                rows = file.get_slice("rows")[audio.start : end]
        except (OSError, SafetensorError) as error:
            raise DataLoss("UNREADABLE_ROWS", f"audio: its spectrogram cannot be read: {error}") from error
        # numpy copies on one core. torch would wait for all of them, while other recordings are being decoded there.
        window = torch.empty(self._frames, rows.shape[1], pin_memory=self._device.type == "cuda")
        window.numpy()[: len(rows)], window.numpy()[len(rows) :] = rows, 0
        x = window.to(self._device, non_blocking=True).to(self._dtype)
        for stride, (weight, bias) in zip((1, FRAMES_PER_POSITION), self._layers, strict=True):
            # As a matrix product, since cuDNN rounds float32 convolutions to TF32.
            taps = functional.pad(x, (0, 0, 1, 1)).unfold(0, 3, stride).flatten(1)
            x = functional.gelu(functional.linear(taps, weight, bias))
        return x

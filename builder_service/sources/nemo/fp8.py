"""A model that was trained in FP8 runs with the scales of its last step."""

import torch

from builder_service.sources.quantized.matrix import Quantized, QuantizedMatrix
from model_executors.native.kernels.weight import FP8
from model_formats.nemo.archive import Archive
from model_formats.nemo.fp8_scales import Scales, read_fp8_scales
from model_formats.nemo.weights import Weights
from model_formats.spec.weight_formats import FP8_MAX, Packed
from model_formats.tensor_files import LazyTensor

_FORMAT = Packed(codes="fp8", inputs="static")


def trained_in_fp8(archive: Archive, weights: Weights) -> Quantized | None:
    """None if the checkpoint kept no scales."""
    matrices = {
        module: _cast(weight, scales)
        for module, scales in read_fp8_scales(archive).items()
        if (weight := weights.tensors.get(f"{module}.weight")) and weight.ndim == 2
    }
    return Quantized(method="FP8", matrices=matrices) if matrices else None


def _cast(weight: LazyTensor, scales: Scales) -> QuantizedMatrix:
    (rows, columns), scale = weight.shape, torch.tensor([scales.weight])
    parts = {
        "weight": weight.map(lambda values: (values.float() / scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8), dtype=FP8),
        "weight_scales": LazyTensor.of(scale.expand(rows, 1)),
        "input_scale": LazyTensor.of(torch.tensor([scales.input])),
    }
    return QuantizedMatrix(_FORMAT, (rows, columns), parts, LazyTensor.of(scale))

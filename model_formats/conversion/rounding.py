"""Rounds matrices to the stored formats whose scales follow from the weights alone."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from model_formats.spec.base import TensorInfo
from model_formats.spec.weight_formats import FP8_MAX, Packed
from model_formats.tensor_files import LazyTensor
from service_core.errors import FailedPrecondition

_FP8 = torch.float8_e4m3fn
_INT8_MAX = 127.0
_SMALLEST_PEAK = 1e-6
# Maps that run as one product, and so share their scales.
_JOINED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj", "a_proj": "z_proj", "b_proj": "z_proj"}


def by_rows(module: str, weight: LazyTensor, format: Packed) -> dict[str, LazyTensor]:
    """FP8 or int8 codes, with a scale for each row."""
    integers = format.codes == "int8"

    def scales(matrix: Tensor) -> Tensor:
        return _scale(matrix.abs().amax(-1, keepdim=True).float(), _INT8_MAX if integers else FP8_MAX)

    def codes(matrix: Tensor) -> Tensor:
        if integers:
            return (matrix / scales(matrix)).round_().add_(128).to(torch.uint8)
        return _cast(matrix, scales(matrix)[..., 0])

    def each(make: Callable[[Tensor], Tensor], info: TensorInfo) -> LazyTensor:
        if weight.ndim > 2:
            return LazyTensor.stacked(info.shape, getattr(torch, info.dtype), lambda: map(make, weight.slices()))
        return weight.map(make, info.shape, getattr(torch, info.dtype))

    infos = dict(format.tensors(TensorInfo(weight.shape, "float32")))
    makers = {"weight": codes, "weight_scales": scales}
    return {f"{module}.{suffix}": each(make, infos[suffix]) for suffix, make in makers.items()}


def sharing_scales(modules: Iterable[str]) -> list[list[str]]:
    """In static FP8, each of these groups has one scale of a kind."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in modules:
        parent, _, module = name.rpartition(".")
        groups[parent, _JOINED_WITH.get(module, module)].append(name)
    return list(groups.values())


def in_static_fp8(weights: Mapping[str, LazyTensor], least: Sequence[LazyTensor] = ()) -> dict[str, LazyTensor]:
    """For modules of one group. Their scale is no less than those in `least`, which the rest of the group keeps."""

    @cache
    def scale() -> Tensor:
        own = static_scale(next(iter(weights)), [_peak(weight) for weight in weights.values()])
        return torch.stack([own, *(other.read().to(own.device) for other in least)]).amax(0)

    def cast(weight: LazyTensor) -> LazyTensor:
        if weight.ndim > 2:
            return LazyTensor.stacked(weight.shape, _FP8, lambda: map(_cast, weight.slices(), scale()))
        return weight.map(lambda values: _cast(values, scale()), dtype=_FP8)

    rounded = {f"{module}.weight": cast(weight) for module, weight in weights.items()}
    lazy_scale = partial(LazyTensor, dtype=torch.float32, load=scale)
    return rounded | {f"{module}.weight_scale": lazy_scale((*one.shape[:-2], 1)) for module, one in weights.items()}


def static_scale(module: str, peaks: list[Tensor]) -> Tensor:
    peak = torch.stack(peaks).amax(0)
    if not math.isfinite(peak.max()):
        raise non_finite(module)
    return _scale(peak, FP8_MAX)


def non_finite(module: str) -> FailedPrecondition:
    return FailedPrecondition(
        "NON_FINITE_ACTIVATIONS",
        f"Calibration met values that are not finite at {module}. If the dtype is float16, build with "
        "dtype=bfloat16; otherwise the weights may be damaged.",
    )


def _peak(weight: LazyTensor) -> Tensor:
    """[1], or [experts, 1]."""
    matrices = weight.slices() if weight.ndim > 2 else [weight.read()]
    peaks = [torch.maximum(matrix.amax(), -matrix.amin()) for matrix in matrices]
    return torch.stack(peaks).float().view(*weight.shape[:-2], 1)


def _scale(peak: Tensor, largest: float) -> Tensor:
    # CUDA would multiply by a plain number's reciprocal, which rounds otherwise than the CPU's division.
    return peak.clamp(min=_SMALLEST_PEAK) / peak.new_full((1,), largest)


def _cast(values: Tensor, scale: Tensor) -> Tensor:
    return (values / scale[..., None]).clamp_(-FP8_MAX, FP8_MAX).to(_FP8)

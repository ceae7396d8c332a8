"""FP8 experts that a source keeps in one tensor for each layer, read as if each expert's matrices were stored apart."""

from collections.abc import Mapping
from dataclasses import replace
from operator import itemgetter

import torch

from builder_service.sources.quantized.matrix import QuantizedMatrix
from builder_service.sources.quantized.module import Module
from model_formats.tensor_files import LazyTensor

_JOINED, _DOWN = "gate_up_proj", "down_proj"
# What follows the name of a fused tensor, and that of one expert's matrix.
_PARTS = {"": "weight", "_scale_inv": "weight_scale_inv", "_activation_scale": "activation_scale"}


def experts_apart(stored: Mapping[str, LazyTensor]) -> tuple[dict[str, LazyTensor], list[str]]:
    """Also names each expert's `gate_up_proj`. It is halved after reading, since a block may lie across its middle."""
    tensors, joined = dict(stored), []
    for name in stored:
        # gpt-oss's alternate between the gate's rows and the others, and only they have biases.
        if not name.endswith(f".experts.{_JOINED}_scale_inv") or name.replace("_scale_inv", "_bias") in stored:
            continue
        experts = Module(name.rpartition(".")[0], stored)
        count, inputs_first = _layout(experts)
        for matrix in (_JOINED, _DOWN):
            for ending, suffix in _PARTS.items():
                if (whole := tensors.pop(f"{experts.name}.{matrix}{ending}", None)) is None:
                    continue
                if whole.shape[:1] != (count,):
                    raise experts.misfit(matrix + ending, f"has the shape {list(whole.shape)}, for {count} experts")
                whole = whole.transpose(1, 2) if inputs_first and whole.ndim == 3 else whole
                for expert in range(count):
                    tensors[f"{experts.name}.{expert}.{matrix}.{suffix}"] = whole.map(
                        itemgetter(expert), whole.shape[1:]
                    )
        joined += [f"{experts.name}.{expert}.{_JOINED}" for expert in range(count)]
    return tensors, joined


def halves(module: str, matrix: QuantizedMatrix) -> dict[str, QuantizedMatrix]:
    """The gate's rows come first."""
    rows, columns = matrix.shape[0] // 2, matrix.shape[1]

    def half(start: int) -> QuantizedMatrix:
        pick = itemgetter(slice(start, start + rows))
        parts = {
            suffix: part.map(pick, (rows, part.shape[1])) if part.ndim == 2 else part
            for suffix, part in matrix.parts.items()
        }
        return replace(matrix, shape=(rows, columns), parts=parts)

    expert = module.removesuffix(_JOINED)
    return {f"{expert}gate_proj": half(0), f"{expert}up_proj": half(rows)}


def _layout(experts: Module) -> tuple[int, bool]:
    """How many there are, and whether they have their inputs first, as Qwen3-VL's do."""
    joined, down = (experts.take(name, (torch.float8_e4m3fn,)).shape for name in (_JOINED, _DOWN))
    if len(down) == 3:
        count, first, second = down
        if joined in ((count, 2 * second, first), (count, second, 2 * first)):
            return count, joined[1] == second
    raise experts.misfit(_JOINED, f"has the shape {list(joined)}, and {_DOWN} has {list(down)}")

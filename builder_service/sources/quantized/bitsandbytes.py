"""bitsandbytes' int8, NF4 and FP4, expanded to floats: no kernel here reads its tables of values."""

from typing import Annotated

import msgspec
import torch
from torch import Tensor

from builder_service.sources.quantized.module import FLOATS, Module
from model_formats.tensor_files import LazyTensor

_Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]


class _State(msgspec.Struct):
    shape: tuple[_Size, _Size]
    blocksize: _Size
    # With double quantization, the scales are themselves codes.
    nested_blocksize: _Size | None = None
    nested_offset: float = 0.0


STATES = tuple(f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))


def expanded(module: Module) -> LazyTensor:
    if (suffix := next((name for name in STATES if name in module), None)) is None:
        if module.take("weight", (torch.int8, torch.uint8)).dtype == torch.int8:
            return _int8(module)
        suffix = STATES[0]
    try:
        state = msgspec.json.decode(module.take(suffix, (torch.uint8,)).read().numpy().tobytes(), type=_State)
    except msgspec.DecodeError as error:
        raise module.misfit(suffix, f"cannot be read ({error})") from None
    count = state.shape[0] * state.shape[1]
    blocks = -(-count // state.blocksize)
    pairs = module.take("weight", (torch.uint8, *FLOATS))
    if pairs.nbytes != -(-count // 2):
        raise module.misfit("weight", f"has {pairs.nbytes} bytes for a matrix of {list(state.shape)}")
    table = module.take("weight.quant_map", FLOATS, (16,))
    scales = module.take("weight.absmax", (torch.uint8,) if state.nested_blocksize else FLOATS, (blocks,))
    if size := state.nested_blocksize:
        outer = module.take("weight.nested_absmax", FLOATS, (-(-blocks // size),))
        outer_table = module.take("weight.nested_quant_map", FLOATS, (256,))
        scales = scales.map(lambda codes: _look_up(codes, outer_table, outer, size) + state.nested_offset)

    def expand(stored: Tensor) -> Tensor:
        both = stored.reshape(-1).view(torch.uint8)
        codes = torch.stack([both >> 4, both & 15], -1).flatten()[:count]
        return _look_up(codes, table, scales, state.blocksize).view(state.shape)

    return pairs.map(expand, state.shape, torch.float32)


def _int8(module: Module) -> LazyTensor:
    weight = module.matrix("weight", torch.int8)
    largest = module.take("SCB", FLOATS, weight.shape[:1])
    if "weight_format" in module and module.take("weight_format", (torch.uint8,)).read().any():
        raise module.misfit("weight_format", "says that the matrix is laid out for one GPU")
    return weight.map(lambda codes: codes * (largest.read().float()[:, None] / 127), dtype=torch.float32)


def _look_up(codes: Tensor, table: LazyTensor, scales: LazyTensor, size: int) -> Tensor:
    return table.read().float()[codes.int()] * scales.read().float()[torch.arange(len(codes)) // size]

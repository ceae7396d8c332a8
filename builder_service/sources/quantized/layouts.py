"""How each tool lays out a quantized matrix, and the moves that turn this into an artifact's layout."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from builder_service.sources.quantized.matrix import QuantizedMatrix, nibbles, paired
from builder_service.sources.quantized.module import FLOATS, Module
from builder_service.sources.quantized.schemes import Scheme
from model_formats.spec.weight_formats import MXFP4_GROUP, Mxfp4, Packed
from model_formats.tensor_files import LazyTensor

_FP8 = torch.float8_e4m3fn
_BYTES, _WORDS = (torch.uint8,), (torch.int32,)
# Where each of 8 neighbouring outputs lies in one of AWQ's words.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]

Parts = dict[str, LazyTensor]


def read_matrix(module: Module, scheme: Scheme) -> QuantizedMatrix:
    return _READERS[scheme.layout](module, scheme)


def _fp8(module: Module, scheme: Scheme) -> QuantizedMatrix:
    """These configs do not say what shares a scale, nor always that inputs have one."""
    weight = module.matrix("weight", _FP8)
    suffix = "weight_scale_inv" if "weight_scale_inv" in module else "weight_scale"
    shape = module.take(suffix, FLOATS).shape
    if shape in ((), (1,), (1, 1), weight.shape[:1], (weight.shape[0], 1)):
        inputs = "token" if scheme.inputs == "group" else scheme.inputs
        scheme = replace(scheme, rows=1 if shape[:1] == weight.shape[:1] else None, group=None, inputs=inputs)
    static = next((name for name in ("activation_scale", "act_scale") if name in module), "input_scale")
    module.drop("input_scale_ub")
    scheme = replace(scheme, inputs="static") if static in module else scheme
    return _scaled(module, scheme, {"weight": weight}, suffix, static)


def _compressed_tensors(module: Module, scheme: Scheme) -> QuantizedMatrix:
    if scheme.codes == "mxfp4":
        pairs = module.matrix("weight_packed", *_BYTES)
        rows, columns = pairs.shape[0], 2 * pairs.shape[1]
        exponents = module.take("weight_scale", _BYTES, (rows, -(-columns // MXFP4_GROUP)))
        return QuantizedMatrix(Mxfp4(), (rows, columns), {"weight": pairs, "weight_exponents": exponents})
    if scheme.codes == "nvfp4":
        # It stores what divides the scales.
        names = {"weight_global_scales": "weight_global_scale"}
        names |= {"input_scale": "input_global_scale"} if scheme.inputs else {}
        divisors = {ours: module.scalar(theirs).map(torch.reciprocal) for ours, theirs in names.items()}
        return _scaled(module, scheme, {"weight": module.matrix("weight_packed", *_BYTES), **divisors})
    parts = {"weight": module.matrix("weight", _FP8)} if scheme.codes == "fp8" else _compressed_integers(module, scheme)
    for suffix in ("input_zero_point", "weight_zero_point")[: 2 - scheme.zero_points]:
        # Its first releases also stored those of symmetric schemes.
        if suffix in module and module.take(suffix, (torch.int8, _FP8, *FLOATS)).read().float().any():
            raise module.misfit(suffix, "is not zero, although the scheme is symmetric")
    if scheme.act_order or "weight_g_idx" in module:
        parts |= _group_index(module, "weight_g_idx", scheme, _shape(scheme, parts)[1])
    return _scaled(module, scheme, parts)


def _compressed_integers(module: Module, scheme: Scheme) -> Parts:
    bits = _bits(scheme)

    def unsigned(tensor: LazyTensor) -> LazyTensor:
        return tensor.map(lambda signed: signed.view(torch.uint8) + (1 << bits - 1), dtype=torch.uint8)

    if "weight_packed" in module:
        rows, columns = module.take("weight_shape", (torch.int64, torch.int32), (2,)).read().tolist()
        words = module.take("weight_packed", _WORDS, (rows, -(-columns * bits // 32)))
        weight = words.map(
            lambda words: _bytes(words)[:, : columns * bits // 8], (rows, columns * bits // 8), torch.uint8
        )
    else:
        weight = unsigned(module.matrix("weight", torch.int8))
        rows, columns = weight.shape
        weight = weight.map(paired, (rows, columns // 2)) if bits == 4 else weight
    if columns < 1 or rows < 1 or columns * bits % 8:
        raise module.misfit("weight", f"has {rows} rows of {columns} values, which do not fill whole bytes")
    if not scheme.zero_points:
        return {"weight": weight}
    shape = rows, -(-columns // (scheme.group or columns))
    if module.take("weight_zero_point", (torch.int8, *_WORDS)).dtype == torch.int8:
        zeros = _by_rows(module, "weight_zero_point", (torch.int8,), scheme, rows, columns)
        return {"weight": weight, "weight_zeros": unsigned(zeros)}
    zeros = module.take("weight_zero_point", _WORDS, (-(-rows * bits // 32), shape[1]))
    return {
        "weight": weight,
        "weight_zeros": zeros.map(lambda words: _codes(words.T, bits).T[:rows], shape, torch.uint8),
    }


def _gptq(module: Module, scheme: Scheme) -> QuantizedMatrix:
    bits, words = _bits(scheme), module.matrix("qweight", *_WORDS)
    rows, columns = words.shape[1], words.shape[0] * 32 // bits
    groups = -(-columns // (scheme.group or columns))
    zeros = module.take("qzeros", _WORDS, (groups, -(-rows * bits // 32)))
    # The first format stores each word of zero points less one in every place.
    ones = 0 if scheme.layout == "gptq_v2" else 0x11111111 if bits == 4 else 0x01010101

    def zero_points(words: Tensor) -> Tensor:
        points = _codes(words + ones, bits).T[:rows]
        # Kernels for symmetric weights never read them, so releases such as Qwen3.5's have the other format's.
        unread = scheme.symmetric and points.min() == points.max()
        return torch.full_like(points, 1 << bits - 1) if unread else points

    parts = {
        "weight": words.map(lambda words: _bytes(words.T), (rows, columns * bits // 8), torch.uint8),
        "weight_scales": module.take("scales", FLOATS, (groups, rows)).transpose(),
        "weight_zeros": zeros.map(zero_points, (rows, groups), torch.uint8),
    }
    if scheme.act_order or "g_idx" in module:
        parts |= _group_index(module, "g_idx", scheme, columns)
    return _matrix(scheme, parts)


def _awq(module: Module, scheme: Scheme) -> QuantizedMatrix:
    words = module.matrix("qweight", *_WORDS)
    rows, columns = 8 * words.shape[1], words.shape[0]
    groups = -(-columns // (scheme.group or columns))
    if columns % 2:
        raise module.misfit("qweight", "has an odd number of inputs")

    def codes(words: Tensor) -> Tensor:
        return _codes(words, 4).view(len(words), -1, 8)[..., _AWQ_PLACES].flatten(1).T

    parts = {
        "weight": words.map(lambda words: paired(codes(words)), (rows, columns // 2), torch.uint8),
        "weight_scales": module.take("scales", FLOATS, (groups, rows)).transpose(),
        "weight_zeros": module.take("qzeros", _WORDS, (groups, rows // 8)).map(codes, (rows, groups), torch.uint8),
    }
    return _matrix(scheme, parts)


def _modelopt(module: Module, scheme: Scheme) -> QuantizedMatrix:
    if scheme.codes == "fp8":
        # In TensorRT-LLM's format, the same bytes are called int8.
        parts = {"weight": module.matrix("weight", _FP8, torch.int8).map(lambda codes: codes.view(_FP8), dtype=_FP8)}
    else:
        pairs = module.matrix("weight", torch.uint8, torch.int8)
        parts = {"weight": pairs.map(lambda pairs: pairs.view(torch.uint8), dtype=torch.uint8)}
    if scheme.codes == "nvfp4":
        parts["weight_global_scales"] = module.scalar("weight_scale_2")
    elif scheme.codes == "int4":
        # A byte holds two outputs, in two's complement.
        rows, columns = 2 * pairs.shape[0], pairs.shape[1]
        if columns % 2:
            raise module.misfit("weight", "has an odd number of inputs")
        parts["weight"] = parts["weight"].map(lambda pairs: paired(nibbles(pairs.T).T ^ 8), (rows, columns // 2))
    if "pre_quant_scale" in module:
        parts["smoothing_scale"] = module.take("pre_quant_scale", FLOATS, _shape(scheme, parts)[1:])
    if not scheme.inputs:
        module.drop("input_scale")
    return _scaled(module, scheme, parts)


def _scaled(
    module: Module, scheme: Scheme, parts: Parts, scales: str = "weight_scale", input_scale: str = "input_scale"
) -> QuantizedMatrix:
    """With the scales under the names that all but GPTQ and AWQ give them."""
    rows, columns = _shape(scheme, parts)
    parts["weight_scales"] = _by_rows(
        module, scales, (_FP8,) if scheme.codes == "nvfp4" else FLOATS, scheme, rows, columns
    )
    if "weight_global_scales" in parts:
        parts["weight_global_scales"] = parts["weight_global_scales"].view(lambda scale: scale.expand(rows, 1))
    if scheme.inputs == "static" and "input_scale" not in parts:
        parts["input_scale"] = module.scalar(input_scale)
    return replace(_matrix(scheme, parts), tensor_scale=None if scheme.rows else module.scalar(scales))


def _by_rows(
    module: Module, suffix: str, dtypes: tuple[torch.dtype, ...], scheme: Scheme, rows: int, columns: int
) -> LazyTensor:
    """A number for each block, as [rows, groups]."""
    height = scheme.rows or rows
    down, across = -(-rows // height), -(-columns // (scheme.group or columns))
    flat = [(down,)] * (across == 1) + [()] * (down == across == 1)
    stored = module.take(suffix, dtypes, (down, across), (down, 1, across, 1), *flat)
    return stored.map(lambda blocks: blocks.reshape(down, across)[torch.arange(rows) // height], (rows, across))


def _group_index(module: Module, suffix: str, scheme: Scheme, columns: int) -> Parts:
    """Kept where the scheme has one, so that all experts of a layer agree."""
    stored = module.take(suffix, (*_WORDS, torch.int64), (columns,)).to(torch.int32)
    index, usual = stored.read(), torch.arange(columns) // (scheme.group or columns)
    if not 0 <= index.min() <= index.max() <= usual[-1]:
        raise module.misfit(suffix, f"names a group outside 0 to {usual[-1]}")
    return {"group_index": stored} if scheme.act_order or not torch.equal(index.long(), usual) else {}


def _matrix(scheme: Scheme, parts: Parts) -> QuantizedMatrix:
    assert scheme.codes != "mxfp4"
    scale_dtype: Any = str(parts["weight_scales"].dtype).removeprefix("torch.")
    format = Packed(
        codes=scheme.codes,
        group=scheme.group,
        scale_dtype=scale_dtype,
        zero_points="weight_zeros" in parts,
        act_order="group_index" in parts,
        smoothed="smoothing_scale" in parts,
        inputs=scheme.inputs,
        from_source=True,
    )
    return QuantizedMatrix(format, _shape(scheme, parts), parts)


def _bits(scheme: Scheme) -> int:
    return 8 if scheme.codes in ("fp8", "int8") else 4


def _shape(scheme: Scheme, parts: Parts) -> tuple[int, int]:
    rows, width = parts["weight"].shape
    return rows, width * 8 // _bits(scheme)


def _bytes(words: Tensor) -> Tensor:
    return words.reshape(-1).view(torch.uint8).view(len(words), -1)


def _codes(words: Tensor, bits: int) -> Tensor:
    """Along the last axis, from each word's lowest bits on."""
    return nibbles(_bytes(words)) if bits == 4 else _bytes(words)


_READERS: dict[str, Callable[[Module, Scheme], QuantizedMatrix]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "awq": _awq,
    "modelopt": _modelopt,
}

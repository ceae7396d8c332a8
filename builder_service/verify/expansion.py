"""A quantized source in floats, for the reference.

This is a second reading of each format. It shares no code with the converter's, goes by the tensors' names and shapes
where that one goes by the config, and computes in NumPy, so that a mistake in either fails the comparison.
"""

import json
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]
_FP4 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
_BESIDE_WEIGHTS = (
    *("qweight", "qzeros", "scales", "g_idx", "SCB", "weight_format", "weight_packed", "weight_shape", "weight_g_idx"),
    *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale", "weight_zero_point"),
    *("input_scale", "input_scale_ub", "input_global_scale", "input_zero_point", "activation_scale", "act_scale"),
    *("pre_quant_scale", "weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map"),
    *("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4"),
)


def expand_quantized(
    tensors: dict[str, torch.Tensor], folder: Path, config: dict[str, Any], dtype: torch.dtype
) -> None:
    """In place. The floats lie in a mapped file, as an unquantized source's do, since they may not fit in memory."""
    nested = (config.get("text_config") or {}).get("quantization_config")
    settings = config.get("quantization_config") or nested or config.get("compression_config") or {}
    if not settings and (folder / "quantize_config.json").exists():
        settings = json.loads((folder / "quantize_config.json").read_text(encoding="utf-8"))
    shapes = {}
    with tempfile.TemporaryFile() as file:
        for module in list(_quantized_modules(tensors)):
            names = {suffix: f"{module}.{suffix}" for suffix in ("weight", *_BESIDE_WEIGHTS)}
            own = {suffix: tensors.pop(name) for suffix, name in names.items() if name in tensors}
            matrix = torch.from_numpy(_expand(own, settings))
            # GPT-2's layers hold their matrices as [in, out].
            matrix = matrix.T if config.get("model_type") == "gpt2" and module != "lm_head" else matrix
            shapes[f"{module}.weight"] = matrix.shape
            file.write(matrix.to(dtype).contiguous().view(torch.uint8).numpy().data)
        # A layer's experts in one tensor keep their layout, in which their scales lie too.
        for name in [name for name in tensors if f"{name}_scale_inv" in tensors and tensors[name].ndim == 3]:
            shapes[name] = tensors[name].shape
            tensors.pop(f"{name}_activation_scale", None)
            for codes, scales in zip(tensors.pop(name), tensors.pop(f"{name}_scale_inv"), strict=True):
                matrix = torch.from_numpy(_expand({"weight": codes, "weight_scale_inv": scales}, settings))
                file.write(matrix.to(dtype).contiguous().view(torch.uint8).numpy().data)
        if shapes:
            file.flush()
            floats = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=dtype)
            parts = floats.split([shape.numel() for shape in shapes.values()])
            tensors.update({name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)})


def _quantized_modules(tensors: dict[str, torch.Tensor]) -> Iterator[str]:
    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        if last in ("qweight", "weight_packed") or (
            last == "weight" and (tensor.itemsize == 1 or f"{name}.absmax" in tensors)
        ):
            yield module


def _expand(own: dict[str, torch.Tensor], settings: dict[str, Any]) -> Array:
    if "weight.absmax" in own:
        return _bitsandbytes(own)
    arrays = {name: (t.float() if t.is_floating_point() else t).numpy() for name, t in own.items()}
    if "SCB" in own:
        return np.asarray(arrays["weight"] * arrays["SCB"][:, None] / 127)
    if "qweight" in own:
        is_awq = arrays["qweight"].shape[1] != arrays["scales"].shape[1]
        return _awq(arrays) if is_awq else _gptq(arrays, settings)
    return _with_scales(arrays, settings) * arrays.get("pre_quant_scale", np.float32(1))


def _gptq(arrays: dict[str, Array], settings: dict[str, Any]) -> Array:
    scales, stored = arrays["scales"], arrays["qzeros"].astype(np.int64)
    bits = 4 if stored.shape[1] == -(-scales.shape[1] // 8) else 8
    if "gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format")):
        stored += sum(1 << shift for shift in range(0, 32, bits))
    codes, zeros = _fields(arrays["qweight"].T, bits), _fields(stored, bits)[:, : scales.shape[1]]
    # A symmetric scheme's one zero point is the middle, whichever format wrote it.
    if settings.get("sym") is not False and not np.ptp(zeros):
        zeros = np.full_like(zeros, 2 ** (bits - 1))
    size = settings.get("group_size", 128) if len(scales) > 1 else codes.shape[1]
    groups = arrays.get("g_idx", np.arange(codes.shape[1]) // size)
    return np.asarray((codes - zeros[groups].T) * scales[groups].T)


def _awq(arrays: dict[str, Array]) -> Array:
    def unpacked(words: Array) -> Array:
        """A word holds the four even outputs, then the four odd ones."""
        return _fields(words, 4).reshape(len(words), -1, 2, 4).swapaxes(2, 3).reshape(len(words), -1).T

    codes = unpacked(arrays["qweight"])
    return np.asarray((codes - _spread(unpacked(arrays["qzeros"]), codes)) * _spread(arrays["scales"].T, codes))


def _with_scales(arrays: dict[str, Array], settings: dict[str, Any]) -> Array:
    """FP8, compressed-tensors and ModelOpt."""
    stored = arrays.get("weight_packed", arrays.get("weight"))
    scales = arrays.get("weight_scale_inv", arrays.get("weight_scale"))
    assert stored is not None and scales is not None
    scales = np.exp2(scales.astype(np.float32) - 127) if scales.dtype == np.uint8 else scales
    zeros = arrays.get("weight_zero_point", np.zeros(1, np.float32))
    if stored.dtype == np.int32:
        rows, columns = arrays["weight_shape"]
        bits = 4 if stored.shape[1] == -(-columns // 8) else 8
        numbers = _fields(stored, bits)[:, :columns] - 2 ** (bits - 1)
        zeros = _fields(zeros.T, bits).T[:rows] - 2 ** (bits - 1) if zeros.dtype == np.int32 else zeros
    elif stored.dtype != np.uint8:
        numbers = stored.astype(np.float32)
    elif len(scales) == 2 * len(stored):
        codes = _fields(stored.T, 4, 8).T
        numbers = np.where(codes > 7, codes - 16, codes)
    else:
        numbers = _FP4[_fields(stored, 4, 8).astype(np.intp)]
        scales = scales * arrays.get("weight_scale_2", 1) / arrays.get("weight_global_scale", 1)
    if "weight_g_idx" in arrays:
        groups = arrays["weight_g_idx"]
        return np.asarray((numbers - (zeros[:, groups] if zeros.ndim > 1 else 0)) * scales[:, groups])
    blocks = list(_block_sizes(settings))
    return np.asarray((numbers - _spread(zeros, numbers, blocks)) * _spread(scales, numbers, blocks), np.float32)


def _block_sizes(value: Any) -> Iterator[int]:
    """Every size of a block or a group that is named anywhere in these settings."""
    for key, item in value.items() if isinstance(value, dict) else ():
        if key in ("weight_block_size", "block_structure", "group_size"):
            yield from (
                size for size in (item if isinstance(item, list) else [item]) if isinstance(size, int) and size > 0
            )
        yield from _block_sizes(item)


def _spread(numbers: Array, matrix: Array, sizes: list[int] | None = None) -> Array:
    """One number for each block, repeated for each of the block's values. The last block may be cut short."""
    numbers = numbers.reshape(len(numbers) if numbers.ndim else 1, -1).astype(np.float32)
    for axis, (count, length) in enumerate(zip(numbers.shape, matrix.shape, strict=True)):
        fitting = (size for size in (*(sizes or ()), length // count, 128) if size and -(-length // size) == count)
        numbers = numbers.take(np.arange(length) // next(fitting), axis)
    return numbers


def _fields(words: Array, bits: int, width: int = 32) -> Array:
    """The unsigned fields of each row's words, lowest first, in float32."""
    fields = words[..., None] >> np.arange(0, width, bits, dtype=words.dtype) & 2**bits - 1
    return np.asarray(fields.reshape(len(words), -1), np.float32)


def _bitsandbytes(own: dict[str, torch.Tensor]) -> Array:
    state = json.loads(bytes(next(tensor for name, tensor in own.items() if "quant_state" in name).tolist()))
    arrays = {name.removeprefix("weight."): tensor for name, tensor in own.items()}
    largest = arrays["absmax"].numpy()
    if "nested_absmax" in arrays:
        outer = np.repeat(arrays["nested_absmax"].numpy(), state["nested_blocksize"])[: len(largest)]
        largest = arrays["nested_quant_map"].numpy()[largest] * outer + np.float32(state["nested_offset"])
    count = np.prod(state["shape"])
    codes = np.stack(np.divmod(own["weight"].flatten().view(torch.uint8).numpy(), 16), 1).ravel()[:count]
    values = arrays["quant_map"].numpy()[codes] * np.repeat(largest, state["blocksize"])[:count]
    return np.asarray(values.reshape(state["shape"]))

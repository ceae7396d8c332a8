"""Read a stack of any sharding as whole tensors, named as in `model_formats.spec.tensors`."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch

from model_formats.checkpoint import layout
from model_formats.checkpoint.spec_file import read_stack_spec
from model_formats.spec.base import TensorInfo
from model_formats.spec.stack import StackSpec
from model_formats.spec.tensors import stack_tensors
from model_formats.tensor_files import LazyTensor, concatenate, open_tensors
from model_formats.trtllm.config import CONFIG_FILE
from model_formats.trtllm.tensor_names import stage_tensors
from service_core.errors import InvalidArgument, refuse_all

_MAX_COMPLAINTS = 20
_TRTLLM_NAMES: layout.Naming = partial(stage_tensors, implicit_relative=True)


def open_stack(folder: Path) -> dict[str, LazyTensor]:
    """Checks every name and shape now, and reads no values. Unsharded tensors are views of the mapped file."""
    naming = _TRTLLM_NAMES if (folder / CONFIG_FILE).exists() else layout.own_names
    return merge_ranks(read_stack_spec(folder), lambda file: open_tensors(folder / file), naming)


def merge_ranks(
    spec: StackSpec, open_rank: Callable[[str], Mapping[str, LazyTensor]], naming: layout.Naming = _TRTLLM_NAMES
) -> dict[str, LazyTensor]:
    """`open_rank` gives the tensors of a rank file by its name."""
    refuse_all("INVALID_CHECKPOINT", "The checkpoint's mapping is not valid", spec.sharding_complaints())
    infos = stack_tensors(spec)
    tensors: dict[str, LazyTensor] = {}
    complaints: list[str] = []
    for stage in range(spec.sharding.pp):
        files = [layout.rank_file(spec, stage, tp_rank) for tp_rank in range(spec.sharding.tp)]
        ranks = [open_rank(file) for file in files]
        for stored, parts in naming(spec, stage).items():
            if parts == ["head.weight"] and spec.tied_head and stored not in ranks[0]:
                continue
            expected = infos[parts[0]]._replace(shape=layout.stored_shape(spec, parts, infos))
            problems = [(file, _problem(rank.get(stored), expected)) for file, rank in zip(files, ranks, strict=True)]
            complaints += [f"{stored} in {file} {problem}" for file, problem in problems if problem]
            if not complaints:
                tensors |= _merge(spec, parts, infos, [_typed(rank[stored], expected) for rank in ranks])
    refuse_all("INVALID_CHECKPOINT", "The checkpoint does not fit its config", complaints[:_MAX_COMPLAINTS])
    if spec.tied_head:
        tensors.setdefault("head.weight", tensors["embedding.weight"])
    return {name: tensors[name] for name in infos}


def _problem(tensor: LazyTensor | None, expected: TensorInfo) -> str | None:
    if tensor is None:
        return "is missing"
    if expected.dtype == "float8_e4m3fn":
        if tensor.dtype not in (torch.float8_e4m3fn, torch.int8):
            return f"is {tensor.dtype}, not FP8"
    elif expected.dtype == "uint8":
        if tensor.dtype != torch.uint8:
            return f"is {tensor.dtype}, not packed in bytes"
    elif tensor.dtype.itemsize == 1:
        return "is already quantized or packed for one GPU's kernels; start from the float weights"
    if tensor.shape != expected.shape and (tensor.shape, expected.shape) != ((), (1,)):
        return f"has the shape {list(tensor.shape)}, not {list(expected.shape)}"
    return None


def _typed(tensor: LazyTensor, expected: TensorInfo) -> LazyTensor:
    dtype = getattr(torch, expected.dtype)
    if tensor.dtype == torch.int8:
        return tensor.map(lambda values: values.view(dtype), dtype=dtype)
    return tensor.to(dtype) if tensor.shape else tensor.to(dtype).reshape(1)


def _merge(
    spec: StackSpec, parts: list[str], infos: dict[str, TensorInfo], ranks: list[LazyTensor]
) -> dict[str, LazyTensor]:
    if layout.is_scale(parts[0]) and infos[parts[0]].axis is None:
        return dict.fromkeys(parts, _common_scale(parts[0], ranks))
    merged, offset = {}, 0
    for name in parts:
        pieces: dict[int, LazyTensor] = {}
        for tp_rank, tensor in enumerate(ranks):
            axis, start, length = layout.rank_slice(infos[name], spec.sharding.tp, tp_rank)
            unpadded = min(length, infos[name].shape[axis] - start)
            if start not in pieces and unpadded > 0:
                pieces[start] = tensor.narrow(axis, offset, unpadded)
        merged[name] = concatenate(list(pieces.values()), axis)
        offset += length
    return merged


def _common_scale(name: str, ranks: list[LazyTensor]) -> LazyTensor:
    def checked(scale: torch.Tensor) -> torch.Tensor:
        if not all(torch.equal(scale, other.read()) for other in ranks[1:]):
            raise InvalidArgument(
                "INVALID_CHECKPOINT", f"{name} differs between ranks, so they cannot be merged. Export with tp=1."
            )
        return scale

    return ranks[0].map(checked)

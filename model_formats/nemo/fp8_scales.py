"""The scales with which Transformer Engine last cast each linear map's input and weight, when it trained in FP8.

They lie in each module's `_extra_state`: a `torch.save` in a BytesIO or, from its release 1.13, a pickle in a tensor.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from model_formats.nemo.archive import Archive
from model_formats.nemo.names import canonical_name
from model_formats.nemo.ranks import extra_states
from model_formats.nemo.torch_dist import read_objects
from model_formats.tensor_files import LazyTensor
from model_formats.tensor_files.buffers import damaged
from model_formats.tensor_files.pickles import Record
from model_formats.tensor_files.torch_file import read_tensor_pickle, read_torch_file

# A distributed checkpoint names an object by its layer, and by its expert if it has one.
_SHARD = re.compile(r"(.*)\._extra_state/shard_(\d{1,9})(?:\.(\d{1,9}))?_[\d.]+(?:\.pt)?")
_INERT = ("transformer_engine", "megatron.core")


class Scales(NamedTuple):
    """The real value is the FP8 one times these."""

    input: float
    weight: float


def read_fp8_scales(archive: Archive) -> dict[str, Scales]:
    """By module. Where ranks differ, the scale that covers them all."""
    found: dict[str, Scales] = {}
    for module, state in _states(archive):
        if "linear_" in module and (scales := _scales(state, archive.describe(f"{module}._extra_state"))):
            found[module] = Scales(*map(max, scales, found.get(module, scales)))
    return found


def _states(archive: Archive) -> Iterator[tuple[str, Any]]:
    folder = next((folder for name in ("model_weights", "weights") if (folder := archive.under(name)).names), None)
    if folder is None:
        yield from extra_states(archive)
        return
    stored = (
        read_objects(folder)
        if ".metadata" in folder.names
        else {name: folder.data(name) for name in folder.names if _SHARD.fullmatch(name)}
    )
    for key, data in stored.items():
        if match := _SHARD.fullmatch(key):
            module = canonical_name(match[1] + ".")[:-1].replace(".experts.experts.", f".experts.{match[3]}.")
            yield (
                re.sub(r"^decoder\.layers\.(?!\d)", f"decoder.layers.{match[2]}.", module),
                read_torch_file(data, folder.describe(key)),
            )


def _scales(state: Any, label: str) -> Scales | None:
    """None for a module that did not run in FP8, or that took its scales from each step."""
    state = state[0] if isinstance(state, list | tuple) and state else state
    if isinstance(state, LazyTensor) and state.dtype == torch.uint8 and state.nbytes:
        state = read_tensor_pickle(memoryview(state.read().numpy().tobytes()), label, _INERT)
    elif isinstance(state, Record):
        state = read_torch_file(memoryview(_content(state, label)), label, _INERT)
    if not isinstance(state, dict) or not isinstance(scales := state.get("scale_fwd"), LazyTensor):
        return None
    factors = scales.read().flatten()[:2].tolist()
    if len(factors) < 2 or not all(0 < factor < math.inf for factor in factors):
        raise damaged(label, f"its FP8 scales are {factors}")
    return Scales(1 / factors[0], 1 / factors[1])


def _content(buffer: Record, label: str) -> bytes:
    """Of a pickled BytesIO. Protocol 2 spells bytes as text."""
    try:
        content = buffer.state[0]
        return content if isinstance(content, bytes) else bytes(content.args[0].encode("latin-1"))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise damaged(label, "it is not what Transformer Engine saves") from None

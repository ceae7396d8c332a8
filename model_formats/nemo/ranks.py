"""Weights saved as one state dict for each tensor-parallel and pipeline rank."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from model_formats.nemo.archive import Archive
from model_formats.nemo.chunks import is_weight
from model_formats.nemo.documents import NEMO1_CONFIG
from model_formats.nemo.names import LAYER, canonical_name
from model_formats.tensor_files import LazyTensor, concatenate
from model_formats.tensor_files.torch_file import named_tensors, read_torch_file
from service_core.errors import InvalidArgument

_RANK_FILE = re.compile(r"(?:mp_rank_(\d{1,9})/|tp_rank_(\d{1,9})_pp_rank_(\d{1,9})/)?model_weights\.ckpt")
_BY_COLUMNS = re.compile(
    r"\.(linear_proj|linear_fc2)\.weight$|\.(lora_dense_attention_adapter|lora_4htoh_adapter)\.linear_in\.weight$"
)
_BY_ROWS = re.compile(
    r"(word_embeddings|output_layer|linear_qkv|linear_fc1|linear_fc1_2|linear_in|linear_out)\.(weight|bias)$"
)

State = dict[str, LazyTensor]


def rank_files(archive: Archive) -> list[list[str]]:
    """For each pipeline stage, the file of each tensor-parallel rank."""
    matches = filter(None, map(_RANK_FILE.fullmatch, sorted(archive.names)))
    files = {(int(match[3] or 0), int(match[1] or match[2] or 0)): match[0] for match in matches}
    stages, ranks = (1 + max((place[axis] for place in files), default=-1) for axis in (0, 1))
    if len(files) != stages * ranks:
        raise InvalidArgument(
            "MISSING_RANK",
            f"{archive.label} has {len(files)} of the rank folders for {ranks} tensor and {stages} pipeline ranks. "
            "Copy the whole checkpoint.",
        )
    return [[files[stage, rank] for rank in range(ranks)] for stage in range(stages)]


def read_ranks(archive: Archive, stages: Sequence[Sequence[str]]) -> State:
    states = [_join([_read_state(archive, name) for name in files], archive.label) for files in stages]
    merged: State = {}
    for state, first in zip(states, _first_layers(archive, states), strict=True):
        for name, tensor in state.items():
            layer = LAYER.fullmatch(name)
            merged.setdefault(f"decoder.layers.{first + int(layer[1])}.{layer[2]}" if layer else name, tensor)
    return merged


def extra_states(archive: Archive) -> Iterator[tuple[str, Any]]:
    """Each module's `_extra_state`, once for each tensor-parallel rank."""
    stages = rank_files(archive)
    firsts = _first_layers(archive, [_read_state(archive, files[0]) for files in stages])
    for first, name in ((first, name) for first, files in zip(firsts, stages, strict=True) for name in files):
        for key, value in read_torch_file(archive.data(name), archive.describe(name)).items():
            layer = LAYER.fullmatch(canonical_name(str(key)))
            if layer and layer[2].endswith("._extra_state"):
                yield f"decoder.layers.{first + int(layer[1])}.{layer[2].removesuffix('._extra_state')}", value


def _first_layers(archive: Archive, states: Sequence[State]) -> list[int]:
    """Layer numbers restart at 0 in each stage."""
    sizes = [1 + max(_layer_numbers(state), default=-1) for state in states]
    total = archive.yaml(NEMO1_CONFIG).get("num_layers") if len(states) > 1 else None
    if isinstance(total, int) and sum(sizes) < total:
        # An adapter need not reach the last layer of a stage.
        sizes = [total // len(states)] * len(states)
    return [sum(sizes[:stage]) for stage in range(len(states))]


def _layer_numbers(state: State) -> set[int]:
    return {int(match[1]) for match in map(LAYER.fullmatch, state) if match}


def _read_state(archive: Archive, name: str) -> State:
    label = archive.describe(name)
    state = named_tensors(read_torch_file(archive.data(name), label), label)
    return {canonical_name(key): tensor for key, tensor in state.items() if is_weight(key)}


def _join(ranks: Sequence[State], label: str) -> State:
    joined = {}
    for name in dict.fromkeys(name for rank in ranks for name in rank):
        parts = [rank[name] for rank in ranks if name in rank]
        axis = 1 if _BY_COLUMNS.search(name) else 0 if _BY_ROWS.search(name) else None
        if axis is None:
            joined[name] = parts[0]
        elif len(parts) == len(ranks) and len({part.shape for part in parts}) == 1 and parts[0].ndim > axis:
            joined[name] = concatenate(parts, axis)
        else:
            raise InvalidArgument("RANKS_DISAGREE", f"The ranks of {label} do not hold equal slices of {name}.")
    return joined

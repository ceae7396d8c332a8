"""Routers and routed experts in transformers' names. Version 4 has a module for each expert, and 5 fuses them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from model_formats.adapters.lora import LoraModule
from model_formats.adapters.peft import PeftLora
from model_formats.adapters.peft_parameters import oriented
from model_formats.adapters.peft_selection import read_selection
from service_core.errors import InvalidArgument

_PATH = re.compile(
    r"((model|backbone|language_model)\.)*layers\.(?P<layer>\d{1,9})\.((mlp|block_sparse_moe|mixer)\.)?"
    r"(experts\.((?P<expert>\d{1,9})\.)?(?P<leaf>\w+)|(?<=_moe\.)(?P<granite>\w+_linear)|gate|router(\.layer|\.proj)?)"
    r"(\.weight)?"
)
# For gpt-oss in 4 bits, Unsloth has a list of the experts' modules for each matrix.
_LISTED = re.compile(r"\.experts\.(gate_up_proj|down_proj)s\.(\d+)$")
_MATRICES = {name: name for name in ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "router")}
_MATRICES |= {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_MATRICES |= {"input_linear": "gate_up_proj", "output_linear": "down_proj"}


class Place(NamedTuple):
    layer: int
    # "router", "gate_proj", "up_proj", "down_proj" or "gate_up_proj"
    matrix: str
    # None for the router, and for a tensor of all experts.
    expert: int | None = None


def locate(path: str) -> Place | None:
    """Of a module or of a tensor."""
    match = _PATH.fullmatch(_LISTED.sub(r".experts.\2.\1", path))
    if not match or not (matrix := _MATRICES.get(match["leaf"] or match["granite"] or "router")):
        return None
    return Place(int(match["layer"]), matrix, int(match["expert"]) if match["expert"] else None)


def unfused(place: Place, outputs: int, transposed: bool) -> dict[str, slice]:
    """The rows of each matrix in a tensor. gpt-oss, which is `transposed`, alternates them."""
    if place.matrix != "gate_up_proj":
        return {place.matrix: slice(None)}
    if transposed:
        return {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
    return {"gate_proj": slice(outputs // 2), "up_proj": slice(outputs // 2, None)}


def by_expert(adapter: PeftLora, width: int, transposed: bool) -> Mapping[Place, Mapping[int, LoraModule]]:
    """For each layer's `gate_proj`, `up_proj` and `down_proj`: the adapter of each expert that has one."""
    found: dict[Place, dict[int, LoraModule]] = defaultdict(dict)
    for path, place, expert, module in _experts(adapter, width, transposed):
        for matrix, rows in unfused(place, len(module.b), transposed).items():
            if found[key := Place(place.layer, matrix)].setdefault(expert, part := module.rows(rows)) is not part:
                raise InvalidArgument("INVALID_ADAPTER", f"{path} changes an expert's {key.matrix} a second time.")
    return found


def check_count(adapter: PeftLora, counts: Mapping[int, int]) -> None:
    """`counts` has the model's number of experts by layer. PEFT's tensors for all of them must have as many."""
    for name, module in adapter.stacks.items():
        if (place := locate(name)) and (count := counts.get(place.layer, 0)) != module.a.shape[1]:
            raise InvalidArgument(
                "ADAPTER_DOES_NOT_FIT",
                f"At rank {len(module.a)}, {name} has {module.a.shape[1]} experts, and the model has {count} there; "
                "was the adapter trained on another base model?",
            )


def is_one_expert(path: str) -> bool:
    return (place := locate(path)) is not None and place.expert is not None


def _experts(adapter: PeftLora, width: int, transposed: bool) -> Iterator[tuple[str, Place, int, LoraModule]]:
    for path, module in adapter.linears.items():
        if (place := locate(path)) and place.expert is not None:
            yield path, place, place.expert, module
    for name, stack in oriented(adapter.stacks, read_selection(adapter.config), width, transposed).items():
        if not (place := locate(name)):
            raise InvalidArgument("UNUSED_TENSOR", f"The adapter changes {name}, which is no known matrix of experts.")
        for expert in range(stack.a.shape[1]):
            yield name, place, expert, LoraModule(stack.a[:, expert], stack.b[:, expert])

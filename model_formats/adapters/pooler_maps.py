"""What a PEFT adapter does to a classifier's own linear maps, which lie after its layers, in its pooler.

PEFT trains a classifier's head whole, and saves it with the adapter. In the stored form that is the module `pooler`,
whose layer is the map's place in the pooler, with the weight as `down` and the bias as `up` [outputs, 1]. A low-rank
change to such a map is the module `pooler_lora`.
"""

import re

import torch

from model_formats.adapters.lora import Lora, LoraModule
from model_formats.adapters.modules import POOLER, POOLER_LORA, ModuleKey
from model_formats.adapters.peft import PeftLora, read_finite
from model_formats.spec.pooler import Dense, Pooler
from service_core.errors import InvalidArgument

_LAST = re.compile(r"classifier(\.out_proj)?|score")
_BEFORE_LAST = re.compile(r"bert\.pooler\.dense|classifier\.dense|pre_classifier")
# An embedder's source has this map, and never runs it.
_UNUSED = re.compile(r"((bert|roberta|mpnet)\.)?pooler\.dense")


def take_pooler_maps(adapter: PeftLora, pooler: Pooler) -> Lora:
    """Removes from `adapter` what it returns, and what has no effect."""
    maps = {}
    for path, module in list(adapter.linears.items()):
        if (place := _place(path, pooler)) is not None and module.magnitude is None:
            maps[ModuleKey("decoder", place, POOLER_LORA)] = adapter.linears.pop(path)
        elif not pooler.labels and _UNUSED.fullmatch(path):
            del adapter.linears[path]
    for path in [name.removesuffix(".weight") for name in adapter.others if name.endswith(".weight")]:
        if (place := _place(path, pooler)) is not None:
            maps[ModuleKey("decoder", place, POOLER)] = _whole(adapter, path, pooler, place)
    return maps


def _place(path: str, pooler: Pooler) -> int | None:
    places = [index for index, name in enumerate((_BEFORE_LAST, _LAST)[-len(pooler.layers) :]) if name.fullmatch(path)]
    return places[0] if places and pooler.labels else None


def _whole(adapter: PeftLora, path: str, pooler: Pooler, place: int) -> LoraModule:
    layer = pooler.layers[place]
    assert isinstance(layer, Dense)
    if layer.bias and f"{path}.bias" not in adapter.others:
        raise InvalidArgument("INVALID_ADAPTER", f"{path}.bias is missing from the file.")
    weight = read_finite(adapter.others.pop(f"{path}.weight"), path)
    bias = read_finite(adapter.others.pop(f"{path}.bias"), path) if layer.bias else torch.zeros(weight.shape[:1])
    if weight.ndim != 2 or bias.shape != weight.shape[:1]:
        raise InvalidArgument("INVALID_ADAPTER", f"The shapes of the weight and the bias of {path} do not agree.")
    return LoraModule(weight, bias[None])

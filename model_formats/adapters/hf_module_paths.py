"""Where a PEFT adapter's modules lie in a model that transformers' own modules compute: under their own paths."""

import re

from model_formats.adapters.fit import some
from model_formats.adapters.lora import Lora
from model_formats.adapters.modules import ROUTED, ModuleKey
from model_formats.adapters.peft import PeftLora
from model_formats.adapters.peft_experts import is_one_expert
from model_formats.adapters.peft_paths import place_experts
from model_formats.spec.hf_modules import HfLayer
from model_formats.spec.stack import ModelSpec
from service_core.errors import InvalidArgument

# An adapter may have been trained on the model with or without its head, or on a wrapper with a vision tower.
_WRAPPERS = re.compile(r"^((model|language_model)\.)+")


def place_by_path(adapter: PeftLora, spec: ModelSpec) -> Lora:
    layers = spec.decoder.blocks(HfLayer)
    keys = {
        _WRAPPERS.sub("", f"{layer.path}.{path}"): ModuleKey("decoder", index, module)
        for index, layer in enumerate(layers)
        for path, module in layer.lora_modules.items()
        if module not in ROUTED
    }
    routed = {*adapter.stacks, *filter(is_one_expert, adapter.linears)}
    found = {path: keys.get(_WRAPPERS.sub("", path)) for path in adapter.linears if path not in routed}
    unserved = () if any(layer.adaptable_experts for layer in layers) else routed
    if others := sorted([*unserved, *(path for path, key in found.items() if key is None)]):
        raise InvalidArgument(
            "UNUSED_TENSOR",
            f"The adapter changes {some(others)}. With implementation=transformers, adapters are served on the linear "
            "maps of the layers and on experts of the usual form, and not on routers. Merge it instead: build with "
            "merge_lora.",
        )
    placed = {key: adapter.linears[path] for path, key in found.items() if key}
    if len(placed) < len(found):
        raise InvalidArgument("INVALID_ADAPTER", "The adapter changes a module twice, under two spellings.")
    return placed | place_experts(adapter, spec)

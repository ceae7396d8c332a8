"""PEFT's `target_parameters`, whose tensors do not say which parameter they change, nor along which axes.

PEFT wraps a module once for each parameter, the first innermost, so the path of its tensors is the module's with
`.base_layer` once for each later one.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from model_formats.adapters.fit import some
from model_formats.adapters.lora import LoraModule
from model_formats.adapters.peft_selection import Selection
from service_core.errors import InvalidArgument

_NAMES = ("weight", "gate_up_proj", "up_proj", "down_proj")
_WRAPPER = ".base_layer"
_STACKED = re.compile(r".*\.(experts\.\w+|block_sparse_moe\.(in|out)put_linear\.weight)")


def parameter_names(selection: Selection, paths: Iterable[str]) -> dict[str, str]:
    """For those of a file's paths that belong to a targeted parameter, its name."""
    targets = selection.target_parameters or []
    if unknown := [target for target in targets if target.rpartition(".")[2] not in _NAMES]:
        raise InvalidArgument(
            "UNSUPPORTED_ADAPTER",
            f"target_parameters names {some(unknown)}, and only a layer's matrices are supported.",
        )
    wrappers = defaultdict(list)
    for path in paths:
        wrappers[path.replace(_WRAPPER, "")].append(path)
    named: dict[str, str] = {}
    for module, found in wrappers.items():
        chosen = [name for name in _parameters(module) if any(f".{name}".endswith(f".{end}") for end in targets)]
        expected = [module + _WRAPPER * depth for depth in reversed(range(len(chosen)))]
        if chosen and sorted(found) != sorted(expected):
            raise InvalidArgument(
                "INVALID_ADAPTER", f"target_parameters selects {some(chosen)}, but the file adapts {some(found)}."
            )
        if chosen and ".layers." not in f".{module}":
            raise InvalidArgument("UNSUPPORTED_ADAPTER", f"Target {module} with target_modules, not target_parameters.")
        named |= dict(zip(expected, chosen, strict=True))
    return named


def _parameters(module: str) -> list[str]:
    """In the module's own order. Nemotron-H's experts have no gate."""
    if not module.endswith(".experts"):
        return [f"{module}.weight"]
    return [f"{module}.{'up_proj' if module.endswith('.mixer.experts') else 'gate_up_proj'}", f"{module}.down_proj"]


def has_experts(parameter: str) -> bool:
    return _STACKED.fullmatch(parameter) is not None


def unflattened(name: str, module: LoraModule, rank: int, config: Mapping[str, Any]) -> LoraModule:
    """`lora_A` has one expert's ranks after another, and PEFT's `lora_B` one rank's experts after another."""
    if len(module.a) % rank or not (has_experts(name) or len(module.a) == rank):
        raise InvalidArgument(
            "INVALID_ADAPTER", f"{name} should have rank {rank}, but lora_A has {len(module.a)} rows."
        )
    if not has_experts(name):
        return module
    grouped = rank > 1 and _is_grouped_by_expert(name, config)
    b = module.b.unflatten(1, (-1, rank)) if grouped else module.b.unflatten(1, (rank, -1)).mT
    return LoraModule(module.a.unflatten(0, (-1, rank)).transpose(0, 1), b)


def _is_grouped_by_expert(name: str, config: Mapping[str, Any]) -> bool:
    """Unsloth has trained `lora_B` in `lora_A`'s order too. The shapes are the same, so only its record tells."""
    record = ("unsloth_fused_expert_lora", "parameters", name.rpartition(".")[2], "lora_B_layout")
    places = ((*within, *keys) for within in ((), ("auto_mapping",)) for keys in (record, record[-1:]))
    layout = next(filter(None, (_nested(config, *keys) for keys in places)), None)
    if layout in ("grouped_by_expert", "rank_major"):
        return bool(layout == "grouped_by_expert")
    if layout:
        raise InvalidArgument("UNSUPPORTED_ADAPTER", f"The lora_B_layout {layout!r:.80} of {name} is not supported.")
    if _nested(config, "auto_mapping", "unsloth_fixed"):
        raise InvalidArgument(
            "INVALID_ADAPTER",
            f"Unsloth trained {name}, and did not record the order of its lora_B. Set lora_B_layout in "
            'adapter_config.json: "grouped_by_expert" if its own kernels for experts trained it before unsloth_zoo '
            '2026.9.6, as is usual, or else "rank_major".',
        )
    return False


def _nested(values: object, *keys: str) -> object:
    for key in keys:
        values = values.get(key) if isinstance(values, Mapping) else None
    return values


def oriented(
    stacks: Mapping[str, LoraModule], selection: Selection, width: int, transposed: bool
) -> dict[str, LoraModule]:
    """With `a` on the experts' inputs, where some releases have it on their outputs.

    `width` is that of an expert's input. `transposed`: the model stores [experts, inputs, outputs], as gpt-oss does.
    """
    # Square matrices do not tell, but all of a file's lie the same way.
    signs = {
        (module.a.shape[-1] == width) != name.endswith(("down_proj", "output_linear.weight"))
        for name, module in stacks.items()
        if module.a.shape[-1] != len(module.b)
    }
    if not stacks or (all(signs) if signs else _release_adapts_inputs(stacks, selection, transposed)):
        return dict(stacks)
    return {name: replace(m, a=m.b.transpose(0, 2), b=m.a.transpose(0, 2)) for name, m in stacks.items()}


def _release_adapts_inputs(names: Collection[str], selection: Selection, transposed: bool) -> bool:
    release = selection.release
    if not release and not transposed:
        raise InvalidArgument(
            "INVALID_ADAPTER",
            f"{some(list(names))} is square, and PEFT swapped its axes in 0.19.1. Set peft_version in "
            "adapter_config.json to the release that trained the adapter.",
        )
    return release >= (0, 19, 1) or (transposed and release < (0, 19))

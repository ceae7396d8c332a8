"""Where transformers keeps the tensors of recurrent mixers, and how a family mixes them with attention."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from model_formats.families.hf_config import HfConfig
from model_formats.families.llama_like import Names
from model_formats.families.rules import Rule, Transform
from model_formats.spec.recurrent import Mamba2, Recurrent
from model_formats.spec.stack import StackSpec

if TYPE_CHECKING:
    from torch import Tensor


class Fused(NamedTuple):
    """The matrices in one of transformers' modules. `by_group` says that each group's rows lie together."""

    parts: tuple[str, ...]
    by_group: bool = False

    def rows(self, mixer: Recurrent, part: str) -> Transform:
        groups = mixer.num_groups if self.by_group else 1
        sizes = [mixer.outputs[name] // groups for name in self.parts]

        def transform(tensor: Tensor) -> Tensor:
            parts: tuple[Tensor, ...] = tensor.unflatten(0, (groups, -1)).split(sizes, dim=1)
            return parts[self.parts.index(part)].flatten(0, 1)

        return transform


INPUT_MODULES = {
    "in_proj": Fused(("z_proj", "v_proj", "k_proj", "q_proj", "a_proj")),
    "in_proj_qkvz": Fused(("q_proj", "k_proj", "v_proj", "z_proj"), by_group=True),
    "in_proj_ba": Fused(("b_proj", "a_proj"), by_group=True),
    "in_proj_qkv": Fused(("q_proj", "k_proj", "v_proj")),
    **{f"in_proj_{letter}": Fused((f"{letter}_proj",)) for letter in "zab"},
}
_RECURRENT, _ATTENTION = ("linear_attention", "mamba"), ("full_attention", "attention")


def recurrent_names(mixer: Recurrent, source: str, *input_modules: str) -> Names:
    names: Names = {name: f"{source}.{name}" for name in ("A_log", "dt_bias", "D", "norm")}
    names["o_proj"] = f"{source}.out_proj"
    for module in input_modules:
        fused = INPUT_MODULES[module]
        names |= {part: Rule(f"{source}.{module}", fused.rows(mixer, part)) for part in fused.parts}
    channels = Fused(("v_proj", "k_proj", "q_proj") if isinstance(mixer, Mamba2) else ("q_proj", "k_proj", "v_proj"))
    for part in channels.parts:
        names[f"{part[0]}_conv"] = Rule(f"{source}.conv1d", _taps(channels.rows(mixer, part)))
    return {"recurrent_norm": "input_layernorm"} | {f"recurrent.{name}": rule for name, rule in names.items()}


def _taps(rows: Transform) -> Transform:
    """A convolution's weight is [channels, 1, width]; its bias passes through."""
    return lambda tensor: rows(tensor.squeeze(1) if tensor.ndim == 3 else tensor)


def with_recurrent_layers(spec: StackSpec, config: HfConfig, mixer: Recurrent, usual: Sequence[str]) -> StackSpec:
    """`usual` stands in for `layer_types`."""
    kinds = config.get("layer_types", list[str], config.get("layers_block_type", list[str], usual))
    if len(kinds) != spec.num_layers or set(kinds) - {*_RECURRENT, *_ATTENTION}:
        config.complaints.append("layer_types in config.json must call each layer linear_attention or full_attention")
        return spec
    if set(kinds) & set(_RECURRENT):
        config.only("hidden_act", "silu")
    pairs = zip(spec.layers, kinds, strict=True)
    layers = (replace(layer, mixer=mixer) if kind in _RECURRENT else layer for layer, kind in pairs)
    return replace(spec, layers=tuple(layers))


def refuse_step_limits(config: HfConfig, *keys: str) -> None:
    """transformers clamps Mamba's time step in a prompt and not in the output, so a limit has no one meaning."""
    unlimited: tuple[list[float | Mapping[str, str] | None], ...] = (
        [0, float("inf")],
        [0, {"__float__": "Infinity"}],
        [0, None],
        [0, 1e308],
    )
    for key in keys:
        if config.values.get(key) not in unlimited:
            config.only(key, None)

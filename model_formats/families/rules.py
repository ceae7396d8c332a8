"""A family is a `StackSpec` made from the source's config, and a table of where each tensor comes from.

The table's keys are the names of `model_formats.spec.tensors`, with `{i}` for the layer:

    "layers.{i}.mlp.down_proj": "h.{i}.mlp.out",                  # serves `.weight` and `.bias` alike
    "layers.{i}.attention.k_proj": Rule("h.{i}.qkv", fused_qkv(attention, "k_proj")),
    "layers.{i}.mlp.gate_proj": "h.{i}.experts.{e}.w1",           # `{e}` stacks the experts
    "head.bias": "final_logits_bias",                             # a key with a suffix names one tensor

Only the tensors that the spec calls for are looked up, so one table can serve a family's every variant.
Families import no torch, so that a config can be checked before anything heavy is loaded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from model_formats.spec.attention import QKV, Attention
from model_formats.spec.stack import StackSpec
from model_formats.spec.tensors import split_layer

if TYPE_CHECKING:
    from torch import Tensor

Transform = Callable[..., "Tensor"]
_LAYER = "layers.{i}."


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Rule:
    """`transform` gets one tensor for each source name; a rule with no sources computes a constant.

    It must not look at values, because shapes are checked first by running it on meta tensors.
    """

    sources: str | tuple[str, ...]
    transform: Transform = _unchanged

    @property
    def names(self) -> tuple[str, ...]:
        return (self.sources,) if isinstance(self.sources, str) else self.sources

    def renamed(self, rename: Callable[[str], str]) -> Rule:
        return Rule(tuple(map(rename, self.names)), self.transform)


Rules = Mapping[str, Rule | str]


@dataclass(frozen=True)
class Stack:
    spec: StackSpec
    rules: Rules
    # Keys for config.json that the spec does not determine, such as an encoder-decoder's `model_type`.
    config: Mapping[str, Any] = field(default_factory=dict)

    def with_spec(self, **changes: Any) -> Stack:
        return Stack(replace(self.spec, **changes), self.rules, self.config)


def transposed(tensor: Tensor) -> Tensor:
    """For a weight stored as [in, out]; a bias passes through."""
    return tensor.t()


def plus_one(tensor: Tensor) -> Tensor:
    """For a norm that scales by 1 + weight."""
    return tensor.float() + 1


def rows(start: int, stop: int | None = None) -> Transform:
    return lambda tensor: tensor[start:stop]


def half(index: int) -> Transform:
    """The first (0) or second (1) half of the rows."""
    return lambda tensor: tensor.chunk(2)[index]


def sinusoids(spec: StackSpec, first: int) -> Rule:
    """fairseq's table of positions from `first` on. In float32, whose rounding the model was trained with."""

    def table() -> Tensor:
        import torch

        count, pairs = spec.max_positions, spec.hidden_size // 2
        frequencies = torch.exp(torch.arange(pairs, dtype=torch.float32) * -(math.log(10000) / max(1, pairs - 1)))
        angles = torch.arange(first, first + count, dtype=torch.float32)[:, None] * frequencies
        return torch.cat([angles.sin(), angles.cos(), torch.zeros(count, spec.hidden_size % 2)], dim=1)

    return Rule((), table)


def fused_qkv(attention: Attention, part: str, groups: int = 1) -> Transform:
    """One of `QKV` from rows that lie in `groups` runs of queries, then keys, then values."""
    queries, keys = attention.query_size // groups, attention.kv_size // groups

    def transform(tensor: Tensor) -> Tensor:
        parts: tuple[Tensor, ...] = tensor.unflatten(0, (groups, -1)).split([queries, keys, keys], dim=1)
        return parts[QKV.index(part)].flatten(0, 1)

    return transform


def query_or_gate(attention: Attention, index: int) -> Transform:
    """The queries (0) or the output gate (1) from rows in which each head's gate follows its query."""
    return lambda tensor: tensor.unflatten(0, (attention.num_heads, 2, -1))[:, index].flatten(0, 1)


def qkv_rules(attention: Attention, source: str, groups: int = 1) -> dict[str, Rule | str]:
    """The three self-attention rules for a source that stores q, k and v as one matrix."""
    return {f"{_LAYER}attention.{part}": Rule(source, fused_qkv(attention, part, groups)) for part in QKV}


def layer_rules(prefix: str, names: Rules) -> dict[str, Rule | str]:
    """Complete a table that is written within one layer: `prefix` goes before each source name.

    A key that begins with `layers.<number>.` holds for that layer alone.
    """
    table: dict[str, Rule | str] = {}
    for name, rule in names.items():
        key = name if name.startswith("layers.") else _LAYER + name
        table[key] = prefix + rule if isinstance(rule, str) else rule.renamed(lambda source: prefix + source)
    return table


def rule_for(rules: Rules, name: str) -> Rule:
    """The rule for one tensor, with the layer number and the suffix filled into its sources."""
    layer, rest = split_layer(name)
    general = name if layer is None else _LAYER + rest
    suffix = name[name.rindex(".") :]
    # The most particular key counts: a layer's own before that of all layers, a tensor's before its module's.
    keys = [(key.removesuffix(ending), ending) for key in (name, general) for ending in ("", suffix)]
    key, ending = next((found for found in keys if found[0] in rules), keys[-1])
    rule = rules[key]
    rule = Rule(rule) if isinstance(rule, str) else rule
    return rule.renamed(lambda source: source.replace("{i}", str(layer)) + ending)

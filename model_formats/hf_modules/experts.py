"""The modules of experts that our kernels can replace. Each is called with tokens, their experts and their weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model_formats.families.rules import Rule


class ExpertsForm(NamedTuple):
    # Our tensors, each [experts, out, in] or [experts, out], from the module's parameters.
    rules: dict[str, Rule]
    # Takes what `gate_proj` and `up_proj` give, side by side.
    activate: Callable[[Tensor], Tensor]
    # If that is no more than this module of the first half, times the second.
    plain_activation: Any = None
    # Its router may give a token one expert several times.
    repeats: bool = False


def experts_form(module: Any) -> ExpertsForm | None:
    name = type(module).__name__
    if name == "DbrxExperts":
        return _dbrx(module)
    if name == "Llama4TextExperts":
        return _gated(_fused("weight", "", lambda tensor: tensor.mT, True, True), module.act_fn)
    # What the decorator of transformers' `ExpertsInterface` sets.
    if not hasattr(module, "is_transposed") or getattr(module, "has_post_expert_norm", False):
        return None
    gated, halves = module.has_gate, getattr(module, "is_concatenated", True)
    rules = _fused("weight", "", lambda tensor: tensor.mT if module.is_transposed else tensor, gated, halves)
    if module.has_bias:
        rules |= _fused("bias", "_bias", lambda tensor: tensor, gated, halves)
    if {name for rule in rules.values() for name in rule.names} != set(module.state_dict()):
        return None
    if not gated:
        return ExpertsForm(rules, module.act_fn)
    if halves and module._apply_gate.__name__ == "_default_apply_gate":
        # LongCat sends what its identity experts take to real ones, with no weight.
        return _gated(rules, module.act_fn)._replace(repeats=name == "LongcatFlashExperts")
    gate = module._apply_gate
    return ExpertsForm(rules, gate if halves else lambda both: gate(torch.stack(both.chunk(2, -1), -1).flatten(-2)))


def _fused(kind: str, suffix: str, upright: Callable[[Tensor], Tensor], gated: bool, halves: bool) -> dict[str, Rule]:
    def part(index: int) -> Rule:
        def transform(tensor: Tensor) -> Tensor:
            return upright(tensor).chunk(2, 1)[index] if halves else upright(tensor)[:, index::2]

        return Rule(f"gate_up_proj{suffix}", transform)

    first = {"gate_proj": part(0), "up_proj": part(1)} if gated else {"up_proj": Rule(f"up_proj{suffix}", upright)}
    rules = first | {"down_proj": Rule(f"down_proj{suffix}", upright)}
    return {f"{name}.{kind}": rule for name, rule in rules.items()}


def _gated(rules: dict[str, Rule], activation: Any) -> ExpertsForm:
    def activate(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, -1)
        return up * activation(gate)  # type: ignore[no-any-return]

    return ExpertsForm(rules, activate, activation)


def _dbrx(module: Any) -> ExpertsForm:
    count = module.num_experts

    def stacked(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (count, -1))  # type: ignore[no-any-return]

    rules = {
        "gate_proj.weight": Rule("mlp.w1", stacked),
        "up_proj.weight": Rule("mlp.v1", stacked),
        "down_proj.weight": Rule("mlp.w2", lambda tensor: stacked(tensor).mT),
    }
    return _gated(rules, module.mlp.activation_fn)

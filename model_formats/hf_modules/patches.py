"""Patches for modules that would be wrong or slow on packed tokens. None changes the model as it was published."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map


def patch_modules(model: nn.Module, positions: int) -> None:
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if _reads_length(module):
            _fix_long_factors(module, positions)
            model.set_submodule(path, RotaryTable(module, positions))
        elif change := _PATCHES.get(type(module).__name__):
            change(model, path, module)


def _reads_length(module: nn.Module) -> bool:
    kinds: Any = getattr(module, "rope_type", "")
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    changing = any("dynamic" in str(kind) or kind == "longrope" for kind in kinds)
    return changing or type(module).__name__ == "PhimoeRotaryEmbedding"


def _fix_long_factors(rotary: Any, positions: int) -> None:
    """Phi-3.5-MoE's module would keep LongRoPE's short factors at every length."""
    if rotary.rope_type != "longrope":
        return
    rope = rotary.config.rope_parameters
    if positions > rope["original_max_position_embeddings"]:
        rotary.config = copy.copy(rotary.config)
        rotary.config.rope_parameters = rope | {"short_factor": rope["long_factor"]}


class RotaryTable(nn.Module):
    """For angles that depend on the longest position in the batch, which is read on the host.

    They are computed once, as for the longest sequence. Dynamic scaling begins only past the context length, and
    cached keys cannot be turned again when a sequence reaches LongRoPE's long factors.
    """

    def __init__(self, rotary: nn.Module, positions: int) -> None:
        super().__init__()
        self.rotary, self._positions = rotary, positions
        self._tables: dict[tuple[Any, ...], Any] = {}

    def forward(self, x: Tensor, position_ids: Tensor, *layer_type: str, **named: str) -> Any:
        if (key := (*layer_type, *named.values())) not in self._tables:
            everywhere = torch.arange(self._positions, device=x.device)[None]
            self._tables[key] = self.rotary(x, everywhere, *layer_type, **named)
        return tree_map(lambda table: table[0][position_ids], self._tables[key])


class _OwnPositions:
    """In place of a cache, for a layer that counts positions on from the cache's length."""

    def __init__(self, positions: Tensor) -> None:
        self._starts = positions - torch.arange(len(positions), device=positions.device)

    def get_seq_length(self, *_: Any) -> Tensor:
        return self._starts

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def _with_own_positions(_: nn.Module, args: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    key = "cache" if "cache" in named else "past_key_values"
    return args, {**named, key: _OwnPositions(named["position_ids"][0])}


def _llama4_layer(model: nn.Module, path: str, layer: Any) -> None:
    """Its temperature ignores `position_ids`."""
    # Only the cache reads the number, and layers with different ones would each be compiled.
    layer.self_attn.layer_idx = 0
    layer.register_forward_pre_hook(_with_own_positions, with_kwargs=True)


class _Llama4Moe(nn.Module):
    """The library sends every token through every expert, weighted by zero where it was not chosen."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.top_k = original.top_k
        self.experts, self.router, self.shared_expert = original.experts, original.router, original.shared_expert

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        weights, chosen = scores.topk(self.top_k)
        # The weights apply to the experts' inputs.
        pairs = (x[:, None] * weights[..., None]).flatten(0, 1)
        routed = self.experts(pairs, chosen.view(-1, 1), torch.ones_like(weights).view(-1, 1))
        return self.shared_expert(x) + routed.unflatten(0, (-1, self.top_k)).sum(1), logits


_PATCHES: dict[str, Callable[[nn.Module, str, Any], None]] = {
    "Llama4TextDecoderLayer": _llama4_layer,
    "Llama4TextMoe": lambda model, path, moe: model.set_submodule(path, _Llama4Moe(moe)),
}

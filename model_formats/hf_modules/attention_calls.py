"""Reads a call of the attention function, and refuses one that asks for more than our kernels compute."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from model_formats.hf_modules.refusal import Unfit, unfit_on_error
from model_formats.spec.hf_modules import AttentionCall

# The mask decides the window, as it does in the library's eager attention.
_UNDERSTOOD = {"scaling", "softcap", "s_aux", "sliding_window", "position_ids", "cache_position", "dropout"}
_UNDERSTOOD |= {"logits_to_keep"}
# Masks are compared with their rule up to this position, and around the edges of their first three windows.
_FARTHEST_KEY = 2**18


@dataclass(frozen=True)
class Mask:
    """What the library's mask functions give during the survey. A model that computes with its mask fails on it."""

    visible: Callable[..., Tensor]
    size: int | None

    @cached_property
    def reach(self) -> dict[str, int] | None:
        """The fields of `AttentionCall` that say the same, if any do."""
        size = min(self.size or _FARTHEST_KEY, _FARTHEST_KEY)
        queries = torch.tensor([0, 1, *(size * times + step for times in (1, 2) for step in (-1, 0, 1))])[:, None]
        keys, first = torch.arange(2 * size + 3)[None], torch.zeros(1, 1, dtype=torch.long)
        seen, causal = self.visible(first, first, queries, keys), keys <= queries
        if self.size is None:
            return {} if torch.equal(seen, causal) else None
        starts = {"window": queries + 1 - self.size, "chunk": queries // self.size * self.size}
        return next(
            ({name: self.size} for name, at in starts.items() if torch.equal(seen, causal & (keys >= at))), None
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unfit("it computes with the attention mask, and so has a mask of its own")


def describe_mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    return Mask(mask_function, local_size)


def read_call(path: str, module: Any, shapes: list[torch.Size], mask: Any, named: Mapping[str, Any]) -> AttentionCall:
    """`shapes` are those of the queries, keys and values."""
    if extra := [name for name, value in named.items() if name not in _UNDERSTOOD and _says_something(value)]:
        raise Unfit(f"{path} gives attention {', '.join(extra)}, which our kernels do not take")
    if not isinstance(mask, Mask):
        raise Unfit(f"{path} attends with a mask of its own, or with none")
    with unfit_on_error(f"{path} attends with a mask of its own"):
        reach: Any = mask.reach
    if reach is None:
        raise Unfit(f"the mask of {path} is not causal, a sliding window or chunks")
    if getattr(module, "is_causal", True) is False:
        # The library's eager attention goes by the mask, and its others by this.
        raise Unfit(f"{path} is set to attend both ways")
    (_, heads, _, key_size), (_, kv_heads, _, _), (_, value_heads, _, value_size) = shapes
    if heads % kv_heads or value_heads != kv_heads:
        raise Unfit(f"{path} has {heads} query heads, {kv_heads} key heads and {value_heads} value heads")
    sinks, scale = named.get("s_aux"), named.get("scaling")
    call = AttentionCall(
        path=path,
        num_heads=heads,
        num_kv_heads=kv_heads,
        key_size=key_size,
        value_size=value_size,
        scale=float(key_size**-0.5 if scale is None else scale),
        soft_cap=named.get("softcap") and float(named["softcap"]),
        null_logits=sinks is not None,
        **reach,
    )
    # The eager function is what the model means, and some leave out an argument that they are given.
    for meant in (call, replace(call, soft_cap=None)):
        if _is_eager(meant, module, named):
            return meant
    raise Unfit(f"the attention of {path} is more than a softmax of scaled products")


def _says_something(value: Any) -> bool:
    return value is not None and not isinstance(value, bool)


def _is_eager(call: AttentionCall, module: Any, named: Mapping[str, Any], tokens: int = 6) -> bool:
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(1, heads, tokens, size, generator=generator)
        for heads, size in (
            (call.num_heads, call.key_size),
            (call.num_kv_heads, call.key_size),
            (call.num_kv_heads, call.value_size),
        )
    )
    # From scores that a null logit outweighs, to those that a cap would flatten.
    q *= torch.logspace(-1, 1.5, tokens)[:, None] / (call.scale * call.key_size**0.5)
    mask = torch.full((1, 1, tokens, tokens), -torch.inf).triu(1)
    with unfit_on_error(f"the eager attention of {call.path} does not run"):
        eager = sys.modules[type(module).__module__].eager_attention_forward
        expected = eager(module, q, k, v, mask, **named)[0]
    k, v = (x.repeat_interleave(call.num_heads // call.num_kv_heads, 1) for x in (k, v))
    scores = q @ k.mT * call.scale
    scores = (scores if call.soft_cap is None else (scores / call.soft_cap).tanh() * call.soft_cap) + mask
    if call.null_logits:
        scores = torch.cat([scores, named["s_aux"].view(1, -1, 1, 1).expand(1, -1, tokens, 1)], -1)
    ours = (scores.softmax(-1)[..., :tokens] @ v).transpose(1, 2)
    return bool(ours.shape == expected.shape and torch.allclose(ours, expected, atol=1e-3))

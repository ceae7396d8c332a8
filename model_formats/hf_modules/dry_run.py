"""Runs a model of any size in a moment and without its weights, and notes what its modules do.

Each linear map, module of experts and attention is replaced by a cheap function of one token. Whatever then still
passes from token to token does so in the model's own code.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from model_formats.hf_modules.attention_calls import describe_mask
from model_formats.hf_modules.experts import ExpertsForm, experts_form
from model_formats.hf_modules.refusal import Unfit
from model_formats.hf_modules.skeleton import float32_paths, make_skeleton, put
from model_formats.spec.hf_modules import Style

_ATTENTION = "enginehouse_dry_run"
# A larger parameter, or a linear map's, is a view whose rows overlap, which takes next to no memory.
_LARGEST_DENSE = 2**18


class Attended(NamedTuple):
    path: str
    inputs: list[Tensor]
    mask: Any
    named: dict[str, Any]


class Projected(NamedTuple):
    path: str
    input: Tensor
    version: int


@dataclass
class Trace:
    """One pass, in order."""

    attended: list[Attended] = field(default_factory=list)
    projected: list[Projected] = field(default_factory=list)
    # By module of experts: how many pairs of a token and an expert it got.
    routed: dict[str, int] = field(default_factory=dict)
    entered: set[str] = field(default_factory=set)
    output: Tensor = field(default_factory=lambda: torch.empty(0))


class LastRank(NamedTuple):
    """Has a pass run as the last of several ranks. `whole` is the same pass on one."""

    ranks: int
    styles: Mapping[str, Style]
    whole: Trace


class DryRun:
    def __init__(self, config: Any, positions: int) -> None:
        transformers.AttentionInterface.register(
            _ATTENTION, lambda module, *args, **named: module.attend(*args, **named)
        )
        transformers.AttentionMaskInterface.register(_ATTENTION, describe_mask)
        self.model = model = make_skeleton(config, torch.bfloat16, _ATTENTION, positions)
        self.modules: dict[str, Any] = dict(model.named_modules())
        self.tensors: dict[str, Tensor] = model.state_dict()
        self.float32 = float32_paths(model, torch.float16)
        self.experts: dict[str, ExpertsForm] = {}
        # By path: outputs and inputs.
        self.linears: dict[str, tuple[int, int]] = {}
        self._generator = torch.Generator().manual_seed(0)
        self._trace = Trace()
        self._rank: LastRank | None = None
        for path, module in self.modules.items():
            self._stand_in(path, module)
        for path, tensor in self.tensors.items():
            put(model, path, self._drawn(path, tensor))
        model.float()

    def trace(self, run: Callable[[], Tensor], rank: LastRank | None = None) -> Trace:
        self._trace, self._rank = (trace := Trace()), rank
        try:
            with torch.no_grad():
                trace.output = run()
        finally:
            self._trace, self._rank = Trace(), None
        return trace

    def _drawn(self, path: str, like: Tensor) -> Tensor:
        if not like.is_floating_point():
            return torch.zeros(like.shape, dtype=like.dtype)
        if like.ndim < 2:
            return 0.1 * torch.randn(like.shape, generator=self._generator) + (not path.endswith("bias"))
        spread = 1 if "embed" in path else 1 / math.sqrt(like.shape[-1])
        if like.numel() <= _LARGEST_DENSE and path.rpartition(".")[0] not in self.linears:
            return spread * torch.randn(like.shape, generator=self._generator)
        return (spread * torch.randn(sum(like.shape), generator=self._generator)).as_strided(
            like.shape, [1] * like.ndim
        )

    def _stand_in(self, path: str, module: Any) -> None:
        module.register_forward_pre_hook(lambda *_: self._trace.entered.add(path))
        module.attend = partial(self._attend, path)
        if type(module) in (nn.Linear, Conv1D):
            outputs, inputs = module.weight.shape if type(module) is nn.Linear else module.weight.shape[::-1]
            self.linears[path] = outputs, inputs
            picks = torch.randint(inputs, (2 * outputs,), generator=self._generator)
            gains = torch.randn(2, outputs, generator=self._generator) / 2
            module.forward = partial(self._project, path, picks, gains)
        elif form := experts_form(module):
            self.experts[path] = form
            module.forward = partial(self._route, path)

    def _project(self, path: str, picks: Tensor, gains: Tensor, x: Tensor) -> Tensor:
        earlier = self._trace.projected
        earlier.append(Projected(path, x, x._version))
        rank = self._rank
        style = rank and rank.styles.get(path)
        if rank and style == "rowwise":
            whole = rank.whole.projected[len(earlier) - 1].input
            if not alike(x, whole.chunk(rank.ranks, -1)[-1]):
                raise Unfit(f"{path} does not get its part of the input")
            x = whole
        if x.shape[-1] != self.linears[path][1]:
            raise Unfit(f"{path} gets {x.shape[-1]} of its {self.linears[path][1]} inputs")
        y: Tensor = (x.gather(-1, picks.expand(*x.shape[:-1], -1)).unflatten(-1, (2, -1)) * gains).sum(-2)
        return y.chunk(rank.ranks, -1)[-1].contiguous() if rank and style == "colwise" else y

    def _route(self, path: str, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        self._trace.routed[path] = experts.numel()
        # Not by which experts were chosen, or rounding could tip a tie.
        return x.roll(1, -1) * weights.amax(-1).view(*x.shape[:-1], 1).tanh()

    def _attend(self, path: str, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **named: Any) -> Any:
        if not (q.ndim == 4 and len(q) == 1 and q.shape[2] == k.shape[2] == v.shape[2]):
            raise Unfit(f"{path} attends to other keys than those of its tokens")
        self._trace.attended.append(Attended(path, [q, k, v], attention_mask, named))
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        mixed = v + functional.pad((q + k).tanh(), (0, v.shape[-1] - q.shape[-1]))
        return mixed.transpose(1, 2).contiguous(), None


def alike(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= 1e-3 * theirs.abs().max())

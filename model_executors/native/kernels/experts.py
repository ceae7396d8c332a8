"""What the kernels of a mixture of experts take and give. A pair is one token with one of its chosen experts."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor
from torch.nn import functional

from model_executors.native.kernels.weight import Weight
from model_formats.spec.feed_forward import Activation


@dataclass(frozen=True, slots=True)
class Router:
    weight: Weight  # floats, of the model's type or float32; the logits are float32 either way
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    selection_bias: Tensor | None = None  # [experts] in float32: added to the scores for choosing only
    # Experts form groups, and only the best `top_groups` are chosen from. A group counts by the sum of its best
    # `group_scores`: 1 in DeepSeek-V2, 2 in V3.
    groups: int = 1
    top_groups: int = 1
    group_scores: Literal[1, 2] = 2

    def logits(self, x: Tensor) -> Tensor:
        bias = self.weight.bias
        return functional.linear(x.float(), self.weight.values.float(), None if bias is None else bias.float())


class Routes(NamedTuple):
    experts: Tensor  # [tokens, top_k] in int32, the best first
    weights: Tensor  # [tokens, top_k] in float32
    # For kernels that go expert by expert: the first `counts[e, 0]` of `pairs[e]` are expert e's, in any order.
    counts: Tensor | None = None
    pairs: Tensor | None = None


class Nonlinearity(NamedTuple):
    """With `gated`, `activation(first half) * (second half + shift)`.

    `limit` first caps the first half, and clamps the second on both sides. gpt-oss has "quick_gelu", 7 and 1.
    """

    activation: Activation | None = None
    gated: bool = False
    limit: float | None = None
    shift: float = 0.0

    def limited(self, y: Tensor) -> Tensor:
        """Apply `limit` and `shift` in place, which leaves a plain activation to do."""
        first, second = y.chunk(2, 1) if self.gated else (y, None)
        if self.limit is not None:
            first.clamp_(max=self.limit)
        if second is not None and (self.limit is not None or self.shift):
            second.copy_(self.second_factor(second))
        return y

    def second_factor(self, half: Tensor) -> Tensor:
        return (half if self.limit is None else half.clamp(-self.limit, self.limit)) + self.shift

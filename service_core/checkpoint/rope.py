"""Rotary positions: every scaling rule comes down to a list of frequencies and one magnitude."""

import math
from typing import Literal

import msgspec


class _Scaling(msgspec.Struct, frozen=True, kw_only=True, tag_field="type"):
    pass


class LinearScaling(_Scaling, frozen=True, tag="linear"):
    factor: float


class Llama3Scaling(_Scaling, frozen=True, tag="llama3"):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int


class YarnScaling(_Scaling, frozen=True, tag="yarn"):
    factor: float
    original_max_positions: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True


class LongRopeScaling(_Scaling, frozen=True, tag="longrope"):
    """A sequence longer than `original_max_positions` uses the long factors, at all of its positions."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_max_positions: int


Scaling = LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling


class RopeSpec(msgspec.Struct, frozen=True, kw_only=True):
    # Only the first `dim` channels of a head turn.
    dim: int
    base: float = 10000.0
    # "neox" pairs channel i with i + dim / 2, "gptj" pairs 2i with 2i + 1.
    style: Literal["neox", "gptj"] = "neox"
    scaling: Scaling | None = None
    # Multiplies every cosine and sine.
    magnitude: float = 1.0

    def frequencies(self, long: bool = False) -> list[float]:
        """The angle per position of each pair of channels. `long` matters to LongRoPE only."""
        plain = [self.base ** (-2 * pair / self.dim) for pair in range(self.dim // 2)]
        match self.scaling:
            case None:
                return plain
            case LinearScaling(factor=factor):
                return [frequency / factor for frequency in plain]
            case LongRopeScaling(short_factors=short_factors, long_factors=long_factors):
                return [f / s for f, s in zip(plain, long_factors if long else short_factors, strict=True)]
            case Llama3Scaling():
                shares = [_llama3_share(self.scaling, frequency) for frequency in plain]
            case YarnScaling():
                shares = self._yarn_shares(self.scaling)
        return [f * (1 - share + share / self.scaling.factor) for f, share in zip(plain, shares, strict=True)]

    def _yarn_shares(self, scaling: YarnScaling) -> list[float]:
        def pair_that_turns(times: float) -> float:
            return self.dim / 2 * math.log(scaling.original_max_positions / (times * math.tau), self.base)

        low, high = pair_that_turns(scaling.beta_fast), pair_that_turns(scaling.beta_slow)
        if scaling.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, self.dim - 1)
        return [_clamp((pair - low) / (high - low or 0.001)) for pair in range(self.dim // 2)]


def _llama3_share(scaling: Llama3Scaling, frequency: float) -> float:
    """How much of the scaling a frequency takes: all for slow ones, none for fast ones."""
    turns = scaling.original_max_positions * frequency / math.tau
    span = scaling.high_freq_factor - scaling.low_freq_factor
    return _clamp((scaling.high_freq_factor - turns) / span) if span else float(turns < scaling.low_freq_factor)


def _clamp(share: float) -> float:
    return min(max(share, 0.0), 1.0)

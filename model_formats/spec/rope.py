"""Rotary positions: every scaling rule comes down to a list of frequencies and one magnitude."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec

from model_formats.spec.base import Strict

_Factor = Annotated[float, msgspec.Meta(gt=0)]
_Length = Annotated[int, msgspec.Meta(ge=2)]


class _Scaling(Strict, frozen=True, kw_only=True, tag_field="type"):
    pass


class LinearScaling(_Scaling, frozen=True, tag="linear"):
    factor: _Factor


class Llama3Scaling(_Scaling, frozen=True, tag="llama3"):
    factor: _Factor
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: _Length


class YarnScaling(_Scaling, frozen=True, tag="yarn"):
    factor: _Factor
    original_max_positions: _Length
    beta_fast: _Factor = 32.0
    beta_slow: _Factor = 1.0
    truncate: bool = True


class LongRopeScaling(_Scaling, frozen=True, tag="longrope"):
    """A sequence longer than `original_max_positions` uses the long factors, at all of its positions."""

    short_factors: tuple[_Factor, ...]
    long_factors: tuple[_Factor, ...]
    original_max_positions: _Length


Scaling = LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling
_SCALINGS: dict[str, type[Scaling]] = {
    "linear": LinearScaling,
    "llama3": Llama3Scaling,
    "yarn": YarnScaling,
    **dict.fromkeys(("longrope", "su"), LongRopeScaling),
}


class RopeSpec(Strict, frozen=True, kw_only=True):
    # Only the first `dim` channels of a head turn.
    dim: int
    base: float = 10000.0
    # "neox" pairs channel i with i + dim / 2, "gptj" pairs 2i with 2i + 1.
    style: Literal["neox", "gptj"] = "neox"
    scaling: Scaling | None = None
    # Multiplies every cosine and sine.
    magnitude: float = 1.0
    # If given, only this many of the fastest pairs turn ("proportional" in transformers).
    turning_pairs: int | None = None

    def frequencies(self, long: bool = False) -> list[float]:
        """The angle per position of each pair of channels. `long` matters to LongRoPE only."""
        plain = [self.base ** (-2 * pair / self.dim) for pair in range(self.dim // 2)]
        if self.turning_pairs is not None:
            plain = [frequency * (pair < self.turning_pairs) for pair, frequency in enumerate(plain)]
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

    def complaints(self, head_size: int) -> list[str]:
        complaints = []
        if self.dim % 2 or not 0 < self.dim <= head_size:
            complaints.append(f"rotary positions cannot turn {self.dim} of a head's {head_size} channels")
        if isinstance(scaling := self.scaling, LongRopeScaling) and not (
            self.dim // 2 == len(scaling.short_factors) == len(scaling.long_factors)
        ):
            complaints.append(f"LongRoPE needs {self.dim // 2} short factors and as many long ones")
        return complaints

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


def read_scaling(parameters: Mapping[str, Any], max_positions: int) -> tuple[Scaling | None, float]:
    """The scaling and magnitude in a `rope_scaling` dictionary, which TensorRT-LLM shares with transformers.

    Raises `ValueError` for one that is unknown or incomplete.
    """
    kind = parameters.get("rope_type") or parameters.get("type")
    # Dynamic scaling begins only past the context length, where no sequence is allowed.
    if kind in (None, "default", "none", "dynamic"):
        return None, 1.0
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise ValueError(f"the type {kind!r} is not one of linear, dynamic, llama3, yarn and longrope")
    fields = {key: value for key, value in parameters.items() if value is not None}
    fields |= {
        "original_max_positions": fields.get("original_max_position_embeddings", max_positions),
        "short_factors": fields.get("short_factor"),
        "long_factors": fields.get("long_factor"),
    }
    try:
        known = {name: fields[name] for name in _SCALINGS[kind].__struct_fields__ if name in fields}
        scaling = msgspec.convert(known, _SCALINGS[kind])
        return scaling, float(fields.get("attention_factor") or _magnitude(scaling, fields, max_positions))
    except (msgspec.ValidationError, TypeError) as error:
        raise ValueError(str(error)) from None


def with_attention_factor(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """SGLang multiplies YaRN's magnitude by `attn_factor`. transformers knows only their product."""
    plain = {key: value for key, value in parameters.items() if key != "attn_factor"}
    if parameters.get("attn_factor") is None or parameters.get("attention_factor") is not None:
        return dict(parameters)
    with suppress(ValueError, TypeError, OverflowError):
        # YaRN's magnitude does not depend on the length.
        scaling, magnitude = read_scaling(plain, 2)
        if isinstance(scaling, YarnScaling):
            return plain | {"attention_factor": magnitude * float(parameters["attn_factor"])}
    return dict(parameters)


def _magnitude(scaling: Scaling, fields: Mapping[str, Any], max_positions: int) -> float:
    if isinstance(scaling, LongRopeScaling):
        factor = fields.get("factor", max_positions / scaling.original_max_positions)
        return math.sqrt(1 + math.log(max(factor, 1), scaling.original_max_positions))
    if isinstance(scaling, YarnScaling):
        slope = 0.1 * math.log(max(scaling.factor, 1))
        if fields.get("mscale") and fields.get("mscale_all_dim"):
            return float((1 + slope * fields["mscale"]) / (1 + slope * fields["mscale_all_dim"]))
        return 1 + slope
    return 1.0


def scaling_parameters(scaling: Scaling | None) -> dict[str, Any] | None:
    """The `rotary_scaling` value of a TensorRT-LLM config, which has other keys for LongRoPE."""
    if scaling is None or isinstance(scaling, LongRopeScaling):
        return None
    fields: dict[str, Any] = msgspec.to_builtins(scaling)
    fields.pop("truncate", None)
    if "original_max_positions" in fields:
        fields["original_max_position_embeddings"] = fields.pop("original_max_positions")
    return fields

"""A transformers `config.json`, read directly: versions 4 and 5 each misread some configs that the other saved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, cast

import msgspec
from msgspec.structs import replace

from model_formats.families.rules import Rules, Stack
from model_formats.spec.feed_forward import Activation
from model_formats.spec.rope import LinearScaling, RopeSpec, YarnScaling, read_scaling, with_attention_factor
from model_formats.spec.stack import StackSpec
from model_formats.trtllm.config import ACTIVATIONS
from service_core.errors import InvalidArgument

if TYPE_CHECKING:
    from model_formats.tensor_files import LazyTensor

_T = TypeVar("_T")
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
_Number = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
Tensors = Mapping[str, "LazyTensor"]


@dataclass(frozen=True, kw_only=True)
class Mapped:
    """What a family makes of one checkpoint. Specs may say "float32"; the source sets the real dtype."""

    decoder: Stack
    encoder: Stack | None = None
    ignored: tuple[str, ...] = ()
    # How many virtual tokens the model needs in order to be of any use.
    virtual_tokens: int = 0
    # What the user should know about it.
    notes: tuple[str, ...] = ()


class HfConfig:
    """A key that is absent or null takes the default. A value of the wrong type raises at once, because nothing
    that follows from it could be trusted; options that we do not support are gathered in `complaints`."""

    def __init__(
        self, values: Mapping[str, Any], complaints: list[str] | None = None, label: str = "config.json"
    ) -> None:
        self._label = label
        self.values = values
        self.complaints = [] if complaints is None else complaints

    def get(self, key: str, kind: Any, default: _T) -> _T:
        if self.values.get(key) is None:
            return default
        try:
            return cast(_T, msgspec.convert(self.values[key], kind, strict=False))
        except msgspec.ValidationError as error:
            raise self._invalid(f"{key} is {self.values[key]!r:.80}: {error}") from None

    def size(self, keys: str, default: int | None = None) -> int:
        """`keys` lists the spellings, separated by spaces."""
        for key in keys.split():
            if size := self.get(key, _Size, 0):
                return size
        if default is None:
            raise self._invalid(f"the key {' or '.join(keys.split())} is missing")
        return default

    def number(self, key: str, default: float) -> float:
        return self.get(key, _Number, default)

    def optional(self, key: str, default: float | None) -> Any:
        """For a number that null switches off."""
        return (self.get(key, Annotated[float, msgspec.Meta(ge=0)], 0) or None) if key in self.values else default

    def flag(self, key: str, default: bool) -> bool:
        return self.get(key, bool, default)

    def on_if_absent(self, key: str) -> bool:
        """For a flag that null switches off."""
        return self.flag(key, key not in self.values)

    def section(self, key: str) -> "HfConfig":
        return self.with_values(self.get(key, dict[str, Any], {}))

    def only(self, key: str, supported: object) -> None:
        if self.values.get(key) not in (None, supported):
            self.complaints.append(f"config.json sets {key}={self.values[key]!r}, which is not supported")

    def activation(self, key: str, default: str) -> Activation:
        name = self.get(key, str, default)
        if name not in ACTIVATIONS:
            self.complaints.append(f"config.json names the activation {name!r}; supported: {', '.join(ACTIVATIONS)}")
        return cast(Activation, ACTIVATIONS.get(name, "relu"))

    def with_values(self, values: Mapping[str, Any]) -> "HfConfig":
        """Other values, whose complaints are gathered with these."""
        return HfConfig(values, self.complaints, self._label)

    def with_defaults(self, /, **defaults: Any) -> "HfConfig":
        return self.with_values({**self.values, **{k: v for k, v in defaults.items() if self.values.get(k) is None}})

    def rope_block(self) -> "HfConfig":
        return self.section("rope_scaling" if self.values.get("rope_scaling") else "rope_parameters")

    def rope(self, head_size: int, positions: int, base: float = 10000.0, share: float | None = None) -> RopeSpec:
        """From `rope_parameters` (version 5) or the keys of version 4.

        `share` is the default part of a head that turns, in a family where that can be less than all of it.
        """
        block = self.rope_block()
        if any(isinstance(value, dict) for value in block.values.values()):
            self.complaints.append("config.json has rope parameters for each type of layer, which is not supported")
        base = block.number("rope_theta", self.number("rope_theta", base))
        given_share = block.number("partial_rotary_factor", self.number("partial_rotary_factor", share or 1.0))
        if share is None and given_share != 1:
            self.complaints.append(f"config.json sets partial_rotary_factor={given_share}, which this family lacks")
        # vLLM applies these at every length. transformers does so only for types that have no family here.
        for key in ("alpha", "short_mscale", "long_mscale"):
            block.only(key, None)
        parameters = {
            **block.values,
            "original_max_position_embeddings": self._original_length(positions),
            "attn_factor": block.get("attn_factor", _Number, None),
        }
        try:
            scaling, magnitude = read_scaling(with_attention_factor(parameters), positions)
        except ValueError as error:
            self.complaints.append(f"the rope scaling in config.json is not supported: {error}")
            scaling, magnitude = None, 1.0
        return RopeSpec(dim=int(head_size * given_share), base=base, scaling=scaling, magnitude=magnitude)

    def context_length(self, rope: RopeSpec | None, positions: int) -> int:
        """By convention, linear and YaRN scaling leave the config's `positions` at the unscaled length."""
        if rope and isinstance(rope.scaling, LinearScaling | YarnScaling):
            return max(positions, math.floor(self._original_length(positions) * rope.scaling.factor))
        return positions

    def _original_length(self, positions: int) -> int:
        key = "original_max_position_embeddings"
        return self.size(key, self.rope_block().size(key, positions))

    def _invalid(self, problem: str) -> InvalidArgument:
        return InvalidArgument("INVALID_CONFIG", f"{self._label} cannot be used: {problem}.")


def prefix_of(tensors: Tensors, prefix: str) -> str:
    """A model saved without its head has names without the base model's prefix."""
    return prefix if any(name.startswith(prefix) for name in tensors) else ""


def first_present(tensors: Tensors, *modules: str) -> str:
    """Of modules with tied weights, a file may keep any one. If it has none, the last is reported missing."""
    return next((module for module in modules if f"{module}.weight" in tensors), modules[-1])


def embedding_and_head(config: HfConfig, tensors: Tensors, embedding: str, head: str, tie: bool) -> dict[str, str]:
    """As in transformers 5, a head that the file holds is used even if the config calls it tied."""
    if config.flag("tie_word_embeddings", tie):
        embedding = first_present(tensors, embedding, head, embedding)
        head = first_present(tensors, head, embedding)
    return {"embedding": embedding, "head": head}


def tied(spec: StackSpec, rules: Rules, tensors: Tensors) -> StackSpec:
    """`spec`, saying whether its head really equals its embedding."""
    if rules["embedding"] == rules["head"]:
        return replace(spec, tied_head=True)
    embedding, head = (tensors.get(f"{rules[name]}.weight") for name in ("embedding", "head"))
    if embedding is None or head is None or (embedding.shape, embedding.dtype) != (head.shape, head.dtype):
        return spec
    pairs = zip(embedding.read().split(1024), head.read().split(1024), strict=True)
    return replace(spec, tied_head=all(ours.equal(theirs) for ours, theirs in pairs))


def decoder_only(
    spec: StackSpec,
    rules: Rules,
    config: HfConfig,
    tensors: Tensors,
    embedding: str,
    head: str = "lm_head",
    *,
    tie: bool = False,
    keys: Mapping[str, Any] | None = None,
    ignored: tuple[str, ...] = (),
) -> Mapped:
    """Add the rules for the embedding and the head. `tie` is the family's default for `tie_word_embeddings`."""
    rules = {**embedding_and_head(config, tensors, embedding, head, tie), **rules}
    stack = Stack(tied(spec, rules, tensors), rules, keys or {})
    return Mapped(decoder=stack, ignored=(*ignored, "*rotary_emb.inv_freq"))

"""What a backend says of itself before it runs. The API processes read this, so no backend's row imports torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from model_executors.protocol import Executor
from service_core.errors import ServiceError
from service_core.hardware.machine import Machine
from service_core.hardware.target import Target
from service_core.options.build import BuildOptions, Dtype, Limits
from service_core.options.load import FRONT_ONLY, SPEED_ONLY, LoadOptions, given_options


class Hindrance(NamedTuple):
    """Why a backend cannot take a build or a load."""

    # For the note of `auto`, which goes on to the next backend.
    cause: str
    # For a caller who insisted on this one.
    refusal: ServiceError


class Backend(ABC):
    name: ClassVar[str]
    # The fields of `Request` and `Decoding` that it honours. A request that sets another is refused.
    request_options: ClassVar[frozenset[str]]
    # The fields of `LoadOptions` that it reads. Another is refused, or listed as unapplied if it only affects speed.
    load_options: ClassVar[frozenset[str]]
    # Why it lacks a load option, where there is more to say than that it does.
    lacks: ClassVar[Mapping[str, str]] = {}
    # Whether it runs the artifact's `engine/`, compiled for one target, in place of the weights in `checkpoint/`.
    runs_engine: ClassVar[bool] = False
    # The precision of its products in a float32 model.
    float32_precision: ClassVar[Dtype] = "float32"
    # Whether LongRoPE's factors follow from `max_seq_len`, and not from each sequence's length.
    fixes_long_rope: ClassVar[bool] = False

    @abstractmethod
    def open(self, folder: Path, limits: Limits, options: LoadOptions) -> Executor:
        """Load the artifact laid out in `folder`. Heavy imports belong inside this."""

    @abstractmethod
    def examine(self, machine: Machine) -> tuple[bool, str]:
        """For `enginehouse doctor`: whether it can run here, and how or why not."""

    @abstractmethod
    def least_memory(self, limits: Limits, cached_tokens: int) -> Mapping[str, int]:
        """The load options under which it holds that many tokens in the least memory."""

    def target(self, machine: Machine) -> Target | None:
        """What it compiles for on this machine; None if it compiles nothing."""
        return None

    def build_hindrance(self, options: BuildOptions, obstacles: Sequence[str], machine: Machine) -> Hindrance | None:
        """`obstacles` are what keeps this model from being compiled."""
        return None

    def load_hindrance(
        self, options: LoadOptions, engine: Target | None, ranks: int, machine: Machine
    ) -> Hindrance | None:
        """`engine` is the artifact's target, None if it has no engine; `ranks` is its tp x pp."""
        return None

    def needs(self, path: str) -> bool:
        """Whether it reads this file of an artifact."""
        return not (is_checkpoint_weights(path) if self.runs_engine else path.startswith("engine/"))

    def unclaimed(self, options: LoadOptions, *, speed_only: bool) -> dict[str, str]:
        """The load options of one sort that are set and that it lacks, each with why."""
        return {
            name: self.lacks.get(field, f"the {self.name} backend has no such option")
            for name in given_options(options)
            if (field := name.partition(".")[0]) not in self.load_options | FRONT_ONLY
            and (field in SPEED_ONLY) == speed_only
        }


def is_checkpoint_weights(path: str) -> bool:
    return path.startswith("checkpoint/") and path.endswith(".safetensors")

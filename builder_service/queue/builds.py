"""A build's request, events and result, as the queue stores them."""

from collections.abc import Awaitable, Callable
from typing import Literal

import msgspec

from service_core.failure import Failure
from service_core.options.build import OWN_MTP, BuildOptions
from service_core.store.manifest import Artifact
from service_core.store.references import Tag

RANDOM_SCHEME = "random:"

Stage = Literal["fetch", "convert", "quantize", "compile", "verify", "publish"]
State = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class Submission(msgspec.Struct, frozen=True, kw_only=True):
    source: str
    revision: str
    # As `name:tag`.
    name: str
    options: BuildOptions
    priority: int
    labels: dict[str, str] = {}

    @property
    def locations(self) -> dict[str, str]:
        """What must be fetched, by the field that names it."""
        source = None if self.source.startswith(RANDOM_SCHEME) else self.source
        named = {"source": source, "tokenizer": self.options.tokenizer, "merge_lora": self.options.merge_lora}
        named["drafter"] = None if self.options.drafter == OWN_MTP else self.options.drafter
        return {field: location for field, location in named.items() if location is not None}


class Event(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    stage: Stage
    message: str = ""
    done: int = 0
    total: int = 0
    unit: str = ""
    # The worker fills these in.
    attempt: int = 0
    time: float = 0.0


# Adds an event to a running build.
Record = Callable[[Event], Awaitable[None]]


class Result(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    artifact: Artifact
    cached: bool
    unapplied_options: dict[str, str]


class Publication(msgspec.Struct, frozen=True, kw_only=True):
    """Noted before a build's tag moves, so that another worker can finish the step and give the true outcome."""

    tag: Tag
    # The tag's digest before; empty if it had none.
    previous: str
    result: Result


class Build(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    state: State
    submission: Submission
    result: Result | None
    error: Failure | None
    # Milliseconds since 1970.
    created: int
    ended: int | None

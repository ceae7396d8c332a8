"""What passes between a worker and a build's child processes."""

from pathlib import Path

import msgspec

from builder_service.queue.builds import Event, Result, Submission
from service_core.failure import Failure
from service_core.hardware.machine import Machine


class Input(msgspec.Struct, frozen=True):
    """A fetched location."""

    path: str
    digest: str
    # Leaves out tokenizers and settings.
    weights_digest: str
    revision: str = ""


class Prepared(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    key: str
    # By the field that names each: `source`, `tokenizer`, `merge_lora`, `drafter`.
    inputs: dict[str, Input]


class Order(msgspec.Struct, frozen=True, kw_only=True):
    """A child's first message."""

    submission: Submission
    machine: Machine
    # Identifies the code that builds.
    builder_digest: str
    folder: str
    home: str
    store_url: str
    cache_bytes: int
    allowed_roots: tuple[str, ...]
    allowed_buckets: tuple[str, ...]
    prepared: Prepared | None = None

    @property
    def cache_folder(self) -> Path:
        return Path(self.home) / "cache"


class AskForKey(msgspec.Struct, frozen=True, tag=True):
    """Answered once no other job is building this key."""

    key: str


class AskToPublish(msgspec.Struct, frozen=True, tag=True):
    """All is stored but the tag. Answered once that has moved."""

    result: Result


class Failed(msgspec.Struct, frozen=True, tag=True):
    failure: Failure


Report = Event | AskForKey | AskToPublish | Prepared | Result | Failed

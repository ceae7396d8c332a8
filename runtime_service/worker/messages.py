"""What the front and a worker say to each other. After `Load` and `Loaded`, each step is one message."""

import msgspec

from model_executors.commands import Command, Outcome
from model_executors.protocol import Capabilities, Output, Request, Stats
from service_core.failure import Failure
from service_core.options.build import Limits
from service_core.options.load import LoadOptions
from service_core.store.load_sample import LoadSample


class Load(msgspec.Struct, frozen=True, kw_only=True):
    backend: str
    folder: str
    # For the executor's temporary files, such as logits.
    scratch: str
    limits: Limits
    options: LoadOptions
    # Run before the model counts as loaded: it warms the model, and proves that it runs.
    trial: Request | None
    sample: LoadSample | None = None


class Loaded(msgspec.Struct, frozen=True, tag=True):
    capabilities: Capabilities
    stats: Stats
    load_check: str


class Commands(msgspec.Struct, array_like=True):
    # Each `Request` is encoded apart, after its id, so that one that cannot be read fails alone.
    requests: list[tuple[int, msgspec.Raw]] = []
    # Request id and sequence index.
    cancels: list[tuple[int, int | None]] = []
    # Comes after these requests, and before those of the next message.
    command: Command | None = None


class StepOutputs(msgspec.Struct, tag=True):
    outputs: list[Output]
    stats: Stats | None = None
    # The sign of life: the executor is idle, has computed, or awaits a grammar. A stuck one still answers cancels.
    healthy: bool = False
    # Of the oldest command that had none yet.
    outcome: Outcome | None = None


class Failed(msgspec.Struct, frozen=True, tag=True):
    """A worker's last message."""

    failure: Failure

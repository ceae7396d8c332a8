"""What an executor can be told to do between two steps, besides running requests."""

from typing import ClassVar

import msgspec

from service_core.failure import Failure
from service_core.store.load_sample import LoadSample


class BaseCommand(msgspec.Struct, frozen=True, tag=True):
    # Whether it waits for all earlier requests to end, and holds back later ones.
    needs_idle: ClassVar[bool] = False


class Sleep(BaseCommand, frozen=True):
    """Give back the device's memory. Only `Wake` may follow."""

    needs_idle: ClassVar[bool] = True


class Wake(BaseCommand, frozen=True):
    """If the memory is not there, this is refused with `OUT_OF_MEMORY` and the executor sleeps on."""


class StageTensors(BaseCommand, frozen=True):
    """Begin to stage the tensors of a safetensors file, which has the source's names and stays until the commit."""

    path: str
    # Whether it came through shared memory, and so from a process that may lend tensors by CUDA IPC.
    shared: bool = False
    # Whether a missing tensor is an error.
    whole: bool = False


class StageArtifact(BaseCommand, frozen=True):
    """Begin to stage the weights of an artifact that differs in nothing else that the executor reads."""

    folder: str


class StageMore(BaseCommand, frozen=True):
    """Follows while the outcome is `pending`."""


class DropStaged(BaseCommand, frozen=True):
    """Let go of what is staged, if anything is."""


class CommitWeights(BaseCommand, frozen=True):
    """Put what is staged in place, and forget all cached prefixes."""

    needs_idle: ClassVar[bool] = True


class Drain(BaseCommand, frozen=True):
    """Only waits."""

    needs_idle: ClassVar[bool] = True


class CheckLoad(BaseCommand, frozen=True):
    """The load check of the artifact whose weights were committed. The worker does this itself, through requests."""

    needs_idle: ClassVar[bool] = True
    folder: str
    sample: LoadSample | None


WeightCommand = StageTensors | StageArtifact | StageMore | DropStaged | CommitWeights
Command = Sleep | Wake | Drain | CheckLoad | WeightCommand


class Outcome(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    # Why the command was refused, which leaves the executor as it was.
    failure: Failure | None = None
    # Staging has more to do. Once it has not: the stored tensors that the commit will write, those of them that keep
    # some of their experts, the given ones that it passes over, and whether it took any from the artifact's files.
    pending: bool = False
    written: list[str] = []
    partly_kept: list[str] = []
    ignored: list[str] = []
    read_artifact: bool = False
    # What `CheckLoad` did.
    load_check: str = ""

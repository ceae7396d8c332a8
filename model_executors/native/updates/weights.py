"""One rank's weights over time: stage, then commit.

Staging does all that the commit will do but write, so whatever can be refused is refused while nothing has changed.
It holds one part at a time, since the cache has taken the device's other memory. Only tensors lent by CUDA IPC are all
copied: their owner could change them in the middle of the commit, which a sealed file's owner cannot.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from model_executors.commands import CommitWeights, Outcome, StageArtifact, StageMore, StageTensors, WeightCommand
from model_executors.native.model.parts import Parts, Read
from model_executors.native.model.shard import stored_tensors
from model_executors.native.updates.borrowed import borrowed_tensors, require_room
from model_formats.adapters.fit import some
from model_formats.checkpoint.spec_file import read_spec
from model_formats.conversion.updates import Converter
from model_formats.spec.tensors import stack_tensors
from model_formats.tensor_files import LazyTensor
from model_formats.tensor_files.buffers import map_file
from model_formats.tensor_files.safetensors_file import read_safetensors
from service_core.errors import FailedPrecondition, InvalidArgument, ResourceExhausted, ServiceError
from service_core.failure import Failure

log = logging.getLogger(__name__)

# Staging gives way to a step this often.
_TURN_SECONDS = 0.05
# Of lent tensors, the host keeps those up to this size. Copying the matrices would take longer than the update.
_KEPT_LOAN_BYTES = 4 << 20

# The key of a stack, and a tensor's name in it.
Name = tuple[str, str]


@dataclass
class _Staging:
    artifact: Path
    # What differs from that artifact once this is committed. None for values that only the device has.
    changes: dict[Name, LazyTensor | None] = field(default_factory=dict)
    # The tensors that the commit writes, by stack.
    written: dict[str, set[str]] = field(default_factory=dict)
    # Those whose present values it needs.
    kept: set[Name] = field(default_factory=set)
    # Those that came by CUDA IPC: at first in the lender's memory, then copies on this device.
    lent: dict[Name, LazyTensor] = field(default_factory=dict)
    stored: dict[str, Read] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    read_artifact: bool = False
    loans: ExitStack = field(default_factory=ExitStack)
    work: Iterator[bool] = field(default_factory=lambda: iter(()))


class Weights:
    def __init__(self, artifact: Path, device: torch.device) -> None:
        """The model is loaded with `parts`, and then `loaded` is called."""
        self._artifact, self._device = artifact, device
        self._spec = read_spec(artifact / "checkpoint")
        self.parts = {key: Parts(device) for key in self._spec.stacks}
        self._converter: Converter | None = None
        # A part may also need tensors that an update leaves out. Their present values are here, or else in the files.
        self._changes: dict[Name, LazyTensor | None] = {}
        self._staging: _Staging | None = None

    def loaded(self) -> None:
        for parts in self.parts.values():
            parts.source = None

    def perform(self, command: WeightCommand) -> Outcome:
        """A commit is never refused: if it fails, the weights are beyond use."""
        if isinstance(command, CommitWeights):
            self._commit()
            return Outcome()
        try:
            if not isinstance(command, StageMore):
                self._drop()
            if isinstance(command, StageTensors | StageArtifact):
                self._begin(command)
            return self._advance()
        except Exception as error:
            failure = _failure(error)
        self._drop()
        return Outcome(failure=failure)

    def _begin(self, command: StageTensors | StageArtifact) -> None:
        if self._spec.decoder.pooler or self._spec.mel_bins:
            raise FailedPrecondition("NOT_UPDATABLE", "Only a model that generates from text can change its weights.")
        if isinstance(command, StageArtifact):
            self._staging = staging = _Staging(Path(command.folder))
            staging.written = {key: set(stack_tensors(spec)) for key, spec in self._spec.stacks.items()}
        else:
            self._staging = staging = _Staging(self._artifact)
            self._convert(staging, command)
        if fixed := [name for key, names in staging.written.items() for name in names & self.parts[key].fixed]:
            raise FailedPrecondition("NOT_UPDATABLE", f"These cannot change while the model runs: {some(fixed)}.")
        staging.work = self._rehearse(staging)

    def _convert(self, staging: _Staging, command: StageTensors) -> None:
        file = map_file(Path(command.path))
        given = read_safetensors(file, "The update")
        lent = borrowed_tensors(file, self._device, staging.loans) if command.shared else {}
        self._converter = self._converter or Converter(self._artifact, self._device)
        present = {key: cache(partial(self._present, staging, key)) for key in self.parts}
        update = self._converter.convert(given | lent, present, command.whole)
        staging.ignored = update.ignored
        staging.written = {key: set(tensors) for key, tensors in update.tensors.items()}
        new = {(key, name): tensor for key, tensors in update.tensors.items() for name, tensor in tensors.items()}
        if lent:
            require_room(self._device, sum(tensor.nbytes for tensor in new.values()))
            staging.lent = new
        else:
            staging.changes |= new

    def _rehearse(self, staging: _Staging) -> Iterator[bool]:
        for name, lent in staging.lent.items():
            values = lent.read().to(self._device, copy=True)
            staging.lent[name] = LazyTensor.of(values)
            staging.changes[name] = _on_host(values) if values.nbytes <= _KEPT_LOAN_BYTES else None
            yield True
        staging.loans.close()
        for name, tensor in self._changes.items():
            if name[1] not in staging.written[name[0]]:
                # A copy, so that a few tensors do not hold all of an earlier update's file.
                staging.changes[name] = tensor and _detached(tensor)
                yield True
        for key, parts in self.parts.items():
            for part in parts.touched_by(staging.written[key]):
                parts.remake(part, staging.written[key], partial(self._read, staging, key))
                yield True

    def _advance(self) -> Outcome:
        if (staging := self._staging) is None:
            return Outcome()
        end = time.monotonic() + _TURN_SECONDS
        while next(staging.work, False):
            if time.monotonic() > end:
                return Outcome(pending=True)
        written = {(key, name): f"{key}/{name}".lstrip("/") for key, names in staging.written.items() for name in names}
        return Outcome(
            written=sorted(written.values()),
            partly_kept=[written[at] for at in staging.kept & written.keys()],
            ignored=staging.ignored,
            read_artifact=staging.read_artifact,
        )

    def _commit(self) -> None:
        staging = self._staging
        assert staging
        for key, parts in self.parts.items():
            for part in parts.touched_by(staging.written[key]):
                writes = parts.remake(part, staging.written[key], partial(self._read, staging, key))
                while writes:
                    writes.pop()()
        if staging.artifact != self._artifact:
            self._artifact, self._converter = staging.artifact, None
        self._changes = dict(staging.changes)
        self._drop()

    def _drop(self) -> None:
        if (staging := self._staging) is None:
            return
        self._staging = None
        staging.loans.close()
        # Its functions refer to it, and its files must not wait for the garbage collector.
        vars(staging).clear()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _read(self, staging: _Staging, key: str, name: str) -> Tensor:
        if tensor := staging.lent.get((key, name)) or staging.changes.get((key, name)):
            return tensor.read()
        if name in staging.written[key]:
            return self._stored(staging, key, name)
        return self._present(staging, key, name).read()

    def _present(self, staging: _Staging, key: str, name: str) -> LazyTensor:
        staging.kept.add((key, name))
        if (key, name) in self._changes:
            if (tensor := self._changes[key, name]) is None:
                raise InvalidArgument(
                    "MISSING_TENSOR",
                    f"{name} is computed together with tensors of this update, and its present values came by CUDA "
                    "IPC, so the host has no copy of them. Give it too.",
                )
            return _detached(tensor)
        # Kept, so that the files are read, and checked by the front, only once.
        staging.read_artifact = True
        staging.changes[key, name] = kept = _on_host(self._stored(staging, key, name))
        return kept

    def _stored(self, staging: _Staging, key: str, name: str) -> Tensor:
        if key not in staging.stored:
            folder = staging.artifact / "checkpoint" / key
            staging.stored[key] = stored_tensors(folder, self._spec.stacks[key], self._device)
        return staging.stored[key](name)


class _OnHost(LazyTensor):
    """In memory of its own."""


def _on_host(values: Tensor) -> LazyTensor:
    return _OnHost.of(values.to("cpu", copy=True))


def _detached(tensor: LazyTensor) -> LazyTensor:
    return tensor if isinstance(tensor, _OnHost) else _on_host(tensor.read())


def _failure(error: Exception) -> Failure:
    if isinstance(error, torch.OutOfMemoryError):
        advice = "The device has no room for one more layer's weights. Load the model with a lower memory_fraction."
        return Failure.of(ResourceExhausted("OUT_OF_MEMORY", advice))
    if not isinstance(error, ServiceError):
        log.exception("Weights could not be staged")
    return Failure.of(error)

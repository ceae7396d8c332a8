"""Stages an update while requests run, and commits it once they have ended. Later ones wait meanwhile."""

import asyncio
from collections.abc import Callable

from model_executors.commands import CommitWeights, Drain, Outcome, StageTensors
from model_executors.protocol import TensorFile
from runtime_service.models.instance import ModelInstance
from runtime_service.updates.ledger import Entry, Ledger
from runtime_service.updates.staging import dropping_staged, stage
from service_core.errors import FailedPrecondition, ServiceError, Unavailable


class Updates:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._committing: dict[ModelInstance, asyncio.Event] = {}

    def version(self, model: str) -> str:
        """Of its last update here, lost or not. Empty if it has had none."""
        return next((entry.version for entry in self._ledger.entries.values() if entry.model == model), "")

    def loss(self, model: str, instance: ModelInstance) -> ServiceError | None:
        """Set if the model's stable instance has the artifact's weights in place of updated ones."""
        entry = self._ledger.entries.get((model, instance.artifact.reference))
        if entry is None or instance.worker.weights_version:
            return None
        return Unavailable(
            "WEIGHTS_LOST",
            f"The weights {entry.version!r} of {model!r} were lost when its worker ended. Send all the tensors that "
            "were updated again, or load the model to return to its artifact's.",
        )

    def follow(self, model: str, artifact: str | None) -> None:
        """The model now serves this artifact, or with None has left its updates behind."""
        for entry in list(self._ledger.entries.values()):
            if entry.model == model and entry.artifact != artifact:
                self._ledger.forget(entry.key)

    async def settled(self, instance: ModelInstance) -> None:
        """A request that is submitted before the next `await` runs wholly on the worker's `weights_version`."""
        while commit := self._committing.get(instance):
            await commit.wait()

    async def apply(
        self, model: str, instance: ModelInstance, command: StageTensors, version: str, check: Callable[[], None]
    ) -> Outcome:
        """One at a time for a model. `check` raises once the caller has gone, since it may change lent tensors."""
        with instance.in_use(), await instance.awake():
            async with dropping_staged(instance.worker):
                outcome = await _stage_checked(instance, command, check)
                entry = Entry(model, instance.artifact.reference, version, frozenset(outcome.written))
                earlier = self._ledger.entries.get(entry.key)
                # Experts that it leaves out would silently be the artifact's again.
                lacking = earlier.tensors - entry.tensors.difference(outcome.partly_kept) if earlier else ()
                if lacking and (lost := self.loss(model, instance)):
                    missing = f"This update lacks {len(lacking)} of them, or some of their experts."
                    raise FailedPrecondition(lost.reason, f"{lost} {missing}")
                await self._commit(instance, entry.on_top_of(earlier), check)
        return outcome

    async def _commit(self, instance: ModelInstance, entry: Entry, check: Callable[[], None]) -> None:
        ledger, worker = self._ledger, instance.worker
        self._committing[instance] = done = asyncio.Event()
        try:
            await worker.perform(Drain())
            await asyncio.to_thread(ledger.write, entry)
            # The worker has its own copy by now, so what the caller does after this check cannot reach the weights.
            check()
            await worker.perform(CommitWeights())
            ledger.entries[entry.key], worker.weights_version, instance.unsaved = entry, entry.version, True
        except Exception:
            # No request has seen these weights, and a worker whose commit fails ends.
            if earlier := ledger.entries.get(entry.key):
                await asyncio.to_thread(ledger.write, earlier)
            else:
                ledger.forget(entry.key)
            raise
        finally:
            del self._committing[instance]
            done.set()


def require_unbound(version: str, *files: TensorFile | None) -> None:
    if version and any(file and file.bound for file in files):
        raise FailedPrecondition(
            "NO_BASE_WEIGHTS",
            "This adapter depends on the artifact's weights, as DoRA does, and the model's have been updated. "
            "Publish them with refit.",
        )


async def _stage_checked(instance: ModelInstance, command: StageTensors, check: Callable[[], None]) -> Outcome:
    """Hashing the artifact takes far longer than an update, so that is done only for one that reads it."""
    outcome = await stage(instance.worker, command, check)

    async def again() -> None:
        await stage(instance.worker, command, check)

    if outcome.read_artifact:
        await instance.files.read(again)
    return outcome

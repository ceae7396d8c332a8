"""The front's side of a worker's staging."""

import contextlib
from collections.abc import AsyncIterator, Callable

from model_executors.commands import DropStaged, Outcome, StageArtifact, StageMore, StageTensors
from runtime_service.worker.handle import Worker
from service_core.errors import ServiceError


async def stage(
    worker: Worker, command: StageTensors | StageArtifact, check: Callable[[], None] | None = None
) -> Outcome:
    """In short turns, between which the worker runs its requests. `check` may end it by raising."""
    outcome = await worker.perform(command)
    while outcome.pending:
        if check:
            check()
        outcome = await worker.perform(StageMore())
    return outcome


@contextlib.asynccontextmanager
async def dropping_staged(worker: Worker) -> AsyncIterator[None]:
    """After an error, every rank lets go of what it has staged."""
    try:
        yield
    except Exception:
        with contextlib.suppress(ServiceError):
            await worker.perform(DropStaged())
        raise

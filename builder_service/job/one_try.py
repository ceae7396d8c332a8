"""One try at a build: starts its children, answers them, limits them, and cleans up."""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from builder_service.job.forks import PIPELINE, PREPARE, Forks
from builder_service.job.journal import Journal
from builder_service.job.limits import check_limits
from builder_service.job.messages import AskForKey, AskToPublish, Failed, Order, Prepared, Report
from builder_service.job.tagging import move_tag
from builder_service.queue.attempts import Attempts
from builder_service.queue.builds import Event, Publication, Result, Submission
from builder_service.queue.client import Queue
from builder_service.settings import WorkerSettings
from service_core.errors import Aborted, ServiceError
from service_core.locations import remove_abandoned_downloads
from service_core.processes.children import Child, describe_exit
from service_core.store.artifacts import Artifacts
from service_core.store.files import disk_errors
from service_core.store.references import Pinned, parse_tag

_TICK_SECONDS = 0.2
_LAST_WORD_SECONDS = 10
_KEPT_OUTPUT_BYTES = 16 << 10
_QUOTED_CHARACTERS = 300


class Worker(NamedTuple):
    """What the builds of one process share."""

    settings: WorkerSettings
    queue: Queue
    artifacts: Artifacts
    forks: Forks


class Try:
    def __init__(self, worker: Worker, build_id: str, journal: Journal, started: float) -> None:
        self._settings, self._queue, self._artifacts, self._forks = worker
        self._id = build_id
        self._journal = journal
        self._started = started
        self._claim: str | None = None

    async def run(self, order: Order) -> Result:
        folder = Path(order.folder)
        output = folder / "output.log"
        try:
            with disk_errors(folder):
                folder.mkdir()
            outcome = await self._run_child(PREPARE, order, output)
            if isinstance(outcome, Prepared):
                outcome = await self._run_child(PIPELINE, msgspec.structs.replace(order, prepared=outcome), output)
            assert isinstance(outcome, Result)
            return outcome
        except ServiceError:
            text = _tail(output)
            # The queue may be on the disk that this build has filled.
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
            if text:
                await self._journal.log(f"The build's process wrote:\n{text}")
            raise
        finally:
            await asyncio.to_thread(self._clean_up, order)

    def _clean_up(self, order: Order) -> None:
        shutil.rmtree(order.folder, ignore_errors=True)
        remove_abandoned_downloads(order.submission.locations.values())
        if self._claim:
            with suppress(ServiceError):
                self._queue.database.release(self._claim, self._id)

    async def _run_child(self, module: str, order: Order, output: Path) -> Prepared | Result:
        async with await self._forks.start(module, output) as child:
            child.channel.send(order)
            while True:
                match await self._next_report(child):
                    case Event() as event:
                        await self._journal.add(event)
                    case AskForKey(key):
                        await self._wait_for_key(key, child)
                        child.channel.send(True)
                    case AskToPublish(result):
                        result = await self._publish(order.submission, result)
                        # The build has succeeded, whatever becomes of the child. It only has its lease to give back.
                        child.channel.send(True)
                        with suppress(asyncio.TimeoutError):
                            await asyncio.wait_for(child.channel.receive(Report), _LAST_WORD_SECONDS)
                        return result
                    case Failed(failure):
                        raise failure.error()
                    case Prepared() as prepared:
                        return prepared
                    case None:
                        raise self._crash(await child.wait(), output)

    def _crash(self, code: int, output: Path) -> Aborted:
        last = _tail(output).rpartition("\n")[2][-_QUOTED_CHARACTERS:]
        quote = f" Its output ends: {last}" if last else ""
        return Aborted(
            "BUILD_CRASHED", f"The build's process {describe_exit(code)}, in the {self._journal.stage} stage.{quote}"
        )

    async def _next_report(self, child: Child) -> Report | None:
        receiving: asyncio.Future[Report | None] = asyncio.ensure_future(child.channel.receive(Report))
        try:
            while not (await asyncio.wait([receiving], timeout=_TICK_SECONDS))[0]:
                await self._tick(child)
            report = receiving.result()
        finally:
            receiving.cancel()
        if isinstance(report, Event):
            check_limits(self._settings, self._started, child.pid)
        return report

    async def _tick(self, child: Child) -> None:
        check_limits(self._settings, self._started, child.pid)
        await self._journal.pulse()

    async def _wait_for_key(self, key: str, child: Child) -> None:
        self._claim = f"key/{key}"
        awaited = None
        while holder := await asyncio.to_thread(self._other_builder, self._claim):
            if holder != awaited:
                awaited = holder
                await self._journal.log(f"Waiting for the equal build {holder}")
            await asyncio.sleep(_TICK_SECONDS)
            await self._tick(child)

    def _other_builder(self, claim: str) -> str | None:
        """Take the claim, or name the running build that has it."""
        while (holder := self._queue.database.claim(claim, self._id)) != self._id:
            if (build := self._queue.find(holder)) and build.state == "running":
                return holder
            self._queue.database.release(claim, holder)
        return None

    async def _publish(self, submission: Submission, result: Result) -> Result:
        tag = parse_tag(submission.name)
        # Read before the pulse, which proves that the build is still this worker's.
        previous = await asyncio.to_thread(self._artifacts.target, tag)
        await self._journal.pulse(now=True)
        if not await asyncio.to_thread(self._queue.may_publish, self._id):
            raise Aborted("BUILD_CANCELLED", "The build was cancelled.")
        if submission.labels:
            pinned = Pinned(tag.name, result.artifact.digest)
            labels = await asyncio.to_thread(self._artifacts.label, pinned, submission.labels)
            result = msgspec.structs.replace(result, artifact=msgspec.structs.replace(result.artifact, labels=labels))
        publication = Publication(tag=tag, previous=previous, result=result)
        await asyncio.to_thread(Attempts(self._queue.database, self._id).note_publication, publication)
        await move_tag(self._artifacts, publication)
        return result


def _tail(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _KEPT_OUTPUT_BYTES))
        return file.read().decode(errors="replace").replace("\0", "").strip()
    return ""

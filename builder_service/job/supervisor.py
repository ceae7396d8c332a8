"""The worker's side of a build: starts its children, answers them, limits them, and cleans up."""

import asyncio
import logging
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path

import msgspec

from builder_service import metrics
from builder_service.job.cache import digest_builder
from builder_service.job.forks import PIPELINE, PREPARE, Forks
from builder_service.job.journal import Journal
from builder_service.job.limits import check_limits
from builder_service.job.messages import AskForKey, AskToPublish, Failed, Order, Prepared, Report
from builder_service.queue.builds import Event, Record, Result, Submission
from builder_service.queue.client import Queue
from builder_service.settings import WorkerSettings
from service_core.errors import Aborted, ServiceError, Unavailable
from service_core.failure import Failure
from service_core.hardware.machine import this_machine
from service_core.locations import remove_abandoned_downloads
from service_core.processes.children import Child, describe_exit
from service_core.store.files import disk_errors

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_LONGEST_BACKOFF_SECONDS = 60
_KEPT_OUTPUT_BYTES = 16 << 10
_QUOTED_CHARACTERS = 300


class Supervisor:
    def __init__(self, settings: WorkerSettings, queue: Queue, forks: Forks, folder: Path) -> None:
        self.settings = settings
        self.queue = queue
        self.forks = forks
        self._folder = folder
        self._builder_digest = digest_builder()

    async def run(self, build_id: str, submission: Submission, record: Record) -> Result | Failure:
        log.info("Build started", extra={"build": build_id, "tag": submission.name})
        journal = Journal(record)
        outcome: Result | Failure
        with metrics.RUNNING.track_inprogress():
            try:
                outcome = await self._run_with_retries(build_id, submission, journal)
                ending = "cached" if outcome.cached else "built"
            except ServiceError as error:
                outcome, ending = Failure.of(error), error.reason
        journal.end_stage()
        metrics.BUILDS.labels(ending).inc()
        log.info("Build ended", extra={"build": build_id, "outcome": ending})
        return outcome

    async def _run_with_retries(self, build_id: str, submission: Submission, journal: Journal) -> Result:
        started = time.monotonic()
        for retries in range(self.settings.job_retries):
            try:
                return await _Try(self, build_id, journal, started).run(self._order(submission))
            except Unavailable as error:
                seconds = min(2 * 2**retries, _LONGEST_BACKOFF_SECONDS)
                metrics.RETRIES.inc()
                await journal.log(f"Trying again in {seconds} s: {error}")
                await asyncio.sleep(seconds)
        return await _Try(self, build_id, journal, started).run(self._order(submission))

    def _order(self, submission: Submission) -> Order:
        settings = self.settings
        return Order(
            submission=submission,
            machine=this_machine(),
            builder_digest=self._builder_digest,
            folder=str(self._folder / uuid.uuid4().hex),
            home=str(settings.home),
            store_url=settings.store_url,
            cache_bytes=settings.cache_bytes,
            allowed_roots=tuple(map(str, settings.allowed_roots)),
            allowed_buckets=settings.allowed_buckets,
        )


class _Try:
    def __init__(self, supervisor: Supervisor, build_id: str, journal: Journal, started: float) -> None:
        self._settings = supervisor.settings
        self._queue = supervisor.queue
        self._forks = supervisor.forks
        self._id = build_id
        self._journal = journal
        self._started = started
        self._claim: str | None = None
        # From here on the tag may have moved, so no limit may fail the build.
        self._publishing = False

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
                    case AskToPublish():
                        await self._commit()
                        child.channel.send(True)
                    case Failed(failure):
                        raise failure.error()
                    case Prepared() | Result() as outcome:
                        return outcome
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
        if not self._publishing:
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
            if self._queue.get(holder).state == "running":
                return holder
            self._queue.database.release(claim, holder)
        return None

    async def _commit(self) -> None:
        await self._journal.pulse(now=True)
        if not await asyncio.to_thread(self._queue.may_publish, self._id):
            raise Aborted("BUILD_CANCELLED", "The build was cancelled.")
        self._publishing = True


def _tail(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _KEPT_OUTPUT_BYTES))
        return file.read().decode(errors="replace").replace("\0", "").strip()
    return ""

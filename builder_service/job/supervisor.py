"""The worker's side of a build: tries it until it has an outcome."""

import asyncio
import logging
import time
import uuid
from contextlib import suppress
from pathlib import Path

from builder_service import metrics
from builder_service.job.cache import digest_builder
from builder_service.job.journal import Journal
from builder_service.job.messages import Order
from builder_service.job.one_try import Try, Worker
from builder_service.job.tagging import move_tag
from builder_service.queue.attempts import Attempts
from builder_service.queue.builds import Record, Result, Submission
from service_core.errors import ServiceError, Unavailable
from service_core.failure import Failure
from service_core.hardware.machine import this_machine

log = logging.getLogger(__name__)

_LONGEST_BACKOFF_SECONDS = 60


class Supervisor:
    def __init__(self, worker: Worker, folder: Path) -> None:
        self._worker = worker
        self._folder = folder
        self._builder_digest = digest_builder()

    async def finish(self, attempts: Attempts) -> Result | None:
        if publication := await asyncio.to_thread(attempts.publication):
            with suppress(ServiceError):
                await move_tag(self._worker.artifacts, publication)
                return publication.result
            await asyncio.to_thread(attempts.note_publication, None)
        return None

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
        for retries in range(self._worker.settings.job_retries):
            try:
                return await Try(self._worker, build_id, journal, started).run(self._order(submission))
            except Unavailable as error:
                seconds = min(2 * 2**retries, _LONGEST_BACKOFF_SECONDS)
                metrics.RETRIES.inc()
                await journal.log(f"Trying again in {seconds} s: {error}")
                await asyncio.sleep(seconds)
        return await Try(self._worker, build_id, journal, started).run(self._order(submission))

    def _order(self, submission: Submission) -> Order:
        settings = self._worker.settings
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

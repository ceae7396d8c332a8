"""Puts a builder process together: its API, its worker, or both."""

import asyncio
import logging
import math
import os
from contextlib import AsyncExitStack, closing

from builder_service.api.artifacts import ArtifactApi
from builder_service.api.builder import BuilderApi
from builder_service.job.forks import Forks
from builder_service.job.one_try import Worker
from builder_service.job.supervisor import Supervisor
from builder_service.metrics import QUEUED
from builder_service.queue.client import Queue
from builder_service.queue.consumer import Consumer
from builder_service.settings import BuilderSettings, WorkerSettings
from enginehouse.v1 import artifact_pb2, builder_pb2
from service_core import tracing
from service_core.errors import ServiceError, Unavailable
from service_core.processes.scratch import own_folder, remove_abandoned
from service_core.rpc.server import Server

log = logging.getLogger(__name__)

# After the drain. A queue that is locked or out of reach holds each call for half a minute.
_LEAVING_SECONDS = 5
_PRUNING_SECONDS = 600


async def serve(settings: WorkerSettings) -> None:
    """A process that is only a worker serves nothing but health checks."""
    server = Server(settings)
    async with AsyncExitStack() as stack:
        service = "enginehouse-builder" if isinstance(settings, BuilderSettings) else "enginehouse-worker"
        # First, so that the children's imports overlap the rest.
        works = not isinstance(settings, BuilderSettings) or settings.worker
        forks = stack.enter_context(closing(Forks())) if works else None
        stack.enter_context(tracing.exporting(settings.otlp_endpoint, service))
        folder = stack.enter_context(own_folder(settings.work_folder))
        store = await asyncio.to_thread(settings.open_store)
        queue = stack.enter_context(closing(await asyncio.to_thread(Queue, settings.queue_url)))
        QUEUED.set_function(lambda: _queue_length(queue))
        if isinstance(settings, BuilderSettings):
            builds, artifacts = BuilderApi(settings, queue, store, folder), ArtifactApi(queue, store, folder)
            server.add(builder_pb2.DESCRIPTOR.services_by_name["BuilderService"], builds)
            server.add(artifact_pb2.DESCRIPTOR.services_by_name["ArtifactService"], artifacts)
            if seconds := settings.keep_builds_seconds:
                stack.callback(asyncio.create_task(_keep_pruning(queue, seconds)).cancel)
        if forks is None:
            await asyncio.to_thread(remove_abandoned, settings.work_folder)
            return await server.serve()
        consumer = Consumer(
            settings, queue, Supervisor(Worker(settings, queue, store.artifacts, forks), folder), folder
        )
        await asyncio.to_thread(consumer.start)
        stack.push_async_callback(_stop_or_exit, consumer)
        return await server.serve(consumer.stop)


async def _stop_or_exit(consumer: Consumer) -> None:
    """Exits as if killed, and so leaves the working folder, by which the next process sees that this one has gone."""
    try:
        await asyncio.wait_for(consumer.stop(), _LEAVING_SECONDS)
    except asyncio.TimeoutError:
        log.warning("Stopping without the queue's answer. Another worker will take over any build of this one")
        os._exit(0)


async def _keep_pruning(queue: Queue, seconds: float) -> None:
    while True:
        try:
            await asyncio.to_thread(queue.prune, seconds)
        except ServiceError as error:
            log.warning("Cannot remove old builds: %s", error)
        await asyncio.sleep(min(max(seconds, 1), _PRUNING_SECONDS))


def _queue_length(queue: Queue) -> float:
    try:
        return len(queue.newest(["queued"]))
    except Unavailable:
        return math.nan

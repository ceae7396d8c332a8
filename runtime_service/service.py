"""Puts the runtime's parts together and runs them."""

import asyncio
import contextlib
import socket

import prometheus_client

from enginehouse.v1 import adapter_pb2, pooling_pb2, runtime_pb2
from runtime_service.adapters.registry import AdapterRegistry
from runtime_service.api.grpc.adapters import READ_METHODS, WRITE_METHODS, AdapterServicer
from runtime_service.api.grpc.pooling import POOLING_METHODS, PoolingServicer
from runtime_service.api.grpc.runtime import GENERATE_METHODS, RuntimeServicer
from runtime_service.api.triton.servicer import add_triton
from runtime_service.chat import rendering
from runtime_service.metrics import ModelCollector, SleepCollector
from runtime_service.models.catalog import Models
from runtime_service.models.replicas import Replicas
from runtime_service.models.room import Room
from runtime_service.models.served import SERVING
from runtime_service.models.slot import Replica
from runtime_service.requests.admission import Admission
from runtime_service.routing import RouterCollector
from runtime_service.settings import RuntimeSettings
from runtime_service.updates.ledger import Ledger
from runtime_service.updates.updates import Updates
from service_core import tracing
from service_core.errors import InvalidArgument
from service_core.hardware.memory import host_memory
from service_core.processes.children import ForkServer
from service_core.processes.gc_tuning import relax_garbage_collection
from service_core.processes.scratch import own_folder, remove_abandoned
from service_core.rpc.server import Server
from service_core.store.history import History
from service_core.store.pools import Pool

PRELOAD = [
    "runtime_service.worker.loop",
    "model_executors.native.opening",
    "model_executors.native.preload",
    "runtime_service.adapters.child",
]
_RUNTIME = runtime_pb2.DESCRIPTOR.services_by_name["RuntimeService"]
_POOLING = pooling_pb2.DESCRIPTOR.services_by_name["PoolingService"]
_ADAPTERS = adapter_pb2.DESCRIPTOR.services_by_name["AdapterService"]


async def serve(settings: RuntimeSettings) -> None:
    if settings.http_metrics and not settings.http_listen:
        raise InvalidArgument("INVALID_ADDRESS", "--http-metrics needs --http-listen.")
    server = Server(settings)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(tracing.exporting(settings.otlp_endpoint, "enginehouse-runtime"))
        forks = stack.enter_context(contextlib.closing(ForkServer(PRELOAD)))
        stack.callback(rendering.forks().close)
        folder = stack.enter_context(own_folder(settings.home / "runtime"))
        remove_abandoned(folder.parent)
        store = settings.open_store()
        history = History(store, settings.pool, settings.keep_versions)
        pool = Pool(store, settings.pool, history.note)
        adapters = AdapterRegistry(store, pool, forks, folder)
        asleep_bytes = host_memory().total // 2 if settings.asleep_bytes is None else settings.asleep_bytes
        room = Room(settings.awake_bytes, asleep_bytes, settings.turn_seconds)
        updates = Updates(Ledger(settings.home / "updates" / pool.name, folder))
        models = Models(Replica(store, pool, forks, adapters, folder, settings.hang_seconds, room, updates))
        stack.push_async_callback(models.close)
        admission = Admission(models, adapters, settings.max_requests, settings.max_backlog_bytes)
        locations = settings.open_locations(store)
        replicas = Replicas(store, models, f"{socket.gethostname()}:{server.address.port}")
        stack.push_async_callback(replicas.leave)

        server.add(_RUNTIME, RuntimeServicer(models, admission, history, replicas), GENERATE_METHODS)
        servicer = AdapterServicer(models, adapters, history, locations, store, settings.home)
        server.add(_ADAPTERS, servicer, READ_METHODS, WRITE_METHODS)
        server.add(_POOLING, PoolingServicer(admission), POOLING_METHODS)
        healthy = asyncio.Event()
        add_triton(server, models, admission, adapters, healthy)
        prometheus_client.REGISTRY.register(ModelCollector(models.statistics))
        prometheus_client.REGISTRY.register(SleepCollector(models.resting_places))
        prometheus_client.REGISTRY.register(RouterCollector(models))
        await models.refresh()
        await server.set_health(_RUNTIME.full_name, False)
        reports = (replicas.report(), _report_health(server, models, healthy, settings.require_model))
        for work in (models.follow_pool(), *reports):
            stack.callback(asyncio.create_task(work).cancel)
        if settings.http_listen:
            from runtime_service.api.http.server import serve_http  # aiohttp is slow to import

            await stack.enter_async_context(serve_http(settings, server, models, admission, healthy))
        relax_garbage_collection()
        await server.serve(admission.drain)


async def _report_health(server: Server, models: Models, healthy: asyncio.Event, require_model: bool) -> None:
    """The service is ready once its first models have loaded, and while any of its models takes requests.

    So one model that no replica can run does not take the others out of a load balancer.
    """
    known: set[str] = set()
    warmed = False
    while True:
        changed = models.changed
        states = {served.name: served.state for served in models.listed() if served.name in models.pool.records}
        known |= states.keys()
        for name in known:
            await server.set_health(f"models/{name}", states.get(name) in SERVING)
        warmed = warmed or "loading" not in states.values()
        serves = not SERVING.isdisjoint(states.values()) if states else not require_model
        (healthy.set if warmed and serves else healthy.clear)()
        await server.set_health(_RUNTIME.full_name, healthy.is_set())
        await changed.wait()

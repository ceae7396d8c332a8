"""The worker process: drives one executor until the front closes the channel."""

import contextlib
import logging
import tempfile
import time
from pathlib import Path

import msgspec

from model_executors.load_check import open_checked
from model_executors.probes import complete
from model_executors.protocol import Details, Executor, Output, Request
from runtime_service.worker.messages import Commands, Failed, Load, Loaded, StepOutputs
from service_core.errors import InvalidArgument, ResourceExhausted, ServiceError
from service_core.failure import Failure
from service_core.processes.channel import Channel
from service_core.processes.gc_tuning import relax_garbage_collection

log = logging.getLogger(__name__)

# An executor with nothing to run waits this long at most, which bounds the delay to a new request.
_POLL_SECONDS = 0.001
_STATS_SECONDS = 0.25


def serve(channel: Channel) -> None:
    try:
        load: Load = channel.receive(Load)
        executor, checked = open_checked(load.backend, Path(load.folder), load.limits, load.options, load.sample)
        # Only now, since loading may open sockets there, whose paths must be short.
        tempfile.tempdir = load.scratch
        if load.trial:
            complete(executor, [load.trial])
        relax_garbage_collection()
        channel.send(Loaded(executor.capabilities, executor.stats(), checked))
        _drive(executor, channel)
        executor.close()
    except Exception as error:
        if not isinstance(error, ServiceError):
            log.exception("The executor failed")
        with contextlib.suppress(ConnectionError):
            channel.send(Failed(_recognised(Failure.of(error))))


def _drive(executor: Executor, channel: Channel) -> None:
    unfinished = steps = 0
    stats_due = 0.0
    while (taken := _take_commands(executor, channel, 0 if unfinished else _STATS_SECONDS)) is not None:
        outputs = executor.poll(_POLL_SECONDS if unfinished or taken else 0)
        unfinished += taken - sum(output.final for output in outputs)
        stats, healthy = None, False
        if not unfinished or time.monotonic() > stats_due:
            stats, stats_due = executor.stats(), time.monotonic() + _STATS_SECONDS
        if stats:
            idle = not (unfinished or stats.running or stats.waiting)
            healthy = idle or stats.steps != steps or stats.awaited_masks > 0
            steps = stats.steps
        if outputs or healthy:
            with contextlib.suppress(ConnectionError):
                channel.send(StepOutputs(outputs, stats, healthy))


def _take_commands(executor: Executor, channel: Channel, timeout: float) -> int | None:
    """Apply all that have come. Returns the number of new requests, or None once the channel is closed."""
    taken = 0
    while True:
        try:
            commands: Commands | None = channel.receive(Commands, timeout)
        except (EOFError, ConnectionError):
            return None
        if commands is None:
            return taken
        if requests := _read_requests(commands, channel):
            executor.submit(requests)
        for request_id, index in commands.cancels:
            executor.cancel(request_id, index)
        taken, timeout = taken + len(requests), 0


def _read_requests(commands: Commands, channel: Channel) -> list[Request]:
    requests = []
    for request_id, encoded in commands.requests:
        try:
            requests.append(msgspec.msgpack.decode(encoded, type=Request))
        except msgspec.ValidationError as error:
            failure = Failure.of(InvalidArgument("INVALID_REQUEST", f"The executor cannot take the request: {error}"))
            with contextlib.suppress(ConnectionError):
                channel.send(StepOutputs([Output(request_id, 0, [], final=True, details=Details(failure=failure))]))
    return requests


def _recognised(failure: Failure) -> Failure:
    """torch, CUDA and TensorRT each have their own type for this, but share the words."""
    text = failure.message
    if failure.code != ServiceError.code or not any(sign in text.lower() for sign in ("out of memory", "memoryerror")):
        return failure
    advice = "The model does not fit in memory. Unload another, or lower memory_fraction."
    return Failure.of(ResourceExhausted("OUT_OF_MEMORY", f"{advice} {text}"))

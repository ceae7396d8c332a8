"""Calls that stay open, and peers that go silent."""

import contextlib
import queue
import socket
import threading
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from enginehouse.endpoint import keepalive

Status = health_pb2.HealthCheckResponse


def watch(channel, service=""):
    return health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(service=service), timeout=50)


def test_watchers_hear_each_change_and_do_not_hold_up_a_shutdown(start):
    echo = start(drain_seconds=600)
    with grpc.insecure_channel(echo.runtime_address) as channel:
        server, model, leaving = watch(channel), watch(channel, "models/first"), watch(channel, "models/first")
        assert [next(each).status for each in (server, model, leaving)] == [
            Status.SERVING,
            *[Status.SERVICE_UNKNOWN] * 2,
        ]
        leaving.cancel()
        echo.load("first")
        assert any(each.status == Status.SERVING for each in model)
        asks = queue.Queue()
        asks.put(reflection_pb2.ServerReflectionRequest(list_services=""))
        reflecting = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter(asks.get, None))
        next(reflecting)

        echo.service.process.terminate()
        assert echo.service.process.wait(40) == 0
        asks.put(None)
        assert [next(each).status for each in (server, model)] == [Status.NOT_SERVING] * 2
        assert {each.code() for each in (server, model, reflecting)} == {grpc.StatusCode.UNAVAILABLE}


@contextlib.contextmanager
def relay(address):
    """Gives its own address, and an event after which it drops all bytes but keeps its connections open."""
    silent, (host, port) = threading.Event(), address.rsplit(":", 1)

    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not silent.is_set():
                    target.sendall(data)

    def accept():
        with listener.accept()[0] as near:
            threading.Thread(target=copy, args=(far, near), daemon=True).start()
            copy(near, far)

    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection((host, int(port))) as far:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", silent


def test_a_silent_peer_is_noticed_in_the_stated_time(echo):
    """Two seconds stand in for the minute. An option that gRPC passed over would leave its default of a minute."""
    with relay(echo.runtime_address) as (address, silent), grpc.insecure_channel(address, keepalive(2)) as channel:
        watching = watch(channel)
        next(watching)
        silent.set()
        began = time.monotonic()
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            next(watching)
    assert time.monotonic() - began < 30
    options = dict(keepalive())
    assert options["grpc.keepalive_time_ms"] + options["grpc.http2.ping_timeout_ms"] == 60_000

"""Trouble with one request, at either end of a worker's channel, leaves the worker running."""

import asyncio
import socket
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from model_executors.protocol import Decoding, Details, Output, Request, Stats
from runtime_service.worker import loop
from runtime_service.worker.handle import Worker
from service_core.processes.channel import Channel
from service_core.processes.children import AsyncChannel


class Echo:
    """Answers a request with a file of logits, and then ends it."""

    def __init__(self, folder):
        self.folder, self.outputs, self.cancelled = folder, [], []

    def submit(self, requests):
        for request in requests:
            (path := self.folder / str(request.id)).touch()
            self.outputs.append(Output(request.id, 0, request.prompt))
            self.outputs.append(Output(request.id, 0, [], "length", True, Details(context_logits=str(path))))

    def cancel(self, request_id, index):
        self.cancelled.append(request_id)

    def poll(self, timeout):
        outputs, self.outputs = self.outputs, []
        return outputs

    def stats(self):
        return Stats()


class Caller:
    def __init__(self, broken=False):
        self.broken, self.outcome = broken, asyncio.get_running_loop().create_future()

    def receive(self, output):
        if self.broken:
            raise FileNotFoundError("logits")
        if output.final:
            self.outcome.set_result(output.details.failure.reason if output.details.failure else output.finish_reason)

    def fail(self, failure):
        self.outcome.set_result(failure.reason)


def test_a_request_that_cannot_be_sent_read_or_answered_fails_alone(tmp_path):
    def request(number, **options):
        return Request(id=number, prompt=[1], decoding=Decoding(max_tokens=1, **options))

    async def scenario():
        child = SimpleNamespace(pid=0, channel=await AsyncChannel.over(ours))
        worker = Worker(child, Mock(stats=Stats()), 300, pytest.fail)
        with pytest.raises(OverflowError):
            worker.submit(request(1, seed=2**70), Caller())
        callers = Caller(), Caller(broken=True), Caller()
        for each, caller in zip((request(2, top_k=1.5), request(3), request(4)), callers, strict=True):
            worker.submit(each, caller)
        assert [await caller.outcome for caller in callers] == ["INVALID_REQUEST", "UNEXPECTED_ERROR", "length"]
        worker.submit(request(5), last := Caller())
        assert await last.outcome == "length"
        assert worker.failure is None

    executor = Echo(tmp_path)
    ours, theirs = socket.socketpair()
    driving = threading.Thread(target=loop._drive, args=(executor, Channel(theirs), None))
    driving.start()
    with ours, theirs:
        try:
            asyncio.run(scenario())
        finally:
            theirs.shutdown(socket.SHUT_RDWR)
            driving.join()
    assert executor.cancelled == [3]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["4", "5"]

"""The load generator, against a server that costs almost nothing."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import enginehouse
from enginehouse.bench import Workload, measure
from enginehouse.v1 import runtime_pb2, runtime_pb2_grpc


class Instant(runtime_pb2_grpc.RuntimeServiceServicer):
    """Answers in the costliest form for a client: one token in each delta."""

    def __init__(self):
        self.requests = []

    def GetModel(self, request, context):
        return runtime_pb2.GetModelResponse(model={"vocab_size": 32000})

    def Generate(self, messages, context):
        for message in messages:
            self.requests += [submission.request for submission in message.submissions]
            length = self.requests[-1].options.max_tokens
            deltas = [{"request_id": one.request_id, "token_ids": [7], "text": " word"} for one in message.submissions]
            yield from [runtime_pb2.GenerateResponse(deltas=deltas)] * (length - 1)
            yield runtime_pb2.GenerateResponse(deltas=[d | {"summary": {"output_tokens": length}} for d in deltas])


@pytest.fixture
def instant():
    server, servicer = grpc.server(ThreadPoolExecutor(2)), Instant()
    runtime_pb2_grpc.add_RuntimeServiceServicer_to_server(servicer, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with enginehouse.Client(address, address) as client:
        yield client, servicer
    server.stop(None)


def test_it_takes_in_100_000_tokens_for_each_second_of_processor_time(instant):
    report = measure(instant[0], "m", Workload(requests=2048, concurrency=1024))
    assert (report.output_tokens, report.output_characters) == (2048 * 128, 2048 * 128 * 5)
    # Processor time, the server's included, so that a busy machine does not matter.
    assert report.output_tokens / (report.client_cpu * report.seconds) > 100_000


def test_prompts_differ_adapters_rotate_and_the_warm_up_is_not_counted(instant):
    client, server = instant
    workload = Workload(requests=6, concurrency=2, input_len=9, output_len=20, loras=["a", "b", ""])
    assert [measure(client, "m", workload).output_tokens for _ in range(2)] == [120, 120]
    assert len({tuple(request.token_ids.ids) for request in server.requests}) == len(server.requests) == 16
    assert [request.lora for request in server.requests[2:8]] == ["a", "b", ""] * 2
    assert all(len(request.token_ids.ids) == 9 and request.options.ignore_eos for request in server.requests)

"""Spans as an OTLP receiver gets them, on OpenTelemetry's own service definition."""

import asyncio
import json
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import enginehouse
from enginehouse.v1 import builder_pb2, builder_pb2_grpc, runtime_pb2, runtime_pb2_grpc
from runtime_service.api.triton import kserve_pb2
from service_core import tracing
from service_core.errors import ServiceError
from tests.support.http import send
from tests.support.services import wait_until

otlp = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
otlp_grpc = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc")

PARENT = "00f067aa0ba902b7"
SERVER, ERROR = 2, 2


def values(attributes):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in attributes}


class Receiver(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        # While it is cleared, calls wait, and are listed.
        self.answering, self.waiting = threading.Event(), []
        self.answering.set()

    def Export(self, request, context):
        if not self.answering.is_set():
            self.waiting.append(context)
            self.answering.wait()
        self.spans += [
            (values(part.resource.attributes)["service.name"], span)
            for part in request.resource_spans
            for scope in part.scope_spans
            for span in scope.spans
        ]
        return otlp.ExportTraceServiceResponse()

    def trace(self, headers):
        """The service, the span under the caller's, and its children, which must fill it in order."""
        trace_id = headers["traceparent"].split("-")[1]
        ((service, whole),) = wait_until(
            lambda: [
                (service, span)
                for service, span in self.spans
                if (span.trace_id.hex(), span.parent_span_id.hex()) == (trace_id, PARENT)
            ]
        )
        children = [span for _, span in self.spans if span.parent_span_id == whole.span_id]
        starts, ends = [one.start_time_unix_nano for one in children], [one.end_time_unix_nano for one in children]
        assert [*starts, whole.end_time_unix_nano] == [whole.start_time_unix_nano, *ends] == sorted([starts[0], *ends])
        assert (whole.kind, whole.trace_state) == (SERVER, headers["tracestate"])
        return service, whole, {one.name: (one.end_time_unix_nano - one.start_time_unix_nano) / 1e9 for one in children}


def caller(sampled=True):
    return {"traceparent": f"00-{uuid.uuid4().hex}-{PARENT}-0{int(sampled)}", "tracestate": "vendor=state"}


@pytest.fixture(scope="module")
def receiver():
    receiver, server = Receiver(), grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(receiver, server)
    receiver.endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield receiver
    server.stop(None).wait()


@pytest.fixture(scope="module")
def traced(receiver, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        settings = {"otlp_endpoint": receiver.endpoint, "runtime": {"http_listen": "127.0.0.1:0"}}
        client = enginehouse.local(tmp_path_factory.mktemp("traced"), **settings)
    with client:
        yield client


def build(client, source, headers):
    request = builder_pb2.SubmitBuildRequest(source=str(source), name="traced")
    with grpc.insecure_channel(client.builder_address) as channel:
        answer = builder_pb2_grpc.BuilderServiceStub(channel).SubmitBuild(request, metadata=tuple(headers.items()))
    return client.job(answer.build.id)


@pytest.fixture(scope="module")
def built(traced, source):
    headers = caller()
    job = build(traced, source("llama"), headers)
    job.wait()
    traced.load("traced")
    return job, headers


@pytest.mark.slow
def test_a_build_continues_its_callers_trace_through_the_queue(traced, built, receiver, source, tmp_path):
    job, headers = built
    service, whole, stages = receiver.trace(headers)
    assert (service, whole.name, whole.status.code) == ("enginehouse-builder", "build", 0)
    assert list(stages) == ["queue", "fetch", "convert", "verify", "publish"]
    assert values(whole.attributes) == {
        "enginehouse.build": job.id,
        "enginehouse.tag": "traced:latest",
        "enginehouse.attempt": 1,
        "enginehouse.artifact": job.wait().reference,
        "enginehouse.outcome": "built",
    }

    build(traced, source("llama"), headers := caller()).wait()
    assert values(receiver.trace(headers)[1].attributes)["enginehouse.outcome"] == "cached"

    with pytest.raises(enginehouse.Error) as caught:
        build(traced, tmp_path, headers := caller()).wait()
    failed = receiver.trace(headers)[1]
    assert (failed.status.code, values(failed.attributes)["error.type"]) == (ERROR, caught.value.reason)


def by_grpc(client, headers):
    request = runtime_pb2.GenerateOnceRequest(
        request={"model": "traced", "text": "a secret", "options": {"max_tokens": 6, "ignore_eos": True}}
    )
    with grpc.insecure_channel(client.runtime_address) as channel:
        return runtime_pb2_grpc.RuntimeServiceStub(channel).GenerateOnce(request, metadata=tuple(headers.items()))


def by_triton(client, headers):
    request = kserve_pb2.InferRequest(model_name="traced")
    request.inputs.add(name="text_input", datatype="BYTES", shape=[1, 1], contents={"strings": [b"a secret"]})
    for name in ("max_tokens", "min_tokens"):
        request.inputs.add(name=name, datatype="INT32", shape=[1, 1], contents={"int32s": [6]})
    with grpc.insecure_channel(client.runtime_address) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        infer(request.SerializeToString(), metadata=tuple(headers.items()))


def by_http(client, headers, **fields):
    body = {"model": "traced", "prompt": "a secret", "max_tokens": 6, "ignore_eos": True, "stream": True, **fields}
    return send(client.runtime, "/v1/completions", body, {name.title(): value for name, value in headers.items()})


@pytest.mark.slow
@pytest.mark.parametrize("call", ["generate", "stream", "async", "build"])
def test_the_sdk_passes_the_present_span_on(traced, built, receiver, source, call):
    from opentelemetry import propagate, trace

    async def generate():
        async with enginehouse.AsyncClient(runtime=traced.runtime_address) as client:
            await client.generate("traced", "Hello", max_tokens=2)

    calls = {
        "generate": lambda: traced.generate("traced", "Hello", max_tokens=2),
        "stream": lambda: list(traced.stream("traced", "Hello", max_tokens=2)),
        "async": lambda: asyncio.run(generate()),
        "build": lambda: traced.build(source("llama"), "traced").wait(),
    }
    with trace.use_span(trace.get_current_span(propagate.extract(headers := caller()))):
        calls[call]()
    assert receiver.trace(headers)[1].name == ("build" if call == "build" else "request")


@pytest.mark.slow
@pytest.mark.parametrize("call", [by_grpc, by_triton, by_http])
def test_a_request_continues_its_callers_trace(traced, built, receiver, call):
    began = time.time_ns()
    call(traced, (headers := caller()) | {"x-request-id": "mine"})
    ended = time.time_ns()
    service, whole, phases = receiver.trace(headers)
    assert (service, whole.name, list(phases)) == ("enginehouse-runtime", "request", ["queue", "prefill", "decode"])
    assert began < whole.start_time_unix_nano < whole.end_time_unix_nano < ended
    said = values(whole.attributes)
    assert (said["gen_ai.request.model"], said["gen_ai.usage.output_tokens"]) == ("traced", 6)
    assert said["gen_ai.usage.input_tokens"] > said["gen_ai.usage.cache_read.input_tokens"] == 0
    assert said["enginehouse.request_id"].startswith("mine/")
    assert "secret" not in str(receiver.spans)


@pytest.mark.slow
def test_the_phases_are_those_of_the_summary(traced, built, receiver):
    summary = by_grpc(traced, headers := caller()).summary
    times = summary.queue_seconds, summary.first_token_seconds, summary.total_seconds
    expected = {"queue": times[0], "prefill": times[1] - times[0], "decode": times[2] - times[1]}
    assert receiver.trace(headers)[2] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_the_span_and_the_log_name_an_update_of_the_weights(traced, built, receiver):
    traced.update_weights("traced", {"model.norm.weight": np.ones(64, np.float32)}, version="step-7")
    by_grpc(traced, headers := caller())
    traced.load("traced")
    assert values(receiver.trace(headers)[1].attributes)["enginehouse.weights_version"] == "step-7"
    ended = [line for line in traced.runtime.log.read_text().splitlines() if "Request ended" in line]
    assert json.loads(ended[-1])["weights_version"] == "step-7"


@pytest.mark.slow
def test_refused_unsampled_and_malformed_calls(traced, built, receiver):
    seen = len(receiver.spans)
    assert by_http(traced, caller(sampled=False)).status == 200
    assert by_http(traced, {"traceparent": "nonsense", "tracestate": "=,="}).status == 200
    headers = caller()
    assert by_http(traced, headers, prompt=[10**6]).status == 400
    _, refused, phases = receiver.trace(headers)
    assert (refused.status.code, list(phases)) == (ERROR, ["queue"])
    assert [span.parent_span_id.hex() for _, span in receiver.spans[seen:] if span.name == "request"] == ["", PARENT]


def test_the_last_spans_leave_as_a_server_ends(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "renamed")
    with tracing.exporting(receiver.endpoint, "service"):
        # The first phase began by another machine's clock, which is ahead.
        tracing.record("work", headers := caller(), [tracing.Phase("one", 12), tracing.Phase("two", 10)], 13, {})
    assert any(span.name == "work" for _, span in receiver.spans) and not tracing.enabled()
    service, _, phases = receiver.trace(headers)
    assert (service, phases) == ("renamed", {"one": 0, "two": 3})


def test_a_receiver_that_does_not_answer_holds_nothing_up(receiver, monkeypatch):
    monkeypatch.setattr(tracing, "_FLUSH_SECONDS", 0.1)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "25")
    receiver.answering.clear()
    try:
        with tracing.exporting(receiver.endpoint, "service"):
            tracing.record("work", {}, [tracing.Phase("one", 1)], 2, {})
        # Had the block waited for the call, that would have timed out by now.
        assert wait_until(lambda: receiver.waiting)[0].is_active()
    finally:
        receiver.answering.set()


@pytest.mark.parametrize("endpoint", ["127.0.0.1:4317", "http://127.0.0.1:4318/v1/traces", "http://127.0.0.1"])
def test_an_endpoint_of_another_form_is_refused(endpoint):
    with pytest.raises(ServiceError, match="--otlp-endpoint must be"), tracing.exporting(endpoint, "service"):
        pass


def test_without_the_extra_the_error_names_it(receiver, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with tracing.exporting("", "service"):
        assert not tracing.enabled()
    with pytest.raises(ServiceError, match=r"enginehouse\[tracing\]"), tracing.exporting(receiver.endpoint, "service"):
        pass

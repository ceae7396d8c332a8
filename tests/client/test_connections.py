"""Replicas, retries, tokens and TLS."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

import enginehouse
from enginehouse.launch import start_all
from enginehouse.v1 import builder_pb2, builder_pb2_grpc, runtime_pb2, runtime_pb2_grpc
from tests.client.conftest import Cli
from tests.support.certificates import certificate

UNAVAILABLE = grpc.StatusCode.UNAVAILABLE


class Replica(runtime_pb2_grpc.RuntimeServiceServicer, builder_pb2_grpc.BuilderServiceServicer):
    """Counts its calls, and fails the way that a real server does only by chance."""

    def __init__(self, draining):
        self.draining = draining
        self.calls = []

    def _enter(self, request, context):
        self.calls.append(request)
        if self.draining:
            context.set_trailing_metadata([("enginehouse-reason", "DRAINING")])
            context.abort(UNAVAILABLE, "Going away.")

    def GetModel(self, request, context):
        self._enter(request, context)
        return runtime_pb2.GetModelResponse(model={"name": request.name})

    def UnloadModel(self, request, context):
        self._enter(request, context)
        return runtime_pb2.UnloadModelResponse()

    def ListModels(self, request, context):
        page = int(request.page_token or 0)
        return runtime_pb2.ListModelsResponse(models=[{"name": str(page)}], next_page_token=["1", "2", ""][page])

    def GenerateStream(self, request, context):
        self._enter(request, context)
        yield runtime_pb2.GenerateStreamResponse(deltas=[{"text": "half"}])
        context.abort(UNAVAILABLE, "Gone.")

    def Generate(self, messages, context):
        """Echoes each prompt. While draining, it does so only for the first."""
        for submission in (submission for message in messages for submission in message.submissions):
            self.calls.append(submission.request.text)
            refusal = {"error": {"code": UNAVAILABLE.value[0], "reason": "DRAINING"}}
            answer = {"text": submission.request.text, "summary": {}}
            delta = {"summary": refusal} if self.draining and len(self.calls) > 1 else answer
            yield runtime_pb2.GenerateResponse(deltas=[{"request_id": submission.request_id, **delta}])

    def UploadSource(self, messages, context):
        self._enter(next(messages), context)

    def WatchBuild(self, request, context):
        """Drops the connection after every event."""
        if request.offset < 4:
            yield builder_pb2.WatchBuildResponse(event={"offset": request.offset})
            context.abort(UNAVAILABLE, "Gone.")


@pytest.fixture
def replica():
    def start(draining=False, kind=Replica):
        server, servicer = grpc.server(ThreadPoolExecutor(2)), kind(draining)
        runtime_pb2_grpc.add_RuntimeServiceServicer_to_server(servicer, server)
        builder_pb2_grpc.add_BuilderServiceServicer_to_server(servicer, server)
        servicer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        stack.callback(server.stop, None)
        return servicer

    with ExitStack() as stack:
        yield start


def connect(*replicas):
    addresses = [replica.address for replica in replicas]
    return enginehouse.Client(addresses, addresses)


def test_calls_are_shared_evenly(replica):
    replicas = [replica(), replica()]
    with connect(*replicas) as client:
        for _ in range(6):
            client.get_model("m")
    assert [len(one.calls) for one in replicas] == [3, 3]


def test_a_read_moves_on_from_a_draining_replica_but_a_removal_is_not_repeated(replica):
    draining, well = replica(draining=True), replica()
    with connect(draining, well) as client:
        assert [client.get_model("m").name for _ in range(2)] == ["m", "m"]
        well.calls.clear()
        with pytest.raises(enginehouse.Error, match="Going away"):
            client.unload("m"), client.unload("m")
    assert len(well.calls) <= 1


def test_a_server_that_gave_a_reason_is_asked_once(replica):
    draining = replica(draining=True)
    with connect(draining) as client, pytest.raises(enginehouse.Error) as caught:
        client.get_model("m")
    assert (caught.value.reason, len(draining.calls)) == ("DRAINING", 1)


def test_a_stream_is_not_restarted_once_it_has_output(replica):
    texts = []
    with connect(replica(), replica()) as client, pytest.raises(enginehouse.Error) as caught:
        texts.extend(delta.text for delta in client.stream("m", "x"))
    assert (texts, caught.value.code) == (["half"], UNAVAILABLE)


def test_a_batch_moves_its_unfinished_requests_to_another_replica(replica):
    draining, well = replica(draining=True), replica()
    with connect(draining, well) as client:
        for _ in range(2):
            results = client.generate_many("m", list("abcde"), concurrency=2, raise_errors=False)
            assert [(result.request_id, result.text) for result in results] == list(enumerate("abcde"))
    assert sorted(well.calls) == sorted("abcde" + "bcde")


class Brief(Replica):
    """Answers one request and ends the stream, while the client still sends."""

    def Generate(self, messages, context):
        yield runtime_pb2.GenerateResponse(deltas=[{"request_id": 0, "text": "kept", "summary": {}}])
        self._enter(None, context)


@pytest.mark.parametrize(("draining", "reason"), [(True, "DRAINING"), (False, "CONNECTION_LOST")])
def test_an_async_session_that_ends_while_it_sends_keeps_its_output_and_its_reason(replica, draining, reason):
    address = replica(draining, Brief).address

    async def converse(client):
        texts = []
        async with client.session() as session:
            for _ in range(8):
                session.submit("m", "x" * 600_000)
            for _ in range(2):
                with pytest.raises(enginehouse.Error) as caught:
                    async for delta in session:
                        texts.append(delta.text)
                texts.append(caught.value.reason)
        return texts

    async def repeat():
        async with enginehouse.AsyncClient(address, address) as client:
            return [await converse(client) for _ in range(20)]

    assert asyncio.run(repeat()) == [["kept", reason, reason]] * 20


def test_an_async_upload_that_is_refused_midway_gives_the_reason(replica, tmp_path):
    address = replica(draining=True).address
    (tmp_path / "weights").write_bytes(bytes(8 << 20))

    async def repeat():
        async with enginehouse.AsyncClient(address, address) as client:
            return [await asyncio.gather(client.upload(tmp_path), return_exceptions=True) for _ in range(30)]

    assert {error.reason for (error,) in asyncio.run(repeat())} == {"DRAINING"}


def test_lists_follow_their_pages_and_a_watch_resumes(replica):
    with connect(replica()) as client:
        assert [model.name for model in client.list_models()] == ["0", "1", "2"]
        assert [event.offset for event in client.job("id").watch()] == [0, 1, 2, 3]


def test_every_kind_of_call_passes_over_a_dead_replica(client, serve, dead_address):
    name = serve().name
    expected = client.generate(name, "a", max_tokens=4, temperature=0).text
    addresses = {"builder": [dead_address, client.builder_address], "runtime": [dead_address, client.runtime_address]}
    with enginehouse.Client(**addresses) as other:
        for _ in range(2):  # each replica has its turn to be first
            assert other.generate(name, "a", max_tokens=4, temperature=0).text == expected
        for _ in range(2):
            assert "".join(delta.text for delta in other.stream(name, "a", max_tokens=4, temperature=0)) == expected
            assert other.collect_garbage(dry_run=True, min_age_seconds=1e12).artifacts == 0

    async def ask():
        async with enginehouse.AsyncClient(**addresses) as other:
            return [(await other.generate(name, "a", max_tokens=4, temperature=0)).text for _ in range(2)]

    assert asyncio.run(ask()) == [expected] * 2


def test_an_absent_server_is_named(dead_address):
    with enginehouse.Client(dead_address, dead_address, retries=0) as client:
        with pytest.raises(enginehouse.Error, match=f"Cannot reach the runtime at {dead_address}") as caught:
            client.generate("m", "x")
        assert (caught.value.code, caught.value.reason) == (UNAVAILABLE, "UNREACHABLE")


@pytest.mark.parametrize("address", ["localhost", "50062", "[::1]", "http://localhost:50062", "a:1,b", " "])
def test_an_address_needs_a_host_and_a_port(address):
    with pytest.raises(enginehouse.Error, match="HOST:PORT"):
        enginehouse.Client(address, address)


def test_swapped_addresses_are_recognised(client):
    swapped = enginehouse.Client(client.runtime_address, client.builder_address)
    with swapped, pytest.raises(enginehouse.Error, match="not swapped"):
        swapped.list_models()


def test_mutual_tls_and_tokens_from_arguments_flags_and_variables(tmp_path):
    (ca, server_key), (cert, key) = certificate(tmp_path, "server"), certificate(tmp_path, "client")
    token = "a-token-for-this-test"
    (tmp_path / "tokens").write_text(f"generate {token}\n")
    security = {"tls_cert": ca, "tls_key": server_key, "tls_client_ca": cert, "tokens_file": tmp_path / "tokens"}
    (runtime,) = start_all({"runtime": {"home": tmp_path, "listen": "127.0.0.1:0", **security}}, tmp_path)

    def outcome(**settings):
        with enginehouse.Client(runtime.address, runtime.address, retries=0, **settings) as client:
            try:
                return client.list_models()
            except enginehouse.Error as error:
                return error.code

    try:
        tls = enginehouse.Tls(ca, cert, key)
        assert outcome(tls=tls, token=token) == []
        assert outcome(tls=tls) is grpc.StatusCode.UNAUTHENTICATED
        assert outcome(tls=enginehouse.Tls(ca), token=token) is outcome(token=token) is UNAVAILABLE
        cli = Cli(runtime.address, runtime.address, tmp_path)
        cli.environment |= {"ENGINEHOUSE_TOKEN": token, "ENGINEHOUSE_TLS_CA": str(ca)}
        assert cli.json("models", "--client-cert", cert, "--client-key", key) == []
    finally:
        runtime.stop()

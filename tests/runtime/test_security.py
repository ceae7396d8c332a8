"""Tokens, roles and TLS, on both servers."""

import contextlib
import queue

import grpc
import pytest
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import enginehouse
from enginehouse.encoding import encode_request
from enginehouse.endpoint import METHODS
from enginehouse.launch import start_all, stop_all
from enginehouse.v1 import runtime_pb2
from runtime_service.api.triton import kserve_pb2
from service_core.errors import FailedPrecondition, InvalidArgument, Unauthenticated
from service_core.rpc.addresses import Address, refuse_open_access
from service_core.rpc.auth import Tokens
from service_core.rpc.tls import tls_context
from service_core.settings import ServerSettings
from tests.runtime.support import healthy, refused
from tests.support.certificates import certificate
from tests.support.services import wait_until

GENERATE, MANAGE = "generate-token-for-tests", "manage-token-for-tests"
FOR_GENERATORS = {"GetModel", "ListModels", "Tokenize", "Generate", "GenerateStream", "GenerateOnce"}
FOR_GENERATORS |= {"GetAdapter", "ListAdapters", "Embed", "Rerank", "Classify", "ListAdapterVersions"}
REFUSALS = {grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    home = tmp_path_factory.mktemp("secured")
    # As an editor on Windows saves it.
    (home / "tokens").write_bytes(f"\ufeff# ours\r\ngenerate {GENERATE}\r\n\r\n  manage\t{MANAGE} \r\n".encode())
    settings = {"home": home, "listen": "127.0.0.1:0", "tokens_file": home / "tokens", "log_level": "debug"}
    services = start_all({"builder": settings | {"worker": False}, "runtime": settings}, home)
    yield {service.role: service for service in services}
    stop_all(services)


def status(address, method, token):
    """Of a call with one empty message; on the wire, every kind of call looks like a stream."""
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with grpc.insecure_channel(address) as channel:
        path = f"/{method.containing_service.full_name}/{method.name}"
        try:
            list(channel.stream_stream(path)(iter([b""]), metadata=metadata, timeout=120))
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


@pytest.mark.parametrize("name", METHODS)
def test_every_rpc_checks_its_token(servers, name):
    method = METHODS[name]
    on_builder = method.containing_service.name in ("BuilderService", "ArtifactService")
    address = servers["builder" if on_builder else "runtime"].address
    for token in (None, "wrong", MANAGE[:-1], MANAGE + "x"):
        assert status(address, method, token) is grpc.StatusCode.UNAUTHENTICATED
    if name in FOR_GENERATORS:
        assert status(address, method, GENERATE) not in REFUSALS
    else:
        assert status(address, method, GENERATE) is grpc.StatusCode.PERMISSION_DENIED
    assert status(address, method, MANAGE) not in {*REFUSALS, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN}


def test_tritons_calls_check_their_token_and_only_a_manager_may_send_an_adapter(servers):
    def outcome(method, token, **fields):
        metadata = [("authorization", f"Bearer {token}")]
        with grpc.insecure_channel(servers["runtime"].address) as channel:
            call = channel.stream_stream(f"/inference.GRPCInferenceService/{method}")
            answers = call(iter([kserve_pb2.InferRequest(**fields).SerializeToString()]), metadata=metadata)
            with contextlib.suppress(grpc.RpcError):
                list(answers)
            return answers.code()

    for method in kserve_pb2.DESCRIPTOR.services_by_name["Inference"].methods_by_name:
        assert outcome(method, "wrong") is grpc.StatusCode.UNAUTHENTICATED
        assert outcome(method, GENERATE) not in REFUSALS
    inputs = [{"name": "text_input", "datatype": "BYTES", "shape": [1], "contents": {"strings": [b"a"]}}]
    for name in ("lora_task_id", "lora_weights", "lora_config"):
        inputs.append({"name": name, "datatype": "INT32", "shape": [1, 1], "contents": {"int32s": [1]}})
    assert outcome("ModelInfer", GENERATE, model_name="m", inputs=inputs) is grpc.StatusCode.PERMISSION_DENIED
    assert outcome("ModelInfer", MANAGE, model_name="m", inputs=inputs) is grpc.StatusCode.NOT_FOUND


@pytest.mark.parametrize(("role", "service"), [("builder", "BuilderService"), ("runtime", "RuntimeService")])
def test_health_is_open_and_reflection_needs_a_token(servers, role, service):
    assert healthy(servers[role].address)
    asks = [{"list_services": ""}, {"file_containing_symbol": f"enginehouse.v1.{service}"}]
    asks = [reflection_pb2.ServerReflectionRequest(**ask) for ask in asks]
    with grpc.insecure_channel(servers[role].address) as channel:
        reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        listed, described = reflect(iter(asks), metadata=[("authorization", f"Bearer {GENERATE}")])
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            list(reflect(iter(asks)))
    assert f"enginehouse.v1.{service}" in [each.name for each in listed.list_services_response.service]
    assert described.file_descriptor_response.file_descriptor_proto
    assert "token-for-tests" not in servers[role].log.read_text()


@contextlib.contextmanager
def outliving_their_token(address, token):
    """Two streams, each with a request running. The block removes the token, and then each sends another."""

    def own(number):
        request = encode_request("first", "Hi", max_tokens=300)
        return runtime_pb2.GenerateRequest(submissions=[{"request_id": number, "request": request}])

    def tritons(number):
        inputs = [
            {"name": "text_input", "datatype": "BYTES", "shape": [1], "contents": {"strings": [b"Hi"]}},
            {"name": "max_tokens", "datatype": "INT32", "shape": [1], "contents": {"int32s": [300]}},
            {"name": "stream", "datatype": "BOOL", "shape": [1], "contents": {"booleans": [True]}},
        ]
        return kserve_pb2.InferRequest(model_name="first", id=str(number), inputs=inputs)

    kinds = (
        ("/enginehouse.v1.RuntimeService/Generate", own, runtime_pb2.GenerateResponse),
        ("/inference.GRPCInferenceService/ModelStreamInfer", tritons, kserve_pb2.StreamResponse),
    )
    with grpc.insecure_channel(address) as channel, contextlib.ExitStack() as stack:
        streams = []
        for path, request, response in kinds:
            sent, method = queue.SimpleQueue(), channel.stream_stream(path, response_deserializer=response.FromString)
            stack.callback(sent.put, None)
            sent.put(request(1).SerializeToString())
            call = method(iter(sent.get, None), metadata=[("authorization", f"Bearer {token}")], timeout=120)
            streams.append((sent, request(2), call, [next(call)]))
        yield
        for sent, second, _, _ in streams:
            sent.put(second.SerializeToString())
            sent.put(None)
        for _, _, call, responses in streams:
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                responses.extend(call)
    deltas = [delta for response in streams[0][3] for delta in response.deltas]
    assert ({delta.request_id for delta in deltas}, deltas[-1].summary.output_tokens) == ({1}, 300)
    assert {(each.infer_response.id, each.error_message) for each in streams[1][3]} == {("1", "")}
    assert streams[1][3][-1].infer_response.parameters["triton_final_response"].boolean


@pytest.mark.slow
def test_tokens_rotate_without_a_restart_and_a_bad_line_keeps_no_removed_token_alive(start, tmp_path):
    file = tmp_path / "tokens"
    file.write_text(f"manage {MANAGE}\n")
    echo = start(tokens_file=file)

    def accepted(token):
        return status(echo.runtime_address, METHODS["ListModels"], token) is grpc.StatusCode.OK

    with enginehouse.Client(runtime=echo.runtime_address, token=MANAGE) as manager:
        manager.load("first")
    with outliving_their_token(echo.runtime_address, MANAGE):
        file.write_text(f"generate {GENERATE}\n")
        wait_until(lambda: accepted(GENERATE))
    assert not accepted(MANAGE)
    file.write_bytes(f"admin {MANAGE}\nmanage {MANAGE}2  # \xe9quipe a\n".encode("latin-1"))
    wait_until(lambda: accepted(f"{MANAGE}2"))
    assert not accepted(MANAGE) and not accepted(GENERATE)
    file.unlink()
    wait_until(lambda: accepted(f"{MANAGE}2") and "Keeping the earlier tokens" in echo.service.log.read_text())
    assert echo.service.log.read_text().count("Line 1") == 1
    assert MANAGE not in echo.service.log.read_text()


@pytest.mark.parametrize("token", [GENERATE, f"#{GENERATE}", f"{GENERATE}#a"])
def test_a_comment_may_follow_a_token(token, tmp_path):
    (tmp_path / "tokens").write_text(f"generate {token}  # team a\n#manage {MANAGE}\n# manage {MANAGE}\n")
    tokens = Tokens(tmp_path / "tokens")
    tokens.check(f"Bearer {token}", "generate")
    with pytest.raises(Unauthenticated):
        tokens.check(f"Bearer {MANAGE}", "generate")


@pytest.mark.parametrize("line", ["manage short", f"{MANAGE}", f"manage {MANAGE} extra", f"root {MANAGE}"])
def test_a_bad_line_is_named_but_not_quoted(line, tmp_path):
    (tmp_path / "tokens").write_text(f"# ours\n{line}\n")
    with pytest.raises(InvalidArgument, match="Line 2") as caught:
        Tokens(tmp_path / "tokens")
    assert MANAGE not in caught.value.message


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(start, tmp_path, mutual):
    (ca, key), friend, stranger = (certificate(tmp_path, name) for name in ("server", "friend", "stranger"))
    echo = start(tls_cert=ca, tls_key=key, tls_client_ca=friend[0] if mutual else None, health_listen="127.0.0.1:0")

    def connects(tls):
        with enginehouse.Client(runtime=echo.runtime_address, tls=tls, retries=0) as client:
            try:
                return client.list_models() == []
            except enginehouse.Error as error:
                assert error.is_connection_failure
                return False

    assert connects(enginehouse.Tls(ca, *friend))
    assert connects(enginehouse.Tls(ca)) == connects(enginehouse.Tls(ca, *stranger)) == (not mutual)
    assert not connects(False)
    assert healthy(echo.service.addresses["health"])
    with (
        enginehouse.Client(runtime=echo.service.addresses["health"]) as probe,
        refused("UNIMPLEMENTED", "UNIMPLEMENTED"),
    ):
        probe.list_models()


def test_bad_tls_files_are_named(tmp_path):
    (cert, key), (_, other_key) = certificate(tmp_path, "one"), certificate(tmp_path, "other")
    for settings, words in (
        ({"tls_cert": cert}, "--tls-key"),
        ({"tls_client_ca": cert}, "--tls-cert"),
        ({"tls_cert": cert, "tls_key": other_key}, "other.key"),
        ({"tls_cert": cert, "tls_key": key, "tls_client_ca": tmp_path / "absent.pem"}, "absent.pem"),
    ):
        with pytest.raises(InvalidArgument, match=words):
            tls_context(ServerSettings(**settings))


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_beyond_loopback_needs_authentication_or_the_flag(host, tmp_path):
    """Only the rule is run: nothing listens."""
    with pytest.raises(FailedPrecondition, match="--allow-unauthenticated"):
        refuse_open_access(Address(host, 0), ServerSettings(), mutual_tls=False)
    refuse_open_access(Address(host, 0), ServerSettings(), mutual_tls=True)
    refuse_open_access(Address(host, 0), ServerSettings(tokens_file=tmp_path), mutual_tls=False)
    refuse_open_access(Address(host, 0), ServerSettings(allow_unauthenticated=True), mutual_tls=False)

"""What the front does with a known stream of tokens: text, stops, cancels and overload."""

import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from enginehouse.encoding import encode_request
from enginehouse.v1 import runtime_pb2, runtime_pb2_grpc
from tests.runtime.support import STALL, refused
from tests.support.http import send
from tests.support.services import wait_until

TEXT = "naïve 🦊 and 日本語 END of it"
NEWER_FIELD = b"\xb8\x3e\x01"


def spoken(echo, text):
    """Options that make the echo executor say `text` once."""
    ids = echo.tokenize("first", text, add_special_tokens=False)
    return {"model": "first", "prompt": ids, "max_tokens": len(ids)}


def running(echo):
    return echo.get_model("first").stats.running


def test_characters_split_over_tokens_arrive_whole(echo):
    chunks = [delta.text for delta in echo.stream(**spoken(echo, TEXT))]
    assert "".join(chunks) == echo.generate(**spoken(echo, TEXT)).text == TEXT


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        (["語 EN"], "naïve 🦊 and 日本", "stop"),
        (["END", "🦊"], "naïve ", "stop"),
        (["na"], "", "stop"),
        (["of it"], "naïve 🦊 and 日本語 END ", "stop"),
        (["ENDS", "it all"], TEXT, "length"),
    ],
)
def test_no_part_of_a_stop_string_is_sent(echo, stop, text, reason):
    deltas = list(echo.stream(**spoken(echo, TEXT), stop=stop))
    assert "".join(delta.text for delta in deltas) == text
    assert [delta.finish_reason for delta in deltas if delta.finish_reason] == [reason]
    whole = echo.generate(**spoken(echo, TEXT), stop=stop)
    assert (whole.text, whole.token_ids) == (text, [token for delta in deltas for token in delta.token_ids])


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("stop", "kept", "reason"),
    [
        ("</s>x", "a<s>b", "stop"),
        ("<s>", "a", "stop"),
        ("b</s>", "a<s>", "stop"),
        ("</s>y", "a<s>b</s>xc</s>", "length"),
    ],
)
def test_a_stop_string_can_name_a_special_token_that_the_text_leaves_out(echo, stop, kept, reason, skip):
    options = spoken(echo, "a<s>b</s>xc</s>") | {"stop": stop, "skip_special_tokens": skip}
    assert len(options["prompt"]) == 7
    text = kept.replace("<s>", "").replace("</s>", "") if skip else kept
    deltas = list(echo.stream(**options))
    assert "".join(delta.text for delta in deltas) == text
    assert [delta.finish_reason for delta in deltas if delta.finish_reason] == [reason]


def test_a_stop_string_ends_its_own_sequence_and_its_work(echo):
    prompt = [echo.tokenize("first", letter, add_special_tokens=False)[0] for letter in "abcde"]
    steps = echo.get_model("first").stats.steps
    result = echo.generate("first", prompt, n=3, stop=["bc"], max_tokens=2000)
    assert [(each.text, each.finish_reason) for each in result.sequences] == [
        ("a", "stop"),
        ("", "stop"),
        ("cdea", "stop"),
    ]
    assert echo.get_model("first").stats.steps - steps < 1000


def test_special_tokens_are_left_out_unless_asked_for(echo):
    prompt = echo.tokenize("first", "hi")
    assert echo.generate("first", prompt, max_tokens=len(prompt)).text == "hi"
    kept = echo.generate("first", prompt, max_tokens=len(prompt), skip_special_tokens=False).text
    assert kept.endswith("hi") and kept != "hi"


def test_a_cancel_ends_one_request_of_a_stream(echo):
    with echo.session() as session:
        doomed, other = session.submit("first", [50], n=2), session.submit("first", [60], max_tokens=40)
        at_once = session.submit("first", [70])
        session.cancel(at_once)
        deltas = []
        for delta in session:
            deltas.append(delta)
            if delta.request_id == other:
                session.cancel(doomed)
    reasons = sorted((delta.request_id, delta.index, delta.finish_reason) for delta in deltas if delta.finish_reason)
    assert reasons == [
        (doomed, 0, "cancelled"),
        (doomed, 1, "cancelled"),
        (other, 0, "length"),
        (at_once, 0, "cancelled"),
    ]
    assert sorted(delta.request_id for delta in deltas if delta.summary) == [doomed, other, at_once]
    assert [token for delta in deltas if delta.request_id == other for token in delta.token_ids] == [60] * 40


@pytest.mark.parametrize("rpc", ["Generate", "GenerateStream", "GenerateOnce"])
def test_a_closed_connection_cancels_its_requests(echo, rpc):
    request = encode_request("first", [50])
    with grpc.insecure_channel(echo.runtime_address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        method = getattr(runtime_pb2_grpc.RuntimeServiceStub(channel), rpc)
        steps = echo.get_model("first").stats.steps
        if rpc == "Generate":
            call = method(iter([runtime_pb2.GenerateRequest(submissions=[{"request": request}])]))
        else:
            call = getattr(method, "future", method)(getattr(runtime_pb2, f"{rpc}Request")(request=request))
        wait_until(lambda: running(echo))
        assert not call.done()
    wait_until(lambda: not running(echo))
    assert echo.get_model("first").stats.steps - steps < 2000


def test_an_id_in_use_fails_the_stream(echo):
    submission = {"request_id": 7, "request": encode_request("first", [50])}
    with grpc.insecure_channel(echo.runtime_address) as channel, pytest.raises(grpc.RpcError) as caught:
        message = runtime_pb2.GenerateRequest(submissions=[submission] * 2)
        list(runtime_pb2_grpc.RuntimeServiceStub(channel).Generate(iter([message])))
    assert ("enginehouse-reason", "REQUEST_ID_IN_USE") in caught.value.trailing_metadata()
    wait_until(lambda: not running(echo))


def test_what_the_backend_lacks_is_refused_by_name(echo):
    with refused("UNIMPLEMENTED", "OPTION_UNSUPPORTED", "bad_words", "top_p", "logprobs"):
        echo.generate("first", "Hi", top_p=0.5, bad_words=["no"], logprobs=0)


def test_a_full_queue_refuses_only_the_excess(start):
    echo = start(max_requests=3)
    echo.load("first")
    with echo.session() as session:
        ids = [session.submit("first", [50], priority=STALL) for _ in range(5)]
        results = session.results()
        for excess in (next(results), next(results)):
            assert (excess.summary.error.code.name, excess.summary.error.reason) == ("RESOURCE_EXHAUSTED", "QUEUE_FULL")
        for request_id in ids:
            session.cancel(request_id)
        assert [result.finish_reason for result in results] == ["cancelled"] * 3
    assert echo.generate("first", [50], max_tokens=2).token_ids == [50, 50]


def test_a_request_that_waits_for_a_load_gives_up_its_place_when_cancelled(start):
    echo = start(max_requests=1)
    (echo.faults / "endless-load").touch()
    with ThreadPoolExecutor() as threads, echo.session() as session:
        threads.submit(echo.load, "first")
        try:
            wait_until(echo.list_models)
            results = session.results()
            waiting = session.submit("first", [50])
            session.submit("first", [50])
            assert next(results).summary.error.reason == "QUEUE_FULL"
            session.cancel(waiting)
            assert next(results).finish_reason == "cancelled"
            for _ in range(2):
                assert echo.generate("first", [50], deadline_seconds=0.01).finish_reason == "deadline"
        finally:
            (echo.faults / "endless-load").unlink()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("RuntimeService/Tokenize", NEWER_FIELD),
        ("RuntimeService/GenerateStream", NEWER_FIELD),
        ("RuntimeService/Generate", NEWER_FIELD),
        ("AdapterService/DeleteAdapter", NEWER_FIELD),
        ("AdapterService/PutLora", b"\x0a\x06\x12\x01a" + NEWER_FIELD),
    ],
)
def test_a_newer_clients_field_is_never_passed_over(echo, method, message):
    with grpc.insecure_channel(echo.runtime_address) as channel, pytest.raises(grpc.RpcError, match="field 999"):
        list(channel.stream_stream(f"/enginehouse.v1.{method}")(iter([message])))


@pytest.mark.slow
def test_a_reader_that_stops_is_cut_off_and_stalls_nobody(start):
    echo = start(max_backlog_bytes=100_000)
    echo.load("first")
    submissions = [{"request_id": number, "request": encode_request("first", [300])} for number in range(100)]
    messages = queue.Queue()
    messages.put(runtime_pb2.GenerateRequest(submissions=submissions))
    # A small window keeps gRPC from reading ahead on the reader's behalf.
    window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(echo.runtime_address, window) as channel:
        call = runtime_pb2_grpc.RuntimeServiceStub(channel).Generate(iter(messages.get, None))
        wait_until(lambda: running(echo))
        assert echo.generate("first", [50], max_tokens=20).token_ids == [50] * 20
        wait_until(lambda: not running(echo))
        assert echo.get_model("first").stats.steps < 2000
        with pytest.raises(grpc.RpcError) as caught:
            list(call)
        messages.put(None)
    assert caught.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert ("enginehouse-reason", "SLOW_READER") in caught.value.trailing_metadata()


def test_an_answer_that_outgrows_its_limit_fails_and_its_work_stops(start):
    echo = start(max_backlog_bytes=4000, http_listen="127.0.0.1:0")
    echo.load("first")
    # Any token could be the last, so this is admitted.
    open_ended = {"n": 16, "max_tokens": 2000, "stop": ["never"]}
    with refused("RESOURCE_EXHAUSTED", "RESPONSE_TOO_LARGE", "--max-backlog-bytes"):
        echo.generate("first", "Hello", **open_ended)
    for fields in (
        open_ended,
        {"prompt": ["a"] * 16, "max_tokens": 100},
        {"prompt": "a" * 2000, "echo": True, "n": 32},
    ):
        reply = send(echo.service, "/v1/completions", {"model": "first", "prompt": "Hello", **fields})
        assert (reply.status, reply.json()["error"]["code"]) == (400, "RESPONSE_TOO_LARGE")
    assert wait_until(lambda: (stats := echo.get_model("first").stats).running == 0 and stats).steps < 2000
    assert len(echo.generate("first", "Hello", max_tokens=5).token_ids) == 5

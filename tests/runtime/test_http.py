"""The HTTP port on the wire: what clients send for "unset", ids, logs, deadlines, and text that joins its prompt."""

import json
import shutil
import urllib.request

import grpc
import pytest

import enginehouse
from runtime_service.api.openai.bodies import read_chat, read_completion
from runtime_service.api.triton import kserve_pb2
from service_core.errors import InvalidArgument
from tests.runtime.support import runtime
from tests.support.http import send
from tests.support.services import wait_until
from tests.support.tiny_tokenizers import CHAT_TEMPLATE, write_sentencepiece_like

TOKEN = "a-token-for-this-test"
ORIGIN = "https://app.example.com"
MESSAGE = {"role": "user", "content": "Hi"}
CHAT, COMPLETION = {"model": "m", "messages": [MESSAGE]}, {"model": "m", "prompt": "Hi"}


def meaning(body):
    call = (read_chat if "messages" in body else read_completion)(json.dumps(body).encode())
    return call.requests("m", {}), call.body.stream, call.body.wants_usage


@pytest.mark.parametrize("base", [CHAT, COMPLETION], ids=["chat", "completion"])
@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_k": 40.0, "max_tokens": 3.0, "n": 2.0, "seed": 7.0}, {"top_k": 40, "max_tokens": 3, "n": 2, "seed": 7}),
        ({"logprobs": False, "top_logprobs": 0, "echo": False}, {}),
        ({"functions": [], "function_call": "none", "tools": [], "use_beam_search": False}, {}),
        ({"best_of": 3, "n": 3}, {"n": 3}),
        ({"stop": [None, "", "a"]}, {"stop": "a"}),
        ({"stop": "", "logit_bias": {"5": None}, "stop_token_ids": []}, {}),
        ({"stream_options": {"include_usage": None, "other": None}, "stream": None}, {}),
        ({"response_format": {"type": None, "json_schema": None}}, {}),
        ({"early_stopping": True}, {"early_stopping": "first"}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"strict": None, "schema": {"const": None}}}},
            {"json_schema": '{"const": null}'},
        ),
    ],
)
def test_nulls_and_neutral_values(base, sent, meant):
    assert meaning(base | sent) == meaning(base | meant)


def test_nulls_inside_a_chat_are_unset_but_the_templates_own_data_stays():
    parts = [{"type": None, "text": "Hi", "image_url": None}, None]
    variables = {"enable_thinking": None, "documents": [{"title": None, "score": 1.0}]}
    sent = {"messages": [{**MESSAGE, "content": parts, "name": None}], "chat_template_kwargs": variables}
    ((request,), *_) = meaning(CHAT | sent)
    assert request.chat.messages[0].content == "Hi"
    assert request.chat.template_variables == '{"documents": [{"title": null, "score": 1.0}]}'


@pytest.mark.parametrize(
    "sent", [{"top_k": -2}, {"top_k": 1.5}, {"best_of": 3, "n": 2}, {"functions": [{}]}, {"prompt": ["a", None]}]
)
def test_values_that_ask_for_something_are_still_refused(sent):
    with pytest.raises(InvalidArgument):
        meaning(COMPLETION | sent)


def readiness(echo):
    """What HTTP and Triton's protocol say."""
    with grpc.insecure_channel(echo.runtime_address) as channel:
        ask = channel.unary_unary("/inference.GRPCInferenceService/ServerReady", None, kserve_pb2.Answer.FromString)
        return send(echo.service, "/health").status, ask(b"", metadata=[("authorization", f"Bearer {TOKEN}")]).yes


@pytest.fixture(scope="module")
def guarded(client, artifacts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("http")
    (folder / "tokens").write_text(f"manage {TOKEN}\n")
    ports = {"http_listen": "127.0.0.1:0", "metrics_listen": "127.0.0.1:0", "http_allowed_origins": ORIGIN}
    with runtime(client.home / "store", folder, tokens_file=folder / "tokens", require_model=True, **ports) as echo:
        assert readiness(echo) == (503, False)
        with enginehouse.Client(runtime=echo.runtime_address, token=TOKEN) as manager:
            manager.load("m", "first")
        wait_until(lambda: readiness(echo) == (200, True))
        yield echo


def post(echo, body, path="/v1/completions", **headers):
    return send(echo.service, path, body, {"Authorization": f"Bearer {TOKEN}", **headers})


@pytest.mark.parametrize(
    ("path", "body", "token", "status", "method", "reason"),
    [
        ("/v1/completions", COMPLETION | {"top_p": "secret"}, TOKEN, 400, "POST /v1/completions", "INVALID_FIELD"),
        ("/v1/chat/completions", CHAT, "secret", 401, "POST /v1/chat/completions", "TOKEN_INVALID"),
        ("/v1/models/secret", None, TOKEN, 404, "GET /v1/models/{id}", "MODEL_NOT_FOUND"),
        ("/secret", None, TOKEN, 404, "HTTP", "NOT_FOUND"),
    ],
)
def test_a_refusal_is_logged_and_counted_under_the_callers_id(guarded, path, body, token, status, method, reason):
    reply = post(guarded, body, path, Authorization=f"Bearer {token}", **{"X-Request-Id": reason})
    assert (reply.status, reply.headers["x-request-id"], reply.json()["error"]["code"]) == (status, reason, reason)
    (line,) = [line for line in guarded.log_lines() if line.get("request_id") == reason]
    assert (line["level"], line["method"], line["reason"]) == ("info", method, reason)
    assert "secret" not in guarded.service.log.read_text()
    with urllib.request.urlopen(f"http://{guarded.service.addresses['metrics']}/metrics") as page:
        assert f'enginehouse_rpc_failures_total{{method="{method}",reason="{reason}"}} 1.0' in page.read().decode()


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_carries_the_callers_id_or_a_new_one(guarded, stream):
    body = COMPLETION | {"stream": stream, "max_tokens": 1}
    assert post(guarded, body, **{"X-Request-Id": "mine"}).headers["x-request-id"] == "mine"
    made_up = [post(guarded, body, **headers) for headers in ({}, {}, {"X-Request-Id": b"\xff"})]
    assert len({reply.headers["x-request-id"] for reply in made_up if reply.status == 200}) == 3


def test_anthropics_routes_have_their_own_header_and_errors(guarded):
    for key, status, kind in (("wrong", 401, "authentication_error"), (TOKEN, 404, "not_found_error")):
        reply = send(guarded.service, "/v1/messages", CHAT | {"model": "absent"}, {"X-Api-Key": key})
        body = reply.json()
        assert (reply.status, body["type"], body["error"]["type"]) == (status, "error", kind)
        assert body["request_id"] == reply.headers["request-id"]


def test_only_health_needs_no_token(guarded):
    assert [send(guarded.service, path).status for path in ("/health", "/v1/models")] == [200, 401]


def test_only_pages_of_an_allowed_origin_may_call(guarded):
    for origin, allowed in ((ORIGIN, ORIGIN), ("https://other.example.com", None)):
        asking = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
        preflight = send(guarded.service, "/v1/completions", None, asking, "OPTIONS")
        assert preflight.headers["Access-Control-Allow-Headers"] == (allowed and "authorization")
        streamed = post(guarded, COMPLETION | {"stream": True, "max_tokens": 1}, Origin=origin)
        assert {reply.headers["Access-Control-Allow-Origin"] for reply in (preflight, streamed)} == {allowed}
        assert streamed.headers["Access-Control-Expose-Headers"] == (allowed and "x-request-id, Retry-After")


def test_chunks_carry_a_null_usage_only_when_usage_is_asked_for(guarded):
    body = COMPLETION | {"stream": True, "max_tokens": 3}
    *chunks, last = post(guarded, body | {"stream_options": {"include_usage": True}}).events()
    assert ({chunk["usage"] for chunk in chunks}, last["usage"]["completion_tokens"]) == ({None}, 3)
    assert not any("usage" in chunk for chunk in post(guarded, body).events())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), [("/v1/completions", COMPLETION), ("/v1/chat/completions", CHAT)])
def test_a_deadline_that_passes_before_any_token_is_an_error(client, serve, path, body, stream):
    reply = send(client.runtime, path, body | {"model": serve().name, "deadline_seconds": 1e-6, "stream": stream})
    assert (reply.status, reply.json()["error"]["code"]) == (504, "DEADLINE_EXCEEDED")


def test_a_completion_joins_its_prompt(client, source, tmp_path):
    folder = shutil.copytree(source("llama"), tmp_path / "model")
    write_sentencepiece_like(folder, 300)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    client.build(folder, "pieces", verify=False).wait()
    client.load("pieces")
    try:
        (word,) = client.tokenize("pieces", "the", add_special_tokens=False)
        body = {"model": "pieces", "prompt": "Hello", "logit_bias": {word: 100}, "max_tokens": 2, "logprobs": 0}

        def choice(**fields):
            return send(client.runtime, "/v1/completions", body | fields).json()["choices"][0]

        assert (choice()["text"], choice()["logprobs"]["text_offset"]) == (" the the", [0, 4])
        assert choice(echo=True)["text"] == choice(echo=True, regex="( the)+")["text"] == "Hello the the"
        assert choice(stop=" the")["text"] == ""
        chunks = send(client.runtime, "/v1/completions", body | {"stream": True}).events()
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " the the"
        asked = {"logit_bias": {word: 100}, "max_tokens": 2}
        assert client.generate("pieces", "Hello", **asked).text == "the the"
        assert client.generate("pieces", "Hello", joins_prompt=True, **asked).text == " the the"
        chat = {"model": "pieces", "messages": [MESSAGE, {"role": "assistant", "content": "It is"}], **asked}
        assert send(client.runtime, "/v1/messages", chat).json()["content"][0]["text"] == " the the"
        for continued, text in ((True, " the the"), (False, "the the")):
            reply = send(client.runtime, "/v1/chat/completions", chat | {"continue_final_message": continued})
            assert reply.json()["choices"][0]["message"]["content"] == text
    finally:
        client.unload("pieces")

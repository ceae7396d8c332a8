"""The store on an S3 server that fails, and AWS's ways to configure a client."""

import itertools
import json
import os
import threading
import time

import numpy as np
import pytest
from safetensors.numpy import save

from service_core.errors import Aborted, InvalidArgument, PermissionDenied, Unavailable
from service_core.locations import Locations
from service_core.store import Store, aws
from tests.store.contract import write_files
from tests.store.stand_ins import S3, serving


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """Every address that a client could try is this server's, and every key a dummy."""
    with serving(S3, objects={}) as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        variables = {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_ENDPOINT_URL": server.url,
            "AWS_METADATA_ENDPOINT": server.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(tmp_path / "config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
            "NO_PROXY": "127.0.0.1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def open_store(s3, tmp_path):
    return lambda: Store("s3://bucket/prefix", tmp_path / "cache")


def once(command, fault):
    count = itertools.count()
    return lambda request: request.command == command and next(count) == 0 and fault(request)


def apply_silently(request):
    request.answered = True
    request.serve()
    request.answered = False


def increment(value):
    return (value or 0) + 1


@pytest.mark.parametrize("before", [None, 1])
@pytest.mark.parametrize("overtaken", [False, True])
@pytest.mark.parametrize("answer", ["500", "hangs up", "stalls"])
def test_an_update_whose_answer_is_lost_is_applied_once(s3, open_store, monkeypatch, before, overtaken, answer):
    counters, rival = (open_store().records("counters", int) for _ in range(2))
    counters.update("a", lambda _: before)
    applied = threading.Event()
    if answer == "stalls":
        monkeypatch.setattr(aws, "_STALL_SECONDS", 0.3)

    def lose_the_answer(request):
        apply_silently(request)
        if overtaken:
            rival.update("a", increment)
        applied.set()
        return request.refuse(500, "InternalError") if answer == "500" else answer == "hangs up" or request.stall()

    def expecting(value):
        if value != before:
            raise Aborted("TAG_MOVED", "It has moved.")
        return increment(value)

    s3.fault = once("PUT", lose_the_answer)
    assert counters.update("a", expecting) == increment(before)
    # The client may have given up on the first answer before the rival had written.
    assert applied.wait(120)
    assert counters.get("a") == increment(before) + overtaken


def test_a_rivals_equal_write_is_not_taken_for_ones_own(s3, open_store):
    counters = open_store().records("counters", int)
    s3.fault = once("PUT", lambda request: counters.update("a", increment) and request.refuse(500, "InternalError"))
    assert counters.update("a", increment) == counters.get("a") == 2


def test_a_stalled_request_is_sent_again(s3, open_store, monkeypatch):
    backend = open_store().backend
    monkeypatch.setattr(aws, "_STALL_SECONDS", 0.3)
    s3.fault = once("PUT", S3.stall)
    backend.write("a", b"1")
    s3.fault = once("PUT", S3.stall)
    backend.update("a", lambda old: old + b"2")
    s3.fault = once("GET", S3.stall)
    assert backend.read("a") == b"12"


def test_a_body_that_stalls_is_taken_up_again(s3, open_store, monkeypatch):
    backend = open_store().backend
    backend.write("a", b"1234")
    monkeypatch.setattr(aws, "_STALL_SECONDS", 0.3)
    headers = s3.objects["/bucket/prefix/a"][1] | {"Content-Length": 4}
    s3.fault = once("GET", lambda request: request.answer(200, b"12", headers) and request.stall())
    assert backend.read("a") == b"1234"


def test_retries_outlast_a_slow_down(s3, open_store):
    backend, began = open_store().backend, time.monotonic()
    s3.fault = lambda request: time.monotonic() < began + 2 and request.refuse(503, "SlowDown")
    assert json.loads(backend.read("format.json")) == {"format_version": 1}


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [(400, "ExpiredToken", PermissionDenied), (403, "AccessDenied", PermissionDenied), (503, "SlowDown", Unavailable)],
)
def test_an_error_keeps_its_cause(s3, open_store, monkeypatch, status, code, kind):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    backend = open_store().backend
    for method, call in [
        ("GET", backend.read),
        ("GET", backend.entries),
        ("PUT", lambda key: backend.update(key, lambda _: b"1")),
    ]:
        s3.fault = lambda request, method=method: (
            request.command == method and request.refuse(status, code, "<Message>Why.</Message>")
        )
        with pytest.raises(kind, match=f"{code}: Why"):
            call("a")


def test_the_endpoint_for_s3_comes_first_and_may_be_plain_http(s3, open_store, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3.url)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url.replace("http:", "https:"))
    open_store()
    assert list(s3.objects) == ["/bucket/prefix/format.json"]


@pytest.mark.parametrize(
    ("variables", "signer"),
    [
        ({}, ("usual", "eu-west-1")),
        ({"AWS_PROFILE": "team"}, ("teams", "eu-north-1")),
        ({"AWS_PROFILE": "team", "AWS_REGION": "us-west-2"}, ("teams", "us-west-2")),
        ({"AWS_PROFILE": "team", "AWS_ACCESS_KEY_ID": "own", "AWS_SECRET_ACCESS_KEY": "dummy"}, ("own", "eu-north-1")),
        ({"AWS_PROFILE": "login"}, ("issued", "us-east-1")),
    ],
)
def test_a_profile_gives_what_the_variables_do_not(s3, open_store, tmp_path, monkeypatch, variables, signer):
    (tmp_path / "issued").write_text(json.dumps({"Version": 1, "AccessKeyId": "issued", "SecretAccessKey": "dummy"}))
    keys = "[{}]\naws_access_key_id = {}\naws_secret_access_key = dummy\n"
    (tmp_path / "credentials").write_text(keys.format("default", "usual") + keys.format("team", "teams"))
    (tmp_path / "config").write_text(
        "[default]\nregion = eu-west-1\n[profile team]\nregion = eu-north-1\n"
        f"[profile login]\ncredential_process = cat {tmp_path}/issued\n"
    )
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    open_store()
    assert {request.signer for request in s3.requests} == {signer}


def test_a_profile_may_name_the_endpoint(s3, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        f"[default]\nservices = own\n[services own]\ns3 =\n  endpoint_url = {s3.url}/own\n"
    )
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # Nothing is sent: were the profile ignored, a request would go to AWS.
    assert aws.Bucket("s3://bucket").call(lambda objects: objects.config["endpoint"]) == f"{s3.url}/own"


def test_a_missing_or_empty_profile_is_named(open_store, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "tema")
    with pytest.raises(InvalidArgument, match="tema"):
        open_store()
    (tmp_path / "config").write_text("[profile tema]\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(PermissionDenied, match="have credentials"):
        open_store()


@pytest.mark.parametrize(
    "refusal",
    [
        (301, "PermanentRedirect", "", {"x-amz-bucket-region": "eu-west-1"}),
        (400, "AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>"),
    ],
)
def test_a_source_bucket_may_be_in_another_region(s3, open_store, tmp_path, monkeypatch, refusal):
    monkeypatch.setenv("AWS_REGION", "us-east-2")
    Store("s3://far", tmp_path / "cache").backend.write("model/config.json", b"{}")
    s3.fault = lambda request: (
        request.route.startswith("/far") and request.signer[1] != "eu-west-1" and request.refuse(*refusal)
    )
    store = open_store()
    fetched = Locations(store, tmp_path / "cache", [], ["far"]).fetch("s3://far/model", tmp_path / "scratch")
    assert (fetched.path / "config.json").read_bytes() == b"{}"
    assert store.backend.read("format.json") and s3.requests[-1].signer == ("dummy", "us-east-2")


def test_a_sources_damaged_copy_in_the_cache_is_downloaded_again(open_store, tmp_path):
    store = open_store()
    store.backend.write("model/weights", b"sound")
    locations = Locations(store, tmp_path / "cache", [], ["bucket"])
    first = locations.fetch("s3://bucket/prefix/model", tmp_path / "first")
    (cached,) = tmp_path.glob("cache/objects/*/data")
    cached.chmod(0o644)
    cached.write_bytes(b"wrong")
    second = locations.fetch("s3://bucket/prefix/model", tmp_path / "second")
    assert (second.files, (second.path / "weights").read_bytes()) == (first.files, b"sound")


@pytest.mark.parametrize("kind", ["s3", "path"])
def test_the_names_of_tensors_are_read_from_the_header_alone(kind, s3, open_store, tmp_path):
    whole, store = save({"a": np.zeros(1000), "b.qweight": np.zeros(1)}, {"format": "pt"}), open_store()
    files = {"whole": whole, "cut": whole[:20], "empty": b"", "zeros": bytes(99), "other": b"\1" + bytes(99)}
    write_files(tmp_path / "model", files)
    for name, data in files.items():
        store.backend.write(f"model/{name}", data)
    locations = Locations(store, tmp_path / "cache", [tmp_path], ["bucket"])
    folder = "s3://bucket/prefix/model" if kind == "s3" else str(tmp_path / "model")
    s3.requests.clear()
    names = {name: sorted(locations.tensor_names(folder, name)) for name in files}
    assert names == {name: [] for name in files} | {"whole": ["a", "b.qweight"]}
    assert all(int(seen.headers["Range"].partition("-")[2]) < 200 for seen in s3.requests if seen.command == "GET")

"""Settings, start-up errors, metrics and logs."""

import subprocess
import sys
import urllib.request
from pathlib import Path

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from enginehouse.encoding import encode_request
from enginehouse.v1 import runtime_pb2, runtime_pb2_grpc
from runtime_service.settings import RuntimeSettings
from service_core.settings import read_settings
from tests.runtime.support import refused

DOCS = Path(__file__).parents[2] / "docs"


def test_flags_come_before_variables_and_those_before_defaults(monkeypatch):
    for name, value in {"POOL": "blue", "MAX_REQUESTS": "7", "ALLOWED_ROOTS": "/a, /b", "HOME": "~/x"}.items():
        monkeypatch.setenv(f"ENGINEHOUSE_{name}", value)
    monkeypatch.setenv("ENGINEHOUSE_ALLOW_UNAUTHENTICATED", "false")
    monkeypatch.setenv("ENGINEHOUSE_LISTEN", "")
    settings = read_settings(RuntimeSettings, "runtime", ["--pool", "green"], listen="127.0.0.1:9")
    assert (settings.pool, settings.max_requests, settings.listen) == ("green", 7, "127.0.0.1:9")
    assert (settings.allowed_roots, settings.home) == ((Path("/a"), Path("/b")), Path.home() / "x")
    assert settings.allow_unauthenticated is False


def test_a_bad_setting_is_named(monkeypatch, capsys):
    monkeypatch.setenv("ENGINEHOUSE_MAX_REQUESTS", "many")
    with pytest.raises(SystemExit):
        read_settings(RuntimeSettings, "runtime", [])
    assert "--max-requests (ENGINEHOUSE_MAX_REQUESTS) cannot be 'many'" in capsys.readouterr().err


def test_every_setting_is_documented():
    text = (DOCS / "operations.md").read_text()
    assert [name for name in RuntimeSettings.__struct_fields__ if f"--{name.replace('_', '-')}`" not in text] == []


def test_a_port_in_use_ends_the_program_with_one_line(echo, tmp_path):
    command = [sys.executable, "-m", "runtime_service", "--home", tmp_path, "--listen", echo.runtime_address]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1
    (line,) = ended.stderr.splitlines()
    assert echo.runtime_address in line and "already in use" in line
    assert echo.get_model("first").state == "ready"


def test_the_front_never_loads_torch(client, serve):
    client.generate(serve().name, messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
    assert "libtorch" not in Path(f"/proc/{client.runtime.process.pid}/maps").read_text()


def test_metrics_count_and_logs_name_requests_but_hold_no_prompt(start):
    echo = start(metrics_listen="127.0.0.1:0", log_level="debug")
    echo.load("first")
    request = runtime_pb2.GenerateOnceRequest(request=encode_request("first", "my secret", max_tokens=20))
    with grpc.insecure_channel(echo.runtime_address) as channel:
        answer = runtime_pb2_grpc.RuntimeServiceStub(channel).GenerateOnce(request, metadata=[("x-request-id", 'a"7')])
    with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
        echo.generate("secret-name", "my secret")

    with urllib.request.urlopen(f"http://{echo.service.addresses['metrics']}/metrics") as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert samples["enginehouse_requests_total", "first", "length"] == 1
    assert samples["enginehouse_requests_total", "", "MODEL_NOT_FOUND"] == 1
    assert samples["enginehouse_output_tokens_total", "first"] == 20
    assert samples["enginehouse_first_token_seconds_sum", "first"] == answer.summary.first_token_seconds
    assert samples["enginehouse_token_seconds_count", "first"] == samples["enginehouse_model_ready", "first"] == 1
    assert samples["enginehouse_steps_total", "first"] >= 20
    documented = (DOCS / "operations.md").read_text()
    ours = [family.name.removeprefix("enginehouse_") for family in families if family.name.startswith("enginehouse_")]
    assert [name for name in ours if f"`{name}" not in documented] == []

    ended = [line for line in echo.log_lines() if line["message"] == "Request ended"]
    assert (ended[0]["request_id"], ended[0]["output_tokens"], ended[1]["outcome"]) == ('a"7/0', 20, "MODEL_NOT_FOUND")
    assert "secret" not in echo.service.log.read_text()

"""`enginehouse serve`."""

import json
import signal
from types import SimpleNamespace

import pytest

import enginehouse
from tests.support.http import send

TOKEN = "a-token-for-this-test"


@pytest.mark.slow
def test_one_command_serves_grpc_and_http_until_it_is_stopped(lone_cli, source, tmp_path):
    (tmp_path / "tokens").write_text(f"manage {TOKEN}\n")
    lone_cli.environment |= {"ENGINEHOUSE_TOKENS_FILE": str(tmp_path / "tokens"), "ENGINEHOUSE_TOKEN": TOKEN}
    folder, ports = source("llama"), ["--runtime", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"]
    with lone_cli.start("serve", folder, "--no-verify", "--json", *ports) as process:
        try:
            served = json.loads(process.stdout.readline() or pytest.fail(process.stderr.read()))
            runtime, body = SimpleNamespace(addresses=served), {"model": str(folder), "prompt": "Hi", "temperature": 0}
            assert [send(runtime, path).status for path in ("/health", "/v1/models")] == [200, 401]
            assert send(runtime, "/v1/models", headers={"X-Api-Key": TOKEN}).json()["data"][0]["id"] == str(folder)
            (choice,) = send(runtime, "/v1/completions", body, {"X-Api-Key": TOKEN}).json()["choices"]
            with enginehouse.Client(runtime=served["runtime"], token=TOKEN) as client:
                assert client.generate(served["model"], "Hi", max_tokens=16, temperature=0).text == choice["text"]
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert not list((tmp_path / "home").glob("store/records/pools/**/*.json"))

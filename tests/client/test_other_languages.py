"""The examples of docs/clients.md."""

import json
import os
import select
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def output(*command):
    ended = subprocess.run(command, capture_output=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.decode()


@pytest.mark.tools
@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on the PATH")
def test_grpcurl_finds_the_services_by_reflection_and_gets_our_tokens(client, serve):
    name, grpcurl = serve().name, ["grpcurl", "-plaintext"]
    for address, service in [(client.builder_address, "BuilderService"), (client.runtime_address, "AdapterService")]:
        assert f"enginehouse.v1.{service} is a service" in output(*grpcurl, address, "describe")
        assert json.loads(output(*grpcurl, address, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    options = {"max_tokens": 8, "temperature": 0}
    body = json.dumps({"request": {"model": name, "text": "Hello", "options": options}})
    answer = output(*grpcurl, "-d", body, client.runtime_address, "enginehouse.v1.RuntimeService/GenerateOnce")
    assert json.loads(answer)["sequences"][0]["token_ids"] == client.generate(name, "Hello", **options).token_ids


@pytest.mark.tools
@pytest.mark.skipif(not (shutil.which("node") and os.environ.get("NODE_PATH")), reason="needs Node and @grpc/grpc-js")
def test_node_gets_our_text_and_our_reasons(client, serve):
    name, node = serve().name, ["node", EXAMPLES / "generate.js", client.runtime_address]
    assert output(*node, name, "Hello") == client.generate(name, "Hello", max_tokens=32, temperature=0).text
    assert subprocess.run([*node, "absent", "x"], capture_output=True).stderr.startswith(b"MODEL_NOT_FOUND")


class Relay(threading.Thread):
    """Passes one connection at a time to a server, and cuts it when an answer holds the next of `cut_at`."""

    def __init__(self, target, cut_at):
        super().__init__(daemon=True)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.port, self.cut_at = int(target.rpartition(":")[2]), cut_at

    def run(self):
        with suppress(OSError):
            while True:
                with self.listener.accept()[0] as near, socket.create_connection(("127.0.0.1", self.port)) as far:
                    self.carry(near, far)

    def carry(self, near, far):
        with suppress(ConnectionError):
            while data := (sender := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                if sender is far and self.cut_at and self.cut_at[0] in data:
                    return self.cut_at.pop(0)
                (near if sender is far else far).sendall(data)
        return None


def test_the_pipeline_builds_once_though_its_answer_and_its_watch_are_cut(client, source):
    relay = Relay(client.builder_address, cut_at=[b"piped:latest", b"verify"])
    relay.start()
    with relay.listener:
        # Weights of its own: a build that is found already made has no stage `verify`.
        command = [sys.executable, EXAMPLES / "pipeline.py", relay.address, source("llama", seed=1717), "piped", "run"]
        ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (ended.stdout.strip(), relay.cut_at) == (client.get_artifact("piped").reference, [])
    (build,) = [build for build in client.list_builds() if build.name == "piped:latest"]
    offsets = [int(line.split()[0]) for line in ended.stderr.splitlines() if line[:1].isdigit()]
    assert offsets == [event.offset for event in client.job(build.id).watch()]

"""Both packages, each in a new environment outside the checkout."""

import contextlib
import json
import signal
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from tests.chat.templates import TEMPLATES, add_marks
from tests.support.http import send
from tests.support.tiny_tokenizers import write_byte_level

ROOT = Path(__file__).parents[2]
GREEDY = {"max_tokens": 8, "temperature": 0}

pytestmark = pytest.mark.slow


class Environment:
    def __init__(self, folder, cli):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        (self.site,) = folder.glob("lib/*/site-packages")
        self._folder = folder
        self._variables = {name: value for name, value in cli.environment.items() if name != "PYTHONPATH"}

    def install(self, *arguments):
        pip("--python", self._folder / "bin/python", "install", "--no-compile", *arguments)

    def borrow(self, requirements, extras=()):
        """Link what these need, and nothing else, from this environment: a download of torch would take minutes."""
        for needed in map(Requirement, requirements or ()):
            if needed.marker and not any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                continue
            package = metadata.distribution(needed.name)
            tops = {file.parts[0] for file in package.files} - {"..", "__pycache__"}
            new = [top for top in tops if not (self.site / top).exists()]
            for top in new:
                (self.site / top).symlink_to(package.locate_file(top))
            if new or needed.extras:
                self.borrow(package.requires, needed.extras)

    def run(self, *arguments, status=0):
        command = [self._folder / "bin/enginehouse", *arguments]
        ended = subprocess.run(command, cwd=self._folder, env=self._variables, capture_output=True)
        assert ended.returncode == status, ended.stderr.decode()
        return (ended.stderr if status else ended.stdout).decode()

    @contextlib.contextmanager
    def serving(self, *arguments):
        ports = ["--runtime=127.0.0.1:0", "--http-listen=127.0.0.1:0"]
        command = [self._folder / "bin/enginehouse", "serve", *arguments, *ports, "--json"]
        with subprocess.Popen(command, cwd=self._folder, env=self._variables, stdout=subprocess.PIPE) as process:
            try:
                yield SimpleNamespace(addresses=json.loads(process.stdout.readline()))
            finally:
                process.send_signal(signal.SIGINT)


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def wheel_of(project, folder):
    pip("wheel", "--no-deps", "--wheel-dir", folder, project)
    (wheel,) = folder.glob("*.whl")
    protos = {f"enginehouse/{path.relative_to(ROOT)}" for path in (ROOT / "protos").rglob("*.proto")}
    generated = {"enginehouse/v1/runtime_pb2.pyi", "enginehouse/v1/runtime.binpb"}
    with zipfile.ZipFile(wheel) as archive:
        assert protos | {"enginehouse/py.typed", *generated} < set(archive.namelist())
    return wheel


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_whole_package_serves_a_tool_call_with_only_the_dependencies_that_it_declares(lone_cli, tmp_path, origin):
    if origin == "git" and not (ROOT / ".git").exists():
        pytest.skip("needs a clone")
    environment = Environment(tmp_path / "environment", lone_cli)
    environment.install("--no-deps", wheel_of(ROOT, tmp_path) if origin == "wheel" else f"git+{ROOT.as_uri()}")
    (installed,) = metadata.distributions(path=[str(environment.site)])
    environment.borrow(installed.requires)
    assert not (environment.site / "peft").exists()

    from tests.support.tiny_models import tiny_model

    folder = tiny_model("llama", tmp_path / "tiny")
    write_byte_level(folder, 280)
    add_marks(folder, TEMPLATES["hermes"])
    schema = {"properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "weather", "parameters": schema}}
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool], "tool_choice": "required"}
    # Both have the same modules, so one verification shows that none is missing.
    with environment.serving(folder, "--verify" if origin == "wheel" else "--no-verify") as runtime:
        reply = send(runtime, "/v1/chat/completions", body | {"parallel_tool_calls": False})
    assert reply.status == 200, reply.data
    (choice,) = reply.json()["choices"]
    (function,) = [call["function"] for call in choice["message"]["tool_calls"]]
    assert choice["finish_reason"] == "tool_calls"
    assert (function["name"], json.loads(function["arguments"])) == ("weather", {"city": "Oslo"})
    assert environment.run("--version") == f"enginehouse {installed.version}\n"


def test_the_client_installs_alone_on_its_oldest_dependencies_and_talks_to_a_server(cli, client, serve, tmp_path):
    environment = Environment(tmp_path / "environment", cli)
    environment.install(wheel_of(ROOT / "client", tmp_path), "protobuf==4.25.*", "grpcio==1.60.*")
    assert not (environment.site / "torch").exists()

    name = serve().name
    expected = client.generate(name, "Hello", **GREEDY).text
    assert environment.run("generate", name, "Hello", "--max-tokens=8", "--temperature=0") == expected + "\n"
    assert "Tensor parallel size." in environment.run("build", "--help")
    assert "TOKENS/S" in environment.run("bench", name, "--output-len=2")
    assert "Install `enginehouse` instead" in environment.run("run", "random:tiny-llama", "x", status=1)

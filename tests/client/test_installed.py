"""The client as a package of its own, and the manual's Python on a real model."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def test_the_client_installs_alone_on_its_oldest_dependencies_and_talks_to_a_server(cli, client, serve, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "bin/python", "install", "--no-compile"]
    subprocess.run([*pip, ROOT / "client", "protobuf==4.25.*", "grpcio==1.60.*"], check=True)
    assert not list(tmp_path.glob("lib/*/site-packages/torch"))

    def run(*arguments):
        environment = {name: value for name, value in cli.environment.items() if name != "PYTHONPATH"}
        return subprocess.run([tmp_path / "bin/enginehouse", *arguments], env=environment, capture_output=True)

    name = serve().name
    expected = client.generate(name, "Hello", max_tokens=8, temperature=0).text
    assert run("generate", name, "Hello", "--max-tokens=8", "--temperature=0").stdout.decode() == expected + "\n"
    assert b"Tensor parallel size." in run("build", "--help").stdout
    assert run("bench", name, "--output-len=2").returncode == 0
    assert b"Install `enginehouse` instead" in run("run", "random:tiny-llama", "x").stderr


@pytest.mark.hub
def test_the_sdks_examples_run(tmp_path):
    program = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/sdk.md").read_text(), re.DOTALL))
    ended = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert "Paris" in ended.stdout

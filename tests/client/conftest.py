import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest


@pytest.fixture
def dead_address():
    """A port that is ours and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


class Cli:
    """Runs the command line as a process, pointed at the given servers."""

    def __init__(self, builder, runtime, home):
        settings = {"ENGINEHOUSE_BUILDER": builder, "ENGINEHOUSE_RUNTIME": runtime, "ENGINEHOUSE_HOME": str(home)}
        self.environment = os.environ | settings

    def command(self, *arguments):
        return [sys.executable, "-m", "enginehouse", *map(str, arguments)]

    def start(self, *arguments, **settings):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(self.command(*arguments), env=self.environment, **pipes | settings)

    def __call__(self, *arguments, status=0, input=""):
        ended = subprocess.run(
            self.command(*arguments), env=self.environment, input=input.encode(), capture_output=True
        )
        ended.stdout, ended.stderr = ended.stdout.decode(), ended.stderr.decode()  # text mode would change \r
        assert ended.returncode == status, ended.stderr
        assert "Traceback" not in ended.stderr
        return ended

    def json(self, *arguments, **settings):
        return json.loads(self(*arguments, "--json", **settings).stdout)


@pytest.fixture
def cli(client):
    return Cli(client.builder_address, client.runtime_address, client.home)


@pytest.fixture
def lone_cli(dead_address, tmp_path):
    return Cli(dead_address, dead_address, tmp_path / "home")


@pytest.fixture
def adapted(client, serve, tmp_path):
    """The name of a model that has the LoRA adapter `7` and the prompt table `task`, and that table."""
    served = serve(max_lora_rank=8, max_virtual_tokens=8, max_beam_width=2)
    table = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float16)
    if not {"7", "task"} <= {adapter.name for adapter in client.list_adapters(served.name)}:
        import peft
        import torch

        from tests.support.tiny_models import reference_model

        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        peft.get_peft_model(reference_model(served.folder), config).save_pretrained(tmp_path / "lora")
        client.put_lora(served.name, "7", tmp_path / "lora")
        client.put_prompt_table(served.name, "task", table)
    return served.name, table

"""The fork server and the channel to its children."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import pytest

from service_core.processes.children import ForkServer, describe_exit
from tests.runtime.support import alive
from tests.support.services import wait_until

CHILDREN = """
import os, subprocess, sys, time

def echo(channel):
    channel.send(channel.receive(bytes) + os.environ["SUFFIX"].encode())
    print("goodbye")
    sys.exit(3)

def parent(channel):
    channel.send(subprocess.Popen(["sleep", "600"]).pid)
    time.sleep(600)
"""


@pytest.fixture
def forks(tmp_path, monkeypatch):
    (tmp_path / "children.py").write_text(CHILDREN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with contextlib.closing(ForkServer(["children", "a_module_that_is_absent"])) as forks:
        yield forks


def test_a_child_takes_large_messages_and_reports_how_it_ended(forks, tmp_path):
    async def talk():
        async with await forks.start("children:echo", {"SUFFIX": "!"}, tmp_path / "log") as child:
            child.channel.send(data)
            return await child.channel.receive(bytes), await child.channel.receive(bytes), await child.wait()

    data = os.urandom(10 << 20)
    assert asyncio.run(talk()) == (data + b"!", None, 3)
    assert (tmp_path / "log").read_text() == "goodbye\n"


def test_what_a_child_started_dies_with_it(forks):
    async def kill():
        async with await forks.start("children:parent") as child:
            grandchild = await child.channel.receive(int)
            os.kill(child.pid, signal.SIGTERM)
            return grandchild, await child.wait()

    grandchild, code = asyncio.run(kill())
    assert "signal 15" in describe_exit(code)
    wait_until(lambda: not alive(grandchild))


@pytest.mark.slow
def test_the_runtimes_preloaded_modules_leave_forking_safe():
    check = (
        "import importlib, threading; from runtime_service.service import PRELOAD;"
        "[importlib.import_module(name) for name in PRELOAD];"
        "import torch; assert threading.active_count() == 1 and not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", check], check=True)

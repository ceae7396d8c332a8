"""Builder processes of a test's own, and sources that misbehave in them."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import enginehouse
from tests.support.services import wait_until

_FAULTS = Path(__file__).parent / "faults"
_serial_numbers = itertools.count()


class Builder:
    """A builder or, with `module`, a worker. Faults from `variant` take effect in it."""

    def __init__(self, home, module="builder_service", **settings):
        self.home = Path(home)
        self.home.mkdir(parents=True, exist_ok=True)
        self.log = self.home / "log"
        settings = {"home": home, "listen": "127.0.0.1:0", "allowed_roots": "/", "drain_seconds": 0, **settings}
        variables = {f"ENGINEHOUSE_{name.upper()}": str(value) for name, value in settings.items()}
        path = os.pathsep.join(filter(None, [str(_FAULTS), os.environ.get("PYTHONPATH")]))
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, "--stop-with-stdin"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | variables | {"PYTHONPATH": path},
            )
        self.client = None

    def ready(self):
        if self.client:
            return self
        line = self.process.stdout.readline()
        assert line, self.log.read_text()
        self.addresses = json.loads(line)
        self.client = enginehouse.Client(builder=self.addresses["listening"])
        return self

    def refusal(self):
        """What a process that must not start says."""
        assert self.process.wait(120) != 0
        self.kill()
        return self.log.read_text()

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(120)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.communicate()
        if self.client:
            self.client.close()
            self.client = None

    def __enter__(self):
        return self.ready()

    def __exit__(self, *_):
        self.kill()


def variant(original, folder, **fault):
    """A copy of a model that the build cache has not seen."""
    shutil.copytree(original, folder)
    with (folder / "config.json").open("a") as config:
        config.write(" " * (1 + next(_serial_numbers)))
    if fault:
        (folder / "fault.json").write_text(json.dumps(fault, default=str))
    return folder


def held_pid(hold):
    """Wait until a conversion stands at the fault `hold`, where it stays until that file is removed."""
    return int(wait_until(lambda: hold.exists() and hold.read_text()))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def failure(call, *arguments, **options):
    with pytest.raises(enginehouse.Error) as caught:
        call(*arguments, **options)
    return caught.value


def build_failure(client, source, name, **options):
    """The error of a build, at submission or later. It must have published nothing."""
    before = client.list_artifacts()
    error = failure(lambda: client.build(source, name, **options).wait())
    assert client.list_artifacts() == before
    return error


def stages(job):
    return list(dict.fromkeys(event.stage for event in job.watch()))

"""Builds engines and drives their executor in this process, where a test can look into the double."""

import contextlib
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import msgspec

from builder_service.compile.engines import Compiled, compile_engines
from builder_service.convert import plan_conversion
from model_executors import open_executor
from model_executors.protocol import Decoding, Request
from model_formats.trtllm.engine_config import read_engines
from service_core.hardware.target import Target
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions
from tests.native.driving import Driver
from tests.trtllm import double

TARGET = Target(gpu="sm90", trtllm_version="1.2.1", tensorrt_version="10.14.1.48")


@dataclass
class Built:
    folder: Path
    compiled: Compiled
    log: list[str]

    @property
    def engines(self):
        return read_engines(self.folder / "engine")

    def flags(self, run=0):
        """Of one run of trtllm-build."""
        command = [line for line in self.log if line.startswith("trtllm-build ")][run]
        return {name: value.strip() for name, _, value in (part.partition(" ") for part in command.split(" --")[1:])}

    @contextlib.contextmanager
    def load(self, settings=None, **options):
        """`settings` are the double's."""
        with double.installed(**settings or {}):
            executor = open_executor("trtllm", self.folder, self.compiled.limits, msgspec.convert(options, LoadOptions))
        with contextlib.closing(executor):
            yield Driver(executor)


def build(source, folder, settings=None, **options):
    """`settings` are the double's."""
    options = msgspec.convert({"dtype": "float32", "max_seq_len": 64} | options, BuildOptions)
    conversion = plan_conversion(source, options)
    conversion.write(folder)
    log = []
    with double.installed(**settings or {}):
        compiled = compile_engines(folder, options, conversion.limits, TARGET, folder.parent / "timing", log.append)
    return Built(folder, compiled, log)


def edited(built, folder, model=None, build=None, weight_bytes=None):
    """A copy with another config. With `weight_bytes` it loads as an engine of that size, and takes no requests."""
    file = shutil.copytree(built.folder, folder) / "engine/config.json"
    config = json.loads(file.read_text())
    config["pretrained_config"] |= model or {}
    config["build_config"] |= build or {}
    file.write_text(json.dumps(config))
    if weight_bytes:
        os.truncate(folder / "engine/rank0.engine", weight_bytes)
    return Built(folder, Compiled(read_engines(folder / "engine").limits(), {}), [])


def library(driver):
    """The inside of the double's executor."""
    return driver.executor._library._inner


@contextlib.contextmanager
def held(driver):
    """The double, which must be idle, takes no step meanwhile."""
    library(driver).running.clear()
    try:
        yield
    finally:
        library(driver).running.set()


def request(number, prompt=(5, 6, 7), max_tokens=4, **fields):
    own = {name: fields.pop(name) for name in ("source", "lora", "prompt_table", "tenant") if name in fields}
    return Request(id=number, prompt=list(prompt), decoding=Decoding(max_tokens=max_tokens, **fields), **own)

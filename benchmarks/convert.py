"""Time and memory of the convert stage, against copying and hashing the same checkpoint. Linux only.

    python -m benchmarks.convert --scratch /some/folder

The checkpoint has the shape of Llama 3.1 8B, cut to the wanted size. It needs twice that much free disk.
"""

import argparse
import hashlib
import json
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import save_file

from builder_service.convert import plan_conversion
from builder_service.sources.random import SHAPES
from model_formats.families.rules import rule_for
from model_formats.spec.tensors import split_layer, stack_tensors
from service_core.options.build import BuildOptions

T = TypeVar("T")
SHAPE = "llama-3.1-8b"
CASES = {
    "same dtype": BuildOptions(),
    "to float16": BuildOptions(dtype="float16"),
    "tp 4, pp 2": BuildOptions(tp=4, pp=2, use_parallel_embedding=True),
}


def write_source(folder: Path, layers: int) -> None:
    """One shard for each layer, and one for the rest."""
    model = plan_conversion(f"random:{SHAPE}", BuildOptions())
    stack = model.stacks[""].with_spec(layers=model.spec.decoder.layers[0].repeated(layers))
    shards: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, info in stack_tensors(stack.spec).items():
        shards.setdefault(f"model-{split_layer(name)[0]}.safetensors", {})[rule_for(stack.rules, name).names[0]] = (
            info.shape
        )
    noise = (0.02 * torch.randn(4096)).bfloat16()
    for file, shapes in shards.items():
        tensors = {name: noise.repeat(math.prod(shape) // len(noise)).view(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / file)
    places = {name: file for file, shapes in shards.items() for name in shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(SHAPES[SHAPE] | {"num_hidden_layers": layers}))
    model.source.write_tokenizer(folder)


def copy_and_hash(source: Path, target: Path) -> None:
    target.mkdir()
    buffer = memoryview(bytearray(8 << 20))
    for path in source.iterdir():
        digest = hashlib.sha256()
        with path.open("rb") as reader, (target / path.name).open("wb") as writer:
            while size := reader.readinto(buffer):
                digest.update(buffer[:size])
                writer.write(buffer[:size])


def convert(source: Path, target: Path, options: BuildOptions) -> None:
    plan_conversion(source, options).write(target)


def private_bytes() -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) << 10


def measure(work: Callable[..., None], *arguments: object) -> tuple[float, float, int]:
    """Wall seconds, CPU seconds, and the highest private memory seen."""
    wall, cpu, peak = time.perf_counter(), time.process_time(), 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work, *arguments)
        while wait([running], timeout=0.01).not_done:
            peak = max(peak, private_bytes())
    running.result()
    return time.perf_counter() - wall, time.process_time() - cpu, peak


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=14, help="14 gives 8.2 GB")
    parser.add_argument("--scratch", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        source, target = Path(scratch, "source"), Path(scratch, "target")
        source.mkdir()
        in_new_process(write_source, source, arguments.layers)
        print(f"{sum(path.stat().st_size for path in source.iterdir()) / 1e9:.1f} GB, {os.cpu_count()} cores")
        print(f"{'':14}{'wall s':>8}{'CPU s':>8}{'private GB':>12}")
        runs = {"copy and hash": (copy_and_hash, source, target)}
        for name, run in (runs | {name: (convert, source, target, options) for name, options in CASES.items()}).items():
            os.sync()
            wall, cpu, peak = in_new_process(measure, *run)
            print(f"{name:14}{wall:8.1f}{cpu:8.1f}{peak / 1e9:12.2f}", flush=True)
            shutil.rmtree(target)


if __name__ == "__main__":
    main()

"""The GPU table of docs/performance.md, through gRPC on random weights. Prints one JSON line for each case.

python -m benchmarks.gpu [SUITE ...]
"""

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import enginehouse
from benchmarks import peers
from benchmarks.convert import SHAPE, in_new_process, write_source
from builder_service.sources.random import SHAPES
from enginehouse.bench import Workload, measure
from enginehouse.launch import LocalClient

FP8 = {"quantization": "fp8", "kv_cache_quantization": "fp8"}
ONE_REQUEST = Workload(requests=4, concurrency=1)
SATURATED = Workload(requests=2048, concurrency=2048)
EXPERT_CASES = {
    "one": ONE_REQUEST,
    "128/128": Workload(requests=1024, concurrency=1024),
    "2048/128": Workload(requests=96, concurrency=96, input_len=2048, warmup=8),
}
# transformers runs in bf16, in one batch that fits beside those weights.
LARGE_PEER = {"one": Workload(1, 1), "128/128": Workload(96, 96)}


@dataclass(frozen=True)
class Suite:
    shape: str
    cases: dict[str, Workload]
    build: dict[str, Any] = field(default_factory=dict)
    # The default share of memory leaves room for a second model, which a dedicated card does not need.
    load: dict[str, Any] = field(default_factory=lambda: {"memory_fraction": 0.92})
    # The case that is run again without gRPC.
    direct: str | None = None
    # What transformers runs beside it.
    peer: dict[str, Workload] = field(default_factory=dict)
    # The case in which the routers' spread is checked.
    routing: str | None = None


def at_once(*counts: int) -> dict[str, Workload]:
    return {"one": ONE_REQUEST, **{f"{count} at once": Workload(count, count) for count in counts}}


SUITES = {
    # `benchmarks.plot` draws these three.
    "curve-dense": Suite("llama-3.1-8b", at_once(16, 64, 256, 1024, 2048), FP8),
    "curve-sparse": Suite("qwen3-30b-a3b", at_once(16, 64, 256, 1024), FP8),
    "curve-hybrid": Suite("qwen3.5-9b", at_once(16, 64, 256)),
    "bf16": Suite(
        "llama-3.1-8b",
        {"one": ONE_REQUEST, "128/128": SATURATED},
        peer={"one": Workload(1, 1), "128/128": Workload(1024, 1024)},
    ),
    "fp8": Suite(
        "llama-3.1-8b",
        {
            "one": ONE_REQUEST,
            "first token": Workload(requests=50, concurrency=1, output_len=1),
            "top-p": dataclasses.replace(SATURATED, options={"top_p": 0.9}),
            "128/128": SATURATED,
            **{f"{count} short": Workload(count, count, 16, 16, warmup=0) for count in (2000, 20_000)},
        },
        FP8,
        direct="128/128",
    ),
    "fp8-long": Suite(
        "llama-3.1-8b",
        {
            "2048/128": Workload(requests=400, concurrency=400, input_len=2048, warmup=8),
            "1000/1000": Workload(requests=448, concurrency=448, input_len=1000, output_len=1000, warmup=16),
        },
        FP8,
    ),
    "int8": Suite("llama-3.1-8b", {"one": ONE_REQUEST}, {"quantization": "int8"}, {}),
    "int4": Suite("llama-3.1-8b", at_once(16, 64), {"quantization": "int4"}, {}),
    "int4-gptq": Suite("llama-3.1-8b", at_once(16, 64), {"quantization": "int4-gptq"}, {}),
    "fp8-dynamic": Suite(
        "llama-3.1-8b", {"one": ONE_REQUEST, "128/128": SATURATED}, FP8 | {"quantization": "fp8-dynamic"}
    ),
    "fp8-block": Suite(
        "llama-3.1-8b-fp8-block", {"one": ONE_REQUEST, "128/128": SATURATED}, {"kv_cache_quantization": "fp8"}
    ),
    "70b-int4": Suite("llama-3.1-70b", at_once(16), {"quantization": "int4"}),
    "experts-bf16": Suite("qwen3-30b-a3b", EXPERT_CASES, peer=LARGE_PEER, routing="2048/128"),
    "experts-fp8": Suite("qwen3-30b-a3b", EXPERT_CASES, FP8, routing="2048/128"),
    "gpt-oss": Suite(
        "gpt-oss-20b",
        {
            "one": ONE_REQUEST,
            "1000/1000": Workload(requests=512, concurrency=512, input_len=1000, output_len=1000, warmup=16),
            "8192/1024": Workload(requests=64, concurrency=64, input_len=8192, output_len=1024, warmup=2),
        },
        peer={"one": Workload(1, 1), "1000/1000": Workload(32, 32, 1000, 1000)},
        routing="8192/1024",
    ),
    "qwen3.5": Suite(
        "qwen3.5-9b",
        {"one": ONE_REQUEST, "1024/128": Workload(requests=256, concurrency=256, input_len=1024, warmup=8)},
        peer={"one": Workload(1, 1), "1024/128": Workload(64, 64, 1024)},
    ),
    "gemma3": Suite("gemma-3-27b", {"one": ONE_REQUEST, "128/128": Workload(256, 256)}, FP8, peer=LARGE_PEER),
    "deepseek": Suite(
        "deepseek-v2-lite", {"one": ONE_REQUEST, "128/128": Workload(1024, 1024)}, peer=LARGE_PEER, routing="128/128"
    ),
    "t5": Suite(
        "flan-t5-large",
        {"one": ONE_REQUEST, "256 at once": Workload(1024, 256)},
        load={},
        peer={"one": Workload(1, 1), "256 at once": Workload(256, 256)},
    ),
}


def run(client: enginehouse.Client, name: str, suite: Suite) -> None:
    client.build(f"random:{suite.shape}", name, verify=False, **suite.build).wait()
    client.load(name, device="cuda", **suite.load)
    for case, workload in suite.cases.items():
        report(name, case, shape=suite.shape, build=suite.build, **dataclasses.asdict(measure(client, name, workload)))
    client.unload(name)
    if suite.direct:
        workload = suite.cases[suite.direct]
        sizes = f"{workload.requests},{workload.concurrency},{workload.input_len},{workload.output_len}"
        options = ["--build", json.dumps(suite.build), "--load", json.dumps(suite.load), "--case", sizes]
        output = subprocess.check_output([sys.executable, "-m", "benchmarks.direct", suite.shape, *options])
        report(name, f"{suite.direct} direct", output_tokens_per_second=json.loads(output)["output_tokens_per_second"])
    if suite.routing:
        workload = suite.cases[suite.routing]
        sizes = f"{workload.concurrency},{workload.input_len},{workload.output_len}"
        options = ["--build", json.dumps(suite.build), "--load", json.dumps(suite.load), "--case", sizes]
        output = subprocess.check_output([sys.executable, "-m", "benchmarks.routing", suite.shape, *options])
        report(name, f"{suite.routing} routing", **json.loads(output))
    if suite.peer:
        in_new_process(run_transformers, name)


def run_transformers(name: str) -> None:
    model = peers.random_model(SUITES[name].shape, "cuda")
    # cuDNN's attention plans each new length, which takes longer than the step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    for case, workload in SUITES[name].peer.items():
        rate = peers.rate(peers.with_transformers(model), model.config.vocab_size, workload, warmup_len=8)
        report(name, f"{case} transformers", output_tokens_per_second=rate, concurrency=workload.concurrency)


def run_load(client: LocalClient) -> None:
    """The only case with weights in the store, so that reading and checking them counts. It needs 32 GB of disk."""
    with tempfile.TemporaryDirectory(dir=client.home) as source:
        write_source(Path(source), SHAPES[SHAPE]["num_hidden_layers"])
        client.build(source, "stored", verify=False, dtype="bfloat16").wait()
    time_loads(client, "stored", "cuda")


def time_loads(client: LocalClient, name: str, device: str) -> None:
    """The first load compiles whatever kernels the cache lacks."""
    with (client.home / "logs" / "runtime.log").open() as log:
        for case in ("first", "kernels cached"):
            log.read()
            started = time.perf_counter()
            client.load(name, device=device)
            client.generate(name, "Hello", max_tokens=1)
            seconds = time.perf_counter() - started
            lines = [json.loads(line) for line in log if '"Load phase"' in line]
            report("load", case, seconds=seconds, phases={line["phase"]: line["seconds"] for line in lines})
            client.unload(name)


def report(suite: str, case: str, **figures: Any) -> None:
    print(json.dumps({"suite": suite, "case": case, **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*SUITES, "load"]
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(known)}; the default is all")
    names = parser.parse_args().suites or known
    if unknown := set(names) - set(known):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as home, enginehouse.local(home) as client:
        for name in names:
            if name == "load":
                run_load(client)
            else:
                run(client, name, SUITES[name])


if __name__ == "__main__":
    main()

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
from typing import Any

import enginehouse
from enginehouse.bench import Workload, measure

FP8 = {"quantization": "fp8", "kv_cache_quantization": "fp8"}
ONE_REQUEST = Workload(requests=4, concurrency=1)
SATURATED = Workload(requests=2048, concurrency=2048)


@dataclass(frozen=True)
class Suite:
    shape: str
    cases: dict[str, Workload]
    build: dict[str, Any] = field(default_factory=dict)
    # The default share of memory leaves room for a second model, which a dedicated card does not need.
    load: dict[str, Any] = field(default_factory=lambda: {"memory_fraction": 0.92})
    # The case that is run again without gRPC.
    direct: str | None = None


SUITES = {
    "bf16": Suite("llama-3.1-8b", {"one": ONE_REQUEST, "128/128": SATURATED}),
    "fp8": Suite(
        "llama-3.1-8b",
        {
            "one": ONE_REQUEST,
            "first token": Workload(requests=50, concurrency=1, output_len=1),
            **{f"{count} at once": Workload(count, count) for count in (16, 64, 256, 1024)},
            "top-p": dataclasses.replace(SATURATED, options={"top_p": 0.9}),
            "128/128": SATURATED,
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
    "int4": Suite("llama-3.1-8b", {"one": ONE_REQUEST}, {"quantization": "int4"}, {}),
    "t5": Suite("flan-t5-large", {"one": ONE_REQUEST, "256 at once": Workload(1024, 256)}, load={}),
}


def run(client: enginehouse.Client, name: str, suite: Suite) -> None:
    client.build(f"random:{suite.shape}", name, verify=False, **suite.build).wait()
    started = time.perf_counter()
    client.load(name, device="cuda", **suite.load)
    report(name, "load", seconds=time.perf_counter() - started)
    for case, workload in suite.cases.items():
        report(name, case, **dataclasses.asdict(measure(client, name, workload)))
    client.unload(name)
    if suite.direct:
        workload = suite.cases[suite.direct]
        sizes = f"{workload.requests},{workload.concurrency},{workload.input_len},{workload.output_len}"
        options = ["--build", json.dumps(suite.build), "--load", json.dumps(suite.load), "--case", sizes]
        output = subprocess.check_output([sys.executable, "-m", "benchmarks.direct", suite.shape, *options])
        report(name, f"{suite.direct} direct", output_tokens_per_second=json.loads(output)["output_tokens_per_second"])


def report(suite: str, case: str, **figures: Any) -> None:
    print(json.dumps({"suite": suite, "case": case, **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; the default is all")
    names = parser.parse_args().suites or list(SUITES)
    if unknown := set(names) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as home, enginehouse.local(home) as client:
        for name in names:
            run(client, name, SUITES[name])


if __name__ == "__main__":
    main()

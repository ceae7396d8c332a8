"""Drives the native executor in this process: the rate without gRPC, and a profile of where its time goes.

python -m benchmarks.direct llama-3.1-8b --build '{"quantization": "fp8"}' --case 2048,2048,128,128 --profile
"""

import argparse
import cProfile
import gc
import itertools
import json
import pstats
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch.autograd import DeviceType

from builder_service.convert import plan_conversion
from enginehouse.bench import Workload
from model_executors import open_executor
from model_executors.protocol import Decoding, Executor, Request
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions
from service_core.processes.gc_tuning import relax_garbage_collection

_ids = itertools.count()


def start(shape: str, build_json: str, load_json: str) -> Executor:
    conversion = plan_conversion(f"random:{shape}", msgspec.json.decode(build_json, type=BuildOptions))
    with tempfile.TemporaryDirectory() as folder:
        conversion.write(Path(folder))
        options = msgspec.json.decode(load_json, type=LoadOptions)
        executor = open_executor("native", Path(folder), conversion.limits, options)
    gc.collect()
    relax_garbage_collection()
    return executor


def drive(executor: Executor, workload: Workload, first: Sequence[Decoding] = ()) -> float:
    """Output tokens a second, with a new request for each that ends. The first few take the decodings given."""
    # With one seed, all sequences would accept and reject their drafts together.
    usual = (Decoding(max_tokens=workload.output_len, seed=next(_ids), **workload.options) for _ in itertools.count())
    prompts = np.random.default_rng().integers(100, 400, (workload.requests, workload.input_len)).tolist()
    has_encoder = "source" in executor.capabilities.fields
    waiting = (
        Request(
            id=next(_ids), prompt=[0] if has_encoder else ids, source=ids if has_encoder else None, decoding=decoding
        )
        for ids, decoding in zip(prompts, itertools.chain(first, usual), strict=False)
    )
    started, tokens, ended, room = time.perf_counter(), 0, 0, workload.concurrency
    while ended < workload.requests:
        executor.submit(list(itertools.islice(waiting, room)))
        outputs = executor.poll(0)
        tokens += sum(len(output.token_ids) for output in outputs)
        room = sum(output.final for output in outputs)
        ended += room
    seconds = time.perf_counter() - started
    if tokens != workload.requests * workload.output_len:
        raise RuntimeError(f"Some requests failed: only {tokens} tokens came back")
    return tokens / seconds


def profile(executor: Executor, workload: Workload) -> None:
    """Print the costliest kernels of one run and the costliest Python functions of another."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds = workload.requests * workload.output_len / drive(executor, workload)
    kernels = [event for event in profiler.key_averages() if event.device_type == DeviceType.CUDA]
    busy = sum(event.device_time_total for event in kernels) / 1e6
    print(f"{workload}: {seconds:.3f} s, kernels {busy:.3f} s", file=sys.stderr)
    for event in sorted(kernels, key=lambda event: -event.device_time_total)[:14]:
        share = event.device_time_total / 1e6 / seconds
        print(f"{share:6.1%} {event.count:7} x {event.device_time:8.1f} us  {event.key[:80]}", file=sys.stderr)
    with cProfile.Profile() as python:
        drive(executor, workload)
    pstats.Stats(python, stream=sys.stderr).strip_dirs().sort_stats("tottime").print_stats(12)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("--build", default="{}", help="build options, as JSON")
    parser.add_argument("--load", default="{}", help="load options, as JSON")
    parser.add_argument(
        "--case", action="append", required=True, help="requests,concurrency,input length,output length"
    )
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()

    executor = start(arguments.shape, arguments.build, arguments.load)
    for case in arguments.case:
        requests, concurrency, input_len, output_len = map(int, case.split(","))
        workload = Workload(requests, concurrency, input_len, output_len)
        drive(executor, Workload(min(concurrency, 128), concurrency, input_len, 8))
        if arguments.profile:
            profile(executor, workload)
        else:
            print(json.dumps({"case": case, "output_tokens_per_second": drive(executor, workload)}), flush=True)


if __name__ == "__main__":
    main()

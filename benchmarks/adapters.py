"""What LoRA costs, through gRPC: throughput against the base model, and the wait for a cold adapter.

    python -m benchmarks.adapters [--shape llama-3.1-8b] [--output adapters.json]

"plain" is the model built without LoRA, and "base" is traffic without adapters on the one built with it. Every
cost compares runs of one round, and is the median over the rounds.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import torch
from safetensors.torch import save_file

import enginehouse
from enginehouse.bench import Workload, measure
from enginehouse.v1 import adapter_pb2, adapter_pb2_grpc
from model_formats.adapters.modules import ModuleKey, lora_targets
from model_formats.checkpoint.spec_file import read_spec

RANK = 16
LENGTH = 128
TARGETS = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_dense": "o_proj"}
STARTED = time.monotonic()


def say(message: object) -> None:
    print(f"[{time.monotonic() - STARTED:5.1f} s] {message}", file=sys.stderr, flush=True)


def load(client: enginehouse.Client, name: str, concurrency: int, slots: int | None = None) -> None:
    """With a cache that just holds the load, so that both models fit on one card."""
    tokens = concurrency * (2 * LENGTH + 16)
    client.load(name, max_batch_size=concurrency, kv_cache_tokens=tokens, lora_slots=slots)
    say(f"loaded {name}")


def put_adapters(client: enginehouse.Client, names: list[str], folder: Path) -> None:
    client.pull("adapted", folder / "artifact")
    spec = read_spec(folder / "artifact" / "checkpoint")
    targets, tensors = lora_targets(spec), {}
    for layer in range(spec.decoder.num_layers):
        for module, leaf in TARGETS.items():
            target = targets[ModuleKey("decoder", layer, module)]
            path = f"base_model.model.model.layers.{layer}.self_attn.{leaf}"
            tensors[f"{path}.lora_A.weight"] = torch.randn(RANK, target.inputs).mul(0.01).bfloat16()
            tensors[f"{path}.lora_B.weight"] = torch.randn(target.outputs, RANK).mul(0.01).bfloat16()
    first = next(iter(tensors))

    def put(name: str) -> None:
        (folder / name).mkdir()
        own = {first: torch.randn_like(tensors[first]) * 0.01}
        save_file(tensors | own, folder / name / "adapter_model.safetensors")
        (folder / name / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": 2 * RANK}))
        header = adapter_pb2.AdapterHeader(model="adapted", name=name, source=str(folder / name))
        stub.PutLora(iter([adapter_pb2.PutLoraRequest(header=header)]))
        shutil.rmtree(folder / name)

    with grpc.insecure_channel(client.runtime_address) as channel, ThreadPoolExecutor(12) as threads:
        stub = adapter_pb2_grpc.AdapterServiceStub(channel)
        list(threads.map(put, names))
    say(f"put {len(names)} adapters")


def first_token_ms(client: enginehouse.Client, lora: str) -> float:
    workload = Workload(requests=1, input_len=LENGTH, output_len=1, loras=[lora], warmup=0)
    return measure(client, "adapted", workload).first_token_ms.mean


def cold_start(client: enginehouse.Client, names: list[str]) -> dict[str, Any]:
    """A cold adapter is on the replica's disk, and neither in the worker's memory nor on the device."""
    first_token_ms(client, "")
    waits = [(first_token_ms(client, name), first_token_ms(client, name)) for name in names]
    return {"cold_and_warm_ms": waits, "extra_ms": statistics.median(cold - warm for cold, warm in waits)}


def throughput(
    client: enginehouse.Client, model: str, concurrency: int, loras: Sequence[str] = (), output_len: int = LENGTH
) -> float:
    workload = Workload(concurrency, concurrency, LENGTH, output_len, loras=loras, warmup=0)
    return measure(client, model, workload).output_tokens_per_second


def interleave(client: enginehouse.Client, cases: dict[str, tuple[Any, ...]], rounds: int) -> dict[str, list[float]]:
    """`cases` are arguments of `throughput`. Their order is reversed in every other round."""
    for case in cases.values():
        throughput(client, *case, output_len=4)
    rates = {name: [] for name in cases}
    for number in range(rounds):
        for name in list(cases)[:: -1 if number % 2 else 1]:
            rates[name].append(throughput(client, *cases[name]))
        say({name: round(runs[-1]) for name, runs in rates.items()})
    return rates


def cost_percent(runs: list[float], baseline: list[float]) -> float:
    return 100 * (1 - statistics.median(ours / base for ours, base in zip(runs, baseline, strict=True)))


def run(client: enginehouse.Client, arguments: argparse.Namespace, folder: Path) -> Iterator[tuple[str, Any]]:
    names = [f"a{number}" for number in range(max(arguments.adapters))]
    source, concurrency, rounds = f"random:{arguments.shape}", arguments.concurrency, arguments.rounds

    def start(name: str, slots: int | None = None, **options: Any) -> None:
        client.build(source, name, verify=False, **options).wait()
        load(client, name, concurrency, slots)

    with ThreadPoolExecutor(1) as thread:
        plain = thread.submit(start, "plain")
        start("adapted", len(names), max_lora_rank=RANK, lora_targets=list(TARGETS))
        put_adapters(client, names, folder)
        plain.result()
    yield "device", client.get_model("adapted").device
    yield "cold_start", cold_start(client, names[:rounds])
    adapted = {f"{count} adapters": ("adapted", concurrency, names[:count]) for count in arguments.adapters}
    rates = interleave(client, {"plain": ("plain", concurrency), "base": ("adapted", concurrency)} | adapted, rounds)
    yield "tokens_per_second", rates
    costs = {name: cost_percent(rates[name], rates["base"]) for name in adapted}
    yield "cost_percent", costs | {"base traffic": cost_percent(rates["base"], rates["plain"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--adapters", type=int, nargs="+", default=[32, 256])
    parser.add_argument("--concurrency", type=int, default=384, help="two caches of this size must fit")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    results = {"shape": arguments.shape, "concurrency": arguments.concurrency}
    with tempfile.TemporaryDirectory() as folder, enginehouse.local(Path(folder, "home")) as client:
        for name, result in run(client, arguments, Path(folder)):
            results[name] = result
            say(f"{name}: {result}")
    print(json.dumps(results))
    if arguments.output:
        arguments.output.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()

"""The CPU table of docs/performance.md: Enginehouse through gRPC, beside transformers and CTranslate2 in-process.

Each figure is the median of interleaved rounds. CTranslate2 is left out unless it is installed.
"""

import argparse
import importlib.util
import json
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers

import enginehouse
from benchmarks import peers
from enginehouse.bench import Workload, measure

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small")
WORKLOADS = (Workload(2, 1, 64, 64), Workload(16, 16, 64, 64))

Runner = Callable[[Workload], float]


def served(client: enginehouse.Client, model: str, name: str, quantization: str | None) -> Runner:
    client.build(model, name, dtype="float32", quantization=quantization, verify=False).wait()
    client.load(name, device="cpu")
    return lambda workload: measure(client, name, workload).output_tokens_per_second


def runners(client: enginehouse.Client, model: str, scratch: Path) -> dict[str, Runner]:
    config = transformers.AutoConfig.from_pretrained(model)
    reference = peers.model_class(config).from_pretrained(model, dtype=torch.float32)
    others = {"transformers": peers.with_transformers(reference)}
    if importlib.util.find_spec("ctranslate2"):
        others["ctranslate2"] = peers.with_ctranslate2(model, "float32", scratch / "float32")
        others["ctranslate2 int8"] = peers.with_ctranslate2(model, "int8", scratch / "int8")
    return {
        "enginehouse": served(client, model, "float32", None),
        "enginehouse int8": served(client, model, "int8", "int8"),
        **{name: partial(peers.rate, generate, config.vocab_size) for name, generate in others.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as scratch, enginehouse.local(Path(scratch, "home")) as client:
            contenders = runners(client, model, Path(scratch))
            for workload in WORKLOADS:
                rounds = [{name: run(workload) for name, run in contenders.items()} for _ in range(arguments.rounds)]
                rates = {name: round(statistics.median(each[name] for each in rounds), 1) for name in contenders}
                print(json.dumps({"model": model, "concurrency": workload.concurrency, **rates}), flush=True)


if __name__ == "__main__":
    main()

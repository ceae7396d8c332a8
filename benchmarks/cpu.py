"""The CPU table of docs/performance.md: Enginehouse through gRPC, beside other programs without a server.

Each figure is the median of interleaved rounds. CTranslate2 needs `pip install ctranslate2`, and llama.cpp needs
`pip install gguf` and its programs on the PATH.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
import transformers

import enginehouse
from benchmarks import llama_cpp, peers
from enginehouse.bench import Workload, measure

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small")
PEERS = ("transformers", "ctranslate2", "llama.cpp")
QUANTIZATIONS = ("none", "int8", "int8-dynamic")
WARMUP_TOKENS = 2
# These take longer than all the others together, and run in the first round only.
SLOW_PEERS = ("transformers", "llama.cpp")

Runner = Callable[[Workload], float]


def served(client: enginehouse.Client, model: str, quantization: str) -> Runner:
    client.build(model, quantization, dtype="float32", quantization=quantization, verify=False).wait()
    client.load(quantization, device="cpu", kv_cache_tokens=8192)
    return lambda workload: measure(client, quantization, workload).output_tokens_per_second


def others(model: str, wanted: list[str], folder: Path) -> Iterator[tuple[str, Runner]]:
    config = transformers.AutoConfig.from_pretrained(model)

    def timed(generate: peers.Generate) -> Runner:
        return partial(peers.rate, generate, config.vocab_size, warmup_len=WARMUP_TOKENS)

    if "transformers" in wanted:
        reference = peers.model_class(config).from_pretrained(model, dtype=torch.float32)
        yield "transformers", timed(peers.with_transformers(reference))
    if "ctranslate2" in wanted:
        for kind in ("float32", "int8"):
            yield f"ctranslate2 {kind}", timed(peers.with_ctranslate2(model, kind, folder / f"ctranslate2-{kind}"))
    if "llama.cpp" in wanted and config.model_type == "llama":
        for kind in ("F32", "Q8_0"):
            if not (path := folder / f"{kind}.gguf").exists():
                llama_cpp.write_gguf(model, kind, path)
            yield f"llama.cpp {kind}", partial(llama_cpp.rate, path)


def medians(contenders: dict[str, Runner], workload: Workload, rounds: int) -> dict[str, float]:
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for index in range(rounds):
        for name, run in contenders.items():
            if index == 0 or not name.startswith(SLOW_PEERS):
                rates[name].append(run(workload))
    return {name: round(statistics.median(each), 1) for name, each in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--quantizations", nargs="*", default=QUANTIZATIONS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64, help="in and out")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for builds and conversions, to use them again")
    arguments = parser.parse_args()
    versions = {name: llama_cpp.version() if name == "llama.cpp" else version(name) for name in arguments.peers}
    print(json.dumps({"threads": torch.get_num_threads(), "torch": torch.__version__, **versions}), flush=True)
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(arguments.keep or scratch, Path(model).name)
            with enginehouse.local(folder / "home") as client:
                contenders = {f"enginehouse {name}": served(client, model, name) for name in arguments.quantizations}
                contenders.update(others(model, arguments.peers, folder))
                for requests, concurrency in ((2, 1), (16, 16)):
                    workload = Workload(requests, concurrency, arguments.tokens, arguments.tokens)
                    figures = medians(contenders, workload, arguments.rounds)
                    print(json.dumps({"model": model, "concurrency": concurrency, **figures}), flush=True)


if __name__ == "__main__":
    main()

"""What a sleeping model holds, how soon it answers, and several that share a device. Prints JSON lines.

python -m benchmarks.sleep [SOURCE] [--models 6] [--seconds 12] [--load JSON] [--runtime JSON]
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

import enginehouse

PROMPT_TOKENS, OUTPUT_TOKENS = 128, 32
WAKES = 3
CALLERS = 4


def report(case: str, **figures: Any) -> None:
    rounded = {name: round(value, 3) if isinstance(value, float) else value for name, value in figures.items()}
    print(json.dumps({"case": case, **rounded}), flush=True)


def used_gigabytes(on_gpu: bool) -> float:
    """Of the first GPU, by all programs; or of the host, by the services."""
    if on_gpu:
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
        return int(subprocess.check_output(query)) * 2**20 / 1e9
    return sum(child.memory_info().rss for child in psutil.Process().children(recursive=True)) / 1e9


def ask(client: enginehouse.Client, name: str, seed: int) -> tuple[float, list[int]]:
    """The seconds to the first token, and all tokens."""
    prompt = random.Random(seed).choices(range(3, 500), k=PROMPT_TOKENS)
    started = time.perf_counter()
    deltas = client.stream(name, prompt, max_tokens=OUTPUT_TOKENS, ignore_eos=True, temperature=0)
    timed = [(time.perf_counter(), token) for delta in deltas for token in delta.token_ids]
    return timed[0][0] - started, [token for _, token in timed]


def one_sleeper(client: enginehouse.Client, name: str, load: dict[str, Any]) -> None:
    on_gpu = load["device"] == "cuda"
    empty, started = used_gigabytes(on_gpu), time.perf_counter()
    client.load(name, "model", **load)
    loaded = time.perf_counter() - started
    seconds, expected = ask(client, name, 0)
    report("awake", load_seconds=loaded, first_token_seconds=seconds, gigabytes=used_gigabytes(on_gpu) - empty)
    for _ in range(WAKES):
        started = time.perf_counter()
        model = client.sleep(name)
        slept, held = time.perf_counter() - started, used_gigabytes(on_gpu) - empty
        report("asleep", place=model.asleep_in, seconds=slept, gigabytes=held, host_gigabytes=model.asleep_bytes / 1e9)
        seconds, tokens = ask(client, name, 0)
        report("woken", first_token_seconds=seconds, same_tokens=tokens == expected)


def random_traffic(client: enginehouse.Client, names: list[str], seconds: float) -> None:
    end, waits, failures = time.monotonic() + seconds, [], []

    def call(seed: int) -> None:
        rng, unvisited = random.Random(seed), names[seed::CALLERS]
        while unvisited or time.monotonic() < end:
            try:
                waits.append(ask(client, unvisited.pop() if unvisited else rng.choice(names), rng.getrandbits(32))[0])
            except enginehouse.Error as error:
                failures.append(str(error))

    with ThreadPoolExecutor(CALLERS) as pool:
        list(pool.map(call, range(CALLERS)))
    report(
        "random traffic",
        answered=len(waits),
        failed=len(failures),
        errors=sorted(set(failures)),
        first_token_median=statistics.median(waits or [0]),
        first_token_most=max(waits, default=0),
        states=[model.asleep_in or model.state for model in client.list_models()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", default="random:llama-3.1-8b")
    parser.add_argument("--models", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=12, help="of random traffic")
    # Three such models are awake at a time, and all six keep their weights in host memory.
    parser.add_argument("--load", type=json.loads, default={"device": "cuda", "memory_fraction": 0.3})
    parser.add_argument("--runtime", type=json.loads, default={"asleep_bytes": 100 * 10**9}, help="its settings")
    arguments = parser.parse_args()
    names, load = [f"model-{index}" for index in range(arguments.models)], {"allow_sleep": True, **arguments.load}
    with tempfile.TemporaryDirectory() as home, enginehouse.local(home, runtime=arguments.runtime) as client:
        client.build(arguments.source, "model", verify=False).wait()
        one_sleeper(client, names[0], load)
        started = time.perf_counter()
        with ThreadPoolExecutor(len(names)) as pool:
            list(pool.map(lambda name: client.load(name, "model", **load), names[1:]))
        # A model's first sleep also pins its host memory.
        for name in names:
            client.sleep(name)
        report("loaded and asleep", models=len(names), seconds=time.perf_counter() - started)
        random_traffic(client, names, arguments.seconds)


if __name__ == "__main__":
    main()

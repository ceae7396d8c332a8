"""Traffic other than greedy requests of even length, through gRPC on Llama 3.1 8B's shape with random weights.

python -m benchmarks.traffic beams 32768 120000

Prints one JSON line for each row as soon as it has it. All rows but `adapters` and `load` share one model in FP8.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import enginehouse
from benchmarks import adapters, arrivals, gpu, options
from benchmarks.gpu import FP8, report
from enginehouse.bench import Report, Workload, measure
from enginehouse.launch import LocalClient

_GREEDY = Workload(512, 512)
_OPTIONS = {name: replace(_GREEDY, options=each) for name, each in options.CASES.items() if each}
_RATES = {
    "beams": Workload(128, 128, options={"beam_width": 4}),
    "5000/500": Workload(128, 128, 5000, 500, warmup=2),
    "20000/2000": Workload(36, 36, 20_000, 2000, warmup=1),
    "1000/1000": gpu.SUITES["fp8-long"].cases["1000/1000"],
    "2048/128": gpu.SUITES["fp8-long"].cases["2048/128"],
}
_PROMPTS = {str(length): Workload(1, 1, length, 1, warmup=0) for length in (32_768, 120_000)}


class Rows:
    def __init__(self, client: LocalClient, tiny: bool) -> None:
        self._client, self._tiny = client, tiny
        self._shape = "tiny-llama" if tiny else "llama-3.1-8b"

    def run(self, names: list[str]) -> None:
        if shared := [name for name in names if name not in _OWN_MODELS]:
            build, load = ({}, {}) if self._tiny else (FP8, {"device": "cuda", "memory_fraction": 0.92})
            self._client.build(f"random:{self._shape}", "model", verify=False, max_beam_width=4, **build).wait()
            self._client.load("model", **load)
            for name in shared:
                report("traffic", name, **self._figures(name))
            self._client.unload("model")
        for name in names:
            if name in _OWN_MODELS:
                _OWN_MODELS[name](self)

    def adapters(self) -> None:
        counts, concurrency = ([2, 4], 4) if self._tiny else ([32, 256], 384)
        arguments = argparse.Namespace(shape=self._shape, adapters=counts, concurrency=concurrency, rounds=1)
        with tempfile.TemporaryDirectory() as folder:
            report("traffic", "adapters", **dict(adapters.run(self._client, arguments, Path(folder))))
        for name in ("plain", "adapted"):
            self._client.unload(name)

    def load(self) -> None:
        if self._tiny:
            self._client.build(f"random:{self._shape}", "stored", verify=False).wait()
            gpu.time_loads(self._client, "stored", "cpu")
        else:
            gpu.run_load(self._client)

    def _figures(self, name: str) -> dict[str, Any]:
        if name in _OPTIONS:
            greedy, rate = self._greedy_rate, self._measure(_OPTIONS[name]).output_tokens_per_second
            return {"output_tokens_per_second": rate, "share_of_greedy": rate / greedy}
        if name in _RATES:
            result = self._measure(_RATES[name])
            return {"output_tokens_per_second": result.output_tokens_per_second, "preemptions": result.preemptions}
        if name in _PROMPTS:
            return {
                "first_long_prompt_seconds": self._first_long_prompt,
                "seconds": self._measure(_PROMPTS[name]).seconds,
            }
        planned = arrivals.mixed_lengths(45)
        if self._tiny:
            planned = [arrivals.Arrival(each.time, 32, 8) for each in planned[:8]]
        return arrivals.measure(self._client, "model", planned)

    @functools.cached_property
    def _greedy_rate(self) -> float:
        # So that no compared run is the server's first, which may be slower.
        self._measure(_GREEDY)
        return self._measure(_GREEDY).output_tokens_per_second

    @functools.cached_property
    def _first_long_prompt(self) -> float:
        """It waits for cuDNN's plans."""
        return self._measure(_PROMPTS["32768"]).seconds

    def _measure(self, workload: Workload) -> Report:
        if self._tiny:
            workload = replace(workload, requests=2, concurrency=2, input_len=32, output_len=8)
        return measure(self._client, "model", workload)


_OWN_MODELS: dict[str, Callable[[Rows], None]] = {"adapters": Rows.adapters, "load": Rows.load}


def main() -> None:
    known = [*_OPTIONS, *_RATES, *_PROMPTS, "arrivals", *_OWN_MODELS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+", choices=[*known, "all"], metavar="ROW", help=f"{', '.join(known)}, or all")
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, enginehouse.local(home) as client:
        Rows(client, arguments.tiny).run(known if "all" in arguments.rows else arguments.rows)


if __name__ == "__main__":
    main()

"""One shape by both implementations in one run, through gRPC on random weights. Prints one JSON line for each case.

python -m benchmarks.implementations [--shape llama-3.1-8b] [--device cuda] [--saturated 2048]
"""

import argparse
import tempfile
import time

import enginehouse
from benchmarks.gpu import ONE_REQUEST, report
from enginehouse.bench import Workload, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--saturated", type=int, default=2048, help="how many requests run at once")
    arguments = parser.parse_args()
    cases = {"one": ONE_REQUEST, "128/128": Workload(arguments.saturated, arguments.saturated)}
    load = {"device": arguments.device} | ({"memory_fraction": 0.92} if arguments.device == "cuda" else {})
    tuned: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as home, enginehouse.local(home) as client:
        for name in ("tuned", "transformers"):
            client.build(f"random:{arguments.shape}", name, implementation=name, verify=False).wait()
            started = time.perf_counter()
            model = client.load(name, **load)
            report(name, "load", seconds=time.perf_counter() - started, unapplied=dict(model.unapplied_options))
            for case, workload in cases.items():
                rate = measure(client, name, workload).output_tokens_per_second
                report(name, case, output_tokens_per_second=rate, share_of_tuned=rate / tuned.setdefault(case, rate))
            client.unload(name)


if __name__ == "__main__":
    main()

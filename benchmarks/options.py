"""What penalties, a JSON schema and log probabilities cost when all requests use them, through gRPC on random weights.

Prints one JSON line for each case, with the median of its rounds as a share of greedy decoding's.
"""

import argparse
import json
import statistics
import tempfile
from typing import Any

import enginehouse
from benchmarks.gpu import FP8, report
from enginehouse.bench import Workload, measure

_RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "n": {"type": "integer"}},
    "required": ["name", "n"],
    "additionalProperties": False,
}
CASES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "temperature": 0.7, "top_k": 20, "top_p": 0.9},
    # So many records that no output is complete, and all have the same length.
    "json": {"json_schema": json.dumps({"type": "array", "items": _RECORD, "minItems": 200}), "ignore_eos": None},
    "logprobs": {"logprobs": 5},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU")
    arguments = parser.parse_args()
    shape, build, load, count = "llama-3.1-8b", FP8, {"device": "cuda", "memory_fraction": 0.92}, 512
    if arguments.tiny:
        shape, build, load, count = "tiny-llama", {}, {}, 8

    with tempfile.TemporaryDirectory() as home, enginehouse.local(home) as client:
        client.build(f"random:{shape}", "model", verify=False, **build).wait()
        client.load("model", **load)
        rates: dict[str, list[float]] = {case: [] for case in CASES}
        client_cpu = {}
        for _ in range(arguments.rounds):
            for case, options in CASES.items():
                result = measure(client, "model", Workload(count, count, options=options))
                rates[case].append(result.output_tokens_per_second)
                client_cpu[case] = result.client_cpu
    for case, each in rates.items():
        share = statistics.median(each) / statistics.median(rates["greedy"])
        report("options", case, share_of_greedy=share, output_tokens_per_second=each, client_cpu=client_cpu[case])


if __name__ == "__main__":
    main()

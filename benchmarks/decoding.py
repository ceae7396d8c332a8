"""What plain greedy requests pay for the other decoding options: the median ratio over interleaved runs.

The baseline has a sampler that knows nothing but argmax.
"""

import argparse
import json
import statistics
import sys
from unittest import mock

import torch

from benchmarks.direct import drive, start
from benchmarks.gpu import FP8
from enginehouse.bench import Workload
from model_executors.native.kernels.transfer import download, upload
from model_executors.native.runner.model_runner import Forward
from model_executors.native.sampling.sampler import Draws, LaunchedDraws, Sampler
from model_executors.native.sampling.scores import DrawScores
from model_executors.protocol import Decoding

WORKLOAD = Workload(requests=512, concurrency=512)
OTHERS = [
    Decoding(max_tokens=WORKLOAD.output_len, **options)
    for options in ({"temperature": 1.0, "top_p": 0.9}, {"repetition_penalty": 1.2}, {"logprobs": 5})
]


def argmax_only(sampler: Sampler, forward: Forward) -> LaunchedDraws:
    runner, device = sampler._runner, forward.hidden.device
    sequences = [sequence for sequence, _ in forward.draws]
    at, rows = upload([[place for _, place in forward.draws], [sequence.row for sequence in sequences]], device)
    logits = runner.model.logits(forward.hidden.index_select(0, at))
    tokens = logits.argmax(1, keepdim=True)
    runner.remember(rows, tokens[:, 0])
    launched = LaunchedDraws([Draws(sequences, download(tokens), DrawScores(logits, [], tokens), {})])
    if device.type == "cuda":
        launched.done = torch.cuda.current_stream().record_event()
    return launched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    executor = start("llama-3.1-8b", json.dumps(FP8), "{}")

    def baseline() -> float:
        with mock.patch.object(Sampler, "launch", argmax_only):
            return drive(executor, WORKLOAD)

    runs = {
        "argmax only": baseline,
        "greedy": lambda: drive(executor, WORKLOAD),
        "greedy beside others": lambda: drive(executor, WORKLOAD, OTHERS),
    }
    drive(executor, WORKLOAD, OTHERS)
    rates: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            rates[name].append(runs[name]())
        print({name: round(each[-1]) for name, each in rates.items()}, file=sys.stderr, flush=True)
    ratios = {
        name: statistics.median(rate / base for rate, base in zip(each, rates["argmax only"], strict=True))
        for name, each in rates.items()
    }
    print(json.dumps({"median_ratio": ratios, "output_tokens_per_second": rates}))


if __name__ == "__main__":
    main()

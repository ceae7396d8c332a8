"""Whether a random model's routers spread tokens over the experts. If they do not, its rates are too high.

python -m benchmarks.routing qwen3-30b-a3b --build '{"quantization": "fp8"}' --case 1024,128,128
"""

import argparse
import json
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.direct import start
from builder_service.sources.random import SHAPES
from model_executors.native.kernels import kernels_for
from model_executors.native.kernels.experts import Router, Routes
from model_executors.protocol import Decoding, Request

# Of the experts that uniform routing would reach. Reading them is most of a step's time.
LEAST_REACHED = 0.9


def measure(shape: str, build: str, load: dict[str, Any], requests: int, input_len: int, output_len: int) -> Any:
    """Of the steps that only decode, in which greedy sequences could come to agree on their tokens."""
    # A graph's replay would pass by the count.
    executor = start(shape, build, json.dumps(load | {"cuda_graphs": False}))
    kernels = kernels_for(torch.device(load["device"]))
    route, loads = kernels.route, []

    def counted(x: Tensor, router: Router, logits: Tensor | None = None) -> Routes:
        routes = route(x, router, logits)
        loads.append((len(x), torch.bincount(routes.experts.flatten(), minlength=router.weight.rows).float()))
        return routes

    vocabulary, decoding = SHAPES[shape]["vocab_size"], Decoding(max_tokens=output_len)
    prompts = np.random.default_rng(0).integers(vocabulary // 20, vocabulary * 19 // 20, (requests, input_len))
    executor.submit([Request(id=index, prompt=ids, decoding=decoding) for index, ids in enumerate(prompts.tolist())])
    begun: set[int] = set()
    ended = 0
    while len(begun) < requests:
        outputs = executor.poll(0)
        begun |= {output.request_id for output in outputs}
        ended += sum(output.final for output in outputs)
    with mock.patch.object(kernels, "route", counted):
        while ended < requests:
            ended += sum(output.final for output in executor.poll(0))
    executor.close()
    if not loads:
        raise SystemExit(f"No step of {shape} was routed: it needs experts, and a few tokens of output.")
    return summary(loads)


def summary(loads: list[tuple[int, Tensor]]) -> dict[str, Any]:
    """`loads` has, for each layer of each step, its number of tokens and how many went to each expert."""
    tokens, counts = torch.tensor([count for count, _ in loads]), torch.stack([load for _, load in loads]).cpu()
    share = counts.mean(1) / tokens
    reached = float((counts > 0).float().mean() / (1 - (1 - share) ** tokens).mean())
    return {
        "experts_reached": reached,
        "busiest_over_mean": float((counts.amax(1) / counts.mean(1)).median()),
        "spread": reached >= LEAST_REACHED,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("--build", default="{}", help="build options, as JSON")
    parser.add_argument("--load", default="{}", help="load options, as JSON")
    parser.add_argument("--case", required=True, help="requests at once,input length,output length")
    arguments = parser.parse_args()
    load = {"device": "cuda" if torch.cuda.is_available() else "cpu"} | json.loads(arguments.load)
    print(json.dumps(measure(arguments.shape, arguments.build, load, *map(int, arguments.case.split(",")))))


if __name__ == "__main__":
    main()

"""A simulation, not a measurement: the real scheduler and cache against a clock that a formula moves.

python -m benchmarks.simulation

The formula is Llama 3.1 8B in FP8 on an H100, fitted to docs/performance.md. Prints one JSON line for each case,
with and without `target_gap_seconds`. Needs no GPU.
"""

import json
import math
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from benchmarks.arrivals import Arrival, mixed_lengths, percentiles
from model_executors.native.cache.cache_map import CacheMap
from model_executors.native.cache.layout import lay_out
from model_executors.native.cache.needs import CacheNeed, earlier_tokens
from model_executors.native.kernels.batch import LONGEST_GRAPH
from model_executors.native.scheduling.job import Job
from model_executors.native.scheduling.pacing import pacer_for
from model_executors.native.scheduling.scheduler import Scheduler, StepLimits
from model_executors.native.scheduling.step import Step
from model_executors.protocol import Decoding, Request
from service_core.options.load import LoadOptions

# What 74 GB hold beside the weights and a step's working memory.
CACHE_TOKENS = 920_000
# Requests at once, and tokens in and out.
SATURATED = [(2048, 128, 128), (448, 1000, 1000), (400, 2048, 128), (128, 5000, 500), (36, 20_000, 2000)]
# What steps take beyond the formula at 45 arrivals a second, if no long context holds up their attention.
MIXED_OVERHEAD = 0.001
# An idle server's first token takes this much longer than its step.
_FRONT_SECONDS = 0.0035
_HOST_SECONDS = 0.001


def step_seconds(step: Step) -> float:
    """Products from the rates of one request and of saturation, decoding's attention from the memory's speed, and a
    prompt's attention from the first token of 32,768."""
    tokens = len(step.decodes) + sum(len(chunk.tokens) for chunk in step.chunks)
    if step.chunks and tokens <= LONGEST_GRAPH:
        tokens += -tokens % (128 if tokens > 1024 else 64)
    products = 0.001 + math.hypot(0.0022, 11.5e-6 * tokens + 1.4e-6 * len(step.decodes))
    cached = sum(sequence.computed for sequence in step.decodes)
    pairs = sum(len(chunk.tokens) * (chunk.start + len(chunk.tokens) / 2) for chunk in step.chunks)
    return products + 22e-9 * cached + 1.6e-9 * pairs


@dataclass
class Outcome:
    # For each request, the time of its arrival and of each token.
    times: list[list[float]] = field(default_factory=list)
    steps: int = 0
    preemptions: int = 0
    most_running: int = 0

    def figures(self) -> dict[str, float]:
        rate = sum(len(own) - 1 for own in self.times) / max(own[-1] for own in self.times)
        counts = {"steps": self.steps, "preemptions": self.preemptions, "most_running": self.most_running}
        return {"output_tokens_per_second": round(rate), **percentiles(self.times), **counts}


def simulate(
    arrivals: Sequence[Arrival], target_gap_seconds: float | None = None, overhead: float = 0, at_once: float = math.inf
) -> Outcome:
    """The executor's loop with overlap. Each step's time is the formula's and `overhead`, give or take 5%.

    Beyond `at_once`, a request is held back until another ends.
    """
    now = device_free = 0.0
    if pacer := pacer_for(LoadOptions(target_gap_seconds=target_gap_seconds), on_gpu=True):
        pacer.clock = lambda: now
    layout = lay_out([CacheNeed(earlier_tokens(), 1, 8, torch.uint8)], 16)
    cache = CacheMap(layout, CACHE_TOKENS // 16, reuse=False)
    scheduler = Scheduler(cache, StepLimits(2048, 8192), lambda job: True, pacer=pacer)
    coming, outcome, rng = deque(arrivals), Outcome(), random.Random(0)
    unread, unread_end, timing = Step(), 0.0, None
    while coming or scheduler.running or scheduler.waiting:
        if not (scheduler.running or scheduler.waiting):
            now = max(now, coming[0].time)
        while coming and coming[0].time <= now and len(scheduler.running) + len(scheduler.waiting) < at_once:
            arrival, number = coming.popleft(), len(outcome.times)
            decoding = Decoding(max_tokens=arrival.output_len)
            scheduler.add(Job(Request(id=number, prompt=[0] * arrival.input_len, decoding=decoding), number, 1))
            outcome.times.append([arrival.time])
        started = max(now, device_free)
        if step := scheduler.schedule():
            now += _HOST_SECONDS
            device_free = max(now, device_free) + (step_seconds(step) + overhead) * rng.uniform(0.95, 1.05)
            outcome.steps += 1
            outcome.most_running = max(outcome.most_running, len(scheduler.running))
        now = max(now, unread_end)
        if pacer:
            if timing:
                pacer.timed(*timing)
            timing = (work, device_free - started) if (work := pacer.work(step)) else None
        for sequence in unread.decodes + [each for chunk in unread.chunks for each, _ in chunk.draws]:
            sequence.unread -= 1
            sequence.tokens.append(0)
            outcome.times[sequence.job.request.id].append(now + _FRONT_SECONDS)
            if len(sequence.tokens) == sequence.job.max_len:
                scheduler.remove(sequence.job)
        unread, unread_end = step, device_free
    outcome.preemptions = scheduler.preemptions
    return outcome


def main() -> None:
    cases = {f"{rate} a second": (mixed_lengths(rate), MIXED_OVERHEAD) for rate in (30, 45, 55)}
    for count, input_len, output_len in SATURATED:
        cases[f"{input_len}/{output_len}"] = [Arrival(0, input_len, output_len)] * count, 0
    for case, (arrivals, overhead) in cases.items():
        for target in (0, None):
            figures = simulate(arrivals, target, overhead).figures()
            print(json.dumps({"suite": "simulation", "case": case, "paced": target != 0, **figures}), flush=True)


if __name__ == "__main__":
    main()

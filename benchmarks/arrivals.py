"""The tail of the latency when requests of mixed lengths arrive at random, through gRPC on random weights.

python -m benchmarks.arrivals [--rate 45] [--also 0]

Prints one JSON line with the default `target_gap_seconds`, and one for each of --also.
"""

import argparse
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import enginehouse
from benchmarks.gpu import FP8, report
from enginehouse.encoding import encode_request


class Arrival(NamedTuple):
    time: float
    input_len: int
    output_len: int


def mixed_lengths(rate: int, seconds: int = 12, seed: int = 7) -> list[Arrival]:
    """Log-normal lengths: about 800 in and 200 out on average, with a tail of long prompts."""
    rng, count = np.random.default_rng(seed), rate * seconds
    times = np.cumsum(rng.exponential(1 / rate, count))
    inputs = np.clip(rng.lognormal(6.2, 1.0, count), 8, 16000).astype(int)
    outputs = np.clip(rng.lognormal(5.1, 0.7, count), 8, 800).astype(int)
    return list(map(Arrival, times.tolist(), inputs.tolist(), outputs.tolist()))


def percentiles(times: Sequence[Sequence[float]]) -> dict[str, float]:
    """`times` has each request's arrival, and then its tokens'."""
    firsts, gaps = [own[1] - own[0] for own in times], np.concatenate([np.diff(own[1:]) for own in times])
    named = {"first_token": 1000 * np.array(firsts), "gap": 1000 * gaps}
    return {f"{name}_ms_p{q}": round(float(np.percentile(named[name], q)), 1) for name in named for q in (50, 99)}


def measure(client: enginehouse.Client, name: str, arrivals: Sequence[Arrival]) -> dict[str, float]:
    """A first token's time counts from when its request was due. Tokens that come together are one gap."""
    rng, vocab_size = np.random.default_rng(), client.get_model(name).vocab_size
    requests = [
        encode_request(name, prompt.tolist(), temperature=0, ignore_eos=True, max_tokens=arrival.output_len)
        for arrival in arrivals
        for prompt in [rng.integers(vocab_size // 20, vocab_size * 19 // 20, arrival.input_len)]
    ]
    # For each request, the time of its arrival and of each message with tokens. A session numbers them from 0.
    started, unfinished = time.perf_counter(), len(arrivals)
    times = [[started + arrival.time] for arrival in arrivals]
    with client.session() as session:

        def submit() -> None:
            for request, own in zip(requests, times, strict=True):
                time.sleep(max(0, own[0] - time.perf_counter()))
                session.submit_message(request)

        threading.Thread(target=submit, daemon=True).start()
        while unfinished:
            deltas, now = session.read_messages(), time.perf_counter()
            for delta in deltas:
                if delta.summary.HasField("error"):
                    raise enginehouse.Error.from_message(delta.summary.error)
                if delta.token_ids:
                    times[delta.request_id].append(now)
                unfinished -= delta.HasField("summary")
    rate = sum(arrival.output_len for arrival in arrivals) / (now - started)
    return {"output_tokens_per_second": round(rate), **percentiles(times)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rate", type=int, default=45, help="requests a second")
    parser.add_argument("--also", type=float, nargs="*", default=[], metavar="SECONDS", help="0 is no target")
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU")
    arguments = parser.parse_args()
    shape, build, arrivals = "llama-3.1-8b", FP8, mixed_lengths(arguments.rate)
    load: dict[str, Any] = {"device": "cuda", "memory_fraction": 0.92}
    if arguments.tiny:
        shape, build, load = "tiny-llama", {}, {}
        arrivals = [Arrival(each.time, min(each.input_len, 200), min(each.output_len, 16)) for each in arrivals[:20]]

    with tempfile.TemporaryDirectory() as home, enginehouse.local(home) as client:
        client.build(f"random:{shape}", "model", verify=False, **build).wait()
        for target in [None, *arguments.also]:
            client.load("model", target_gap_seconds=target, **load)
            measure(client, "model", arrivals[: len(arrivals) // 12])
            report(
                "arrivals",
                f"{arguments.rate} a second",
                target_gap_seconds=target,
                **measure(client, "model", arrivals),
            )
            client.unload("model")


if __name__ == "__main__":
    main()

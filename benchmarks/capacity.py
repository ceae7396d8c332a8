"""How many long sequences a model runs at once, as a client sees it. Prints one JSON line.

python -m benchmarks.capacity [SOURCE] [--tokens 8192] [--load JSON]

It uses only the public client, so it also measures an earlier release.
"""

import argparse
import json
import random
import tempfile
import time

import enginehouse

# A request must outlast the prompts of all that fit beside it, and each of those takes a step or two.
OUTPUT_TOKENS = 128


def most_at_once(client: enginehouse.Client, name: str, requests: int, tokens: int) -> int:
    """Counts the requests that are between their first token and their last. Their prompts share nothing."""
    vocabulary = range(3, client.get_model(name).vocab_size)
    most = 0
    streaming: set[int] = set()
    with client.session() as session:
        for seed in range(requests):
            prompt = random.Random(seed).choices(vocabulary, k=tokens - OUTPUT_TOKENS)
            session.submit(name, prompt, max_tokens=OUTPUT_TOKENS, ignore_eos=True, temperature=0)
        while len(session):
            deltas = session.read_messages()
            streaming |= {delta.request_id for delta in deltas if delta.token_ids}
            for delta in deltas:
                if delta.HasField("summary"):
                    if delta.summary.HasField("error"):
                        raise enginehouse.Error.from_message(delta.summary.error)
                    streaming.discard(delta.request_id)
            most = max(most, len(streaming))
    return most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", default="random:gemma-2-9b")
    parser.add_argument("--tokens", type=int, default=8192, help="of each sequence, prompt and output together")
    parser.add_argument("--requests", type=int, default=48, help="more than fit")
    parser.add_argument("--load", type=json.loads, default={"device": "cuda", "memory_fraction": 0.92})
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, enginehouse.local(home) as client:
        client.build(arguments.source, "model", verify=False).wait()
        client.load("model", **arguments.load)
        started = time.perf_counter()
        most = most_at_once(client, "model", arguments.requests, arguments.tokens)
        seconds, stats = time.perf_counter() - started, client.get_model("model").stats
    figures = {
        "at_once": most,
        # Unless this is 0, `at_once` may count a request that had given up its pages.
        "preemptions": stats.preemptions,
        "cache_tokens": stats.total_pages * stats.page_size,
        "peak_memory_bytes": stats.peak_memory_bytes,
        "seconds": round(seconds, 2),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()

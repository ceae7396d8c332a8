"""How much sooner a long prefix comes back from the host tier than it is computed, through gRPC on random weights.

python -m benchmarks.host_tier [--fp8]

Times are to the first token, as the client sees it. Prints one JSON line for each case.
"""

import argparse
import statistics
import tempfile
import time

import numpy as np

import enginehouse
from benchmarks.gpu import FP8, report

# The device holds two and a half of them, so in rotation each has been evicted by its next turn.
_PROMPTS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fp8", action="store_true", help="weights and cache; the default is bf16")
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU")
    arguments = parser.parse_args()
    shape, device, tokens, host_bytes = "llama-3.1-8b", "cuda", 16_000, 16 << 30
    if arguments.tiny:
        shape, device, tokens, host_bytes = "tiny-llama", "cpu", 160, 16 << 20

    with tempfile.TemporaryDirectory() as home, enginehouse.local(home) as client:
        client.build(f"random:{shape}", "model", verify=False, **FP8 if arguments.fp8 else {}).wait()
        model = client.load("model", device=device, kv_cache_tokens=tokens * 5 // 2, kv_host_bytes=host_bytes)
        rng, ids = np.random.default_rng(0), (model.vocab_size // 20, model.vocab_size * 19 // 20)
        prefixes = rng.integers(*ids, (_PROMPTS, tokens)).tolist()

        def first_token(case: str, prefixes: list[list[int]]) -> float:
            before, seconds, cached = client.get_model("model").stats, [], []
            for prefix in prefixes:
                prompt, started = prefix + rng.integers(*ids, 8).tolist(), time.perf_counter()
                cached.append(client.generate("model", prompt, max_tokens=1, temperature=0).summary.cached_tokens)
                seconds.append(time.perf_counter() - started)
            restored = (client.get_model("model").stats.restored_pages - before.restored_pages) * before.page_size
            report("host tier", case, seconds=seconds, cached_tokens=cached, restored_tokens=restored)
            return statistics.median(seconds)

        computed = first_token("computed", prefixes)
        from_host = first_token("from the host", prefixes * 2)
        first_token("from the device", prefixes[-1:] * 3)
        report("host tier", "computed / from the host", ratio=computed / from_host)


if __name__ == "__main__":
    main()

"""Times one layer's attention for the last chunk of a long prompt: the tile kernel alone, and with cuDNN.

    python -m benchmarks.long_attention

Llama 3.1 8B's heads, with an FP8 cache. A setting's first call includes compiling, and cuDNN's plans.
"""

import time
from unittest.mock import patch

import torch
from triton.testing import do_bench

from benchmarks.gpu import report
from model_executors.native.kernels.batch import Batch, TokenRun
from model_executors.native.kernels.protocol import TILE_SIZE, Heads, Pages
from model_executors.native.kernels.triton import dispatch, long_attention
from model_executors.native.kernels.weight import FP8

CHUNK, PAGE_SIZE, HEADS = 8192, 16, Heads(32, 8, 128, 128**-0.5)
SETTINGS = {
    "as shipped": {"LEAST_PAST": long_attention.LEAST_PAST},
    "without cuDNN": {"LEAST_PAST": 2**31},
    "more queries": {"QUERY_BLOCK": 4096},
    "more keys": {"KEY_BLOCKS": (32768, 8192)},
}


def run(past: int) -> None:
    count, ints = (past + CHUNK) // PAGE_SIZE, {"dtype": torch.int32, "device": "cuda"}
    data = torch.randn(2 * HEADS.keys, count, PAGE_SIZE, HEADS.size, device="cuda").to(FP8)
    pages = Pages(data, torch.randperm(count, **ints).expand(2, -1).contiguous())
    rows, positions = torch.ones(CHUNK, **ints), torch.arange(past, past + CHUNK, **ints)
    tiles = torch.tensor([(first, TILE_SIZE) for first in range(0, CHUNK, TILE_SIZE)], **ints)
    batch = Batch(rows, positions, rows, rows, rows[:0], tiles, runs=(TokenRun(0, CHUNK, 1, past),))
    qkv = torch.randn(CHUNK, (HEADS.queries + 2 * HEADS.keys) * HEADS.size, dtype=torch.bfloat16, device="cuda")
    operations = 4 * CHUNK * (past + CHUNK / 2) * HEADS.queries * HEADS.size

    def attend() -> None:
        dispatch.attention(batch, PAGE_SIZE, qkv.dtype).causal(qkv, HEADS, pages)

    for name, settings in SETTINGS.items():
        with patch.multiple(long_attention, **settings):
            started = time.perf_counter()
            attend()
            torch.cuda.synchronize()
            if long_attention.cudnn_failed:
                raise SystemExit(f"cuDNN failed in the setting {name!r}.")
            first, ms = time.perf_counter() - started, do_bench(attend, warmup=1, rep=50)
        report(f"past of {past}", name, first_call_seconds=first, ms=ms, tflops=operations / ms / 1e9)


if __name__ == "__main__":
    for length in (8192, 24_576, 114_688):
        run(length)

"""Times the LoRA kernels alone, in a CUDA graph: rank 16 on q, k, v and o of 32 layers of the 8B shape.

    python -m benchmarks.lora_kernels [--sweep]

Prints the milliseconds that they add to one step. `--sweep` also changes one launch setting at a time.
"""

import sys
from unittest.mock import patch

import numpy as np
import torch
from triton.testing import do_bench_cudagraph

from model_executors.native.kernels import lora
from model_executors.native.kernels.triton import lora as lora_triton

LAYERS, SLOTS, RANK, HIDDEN = 32, 256, 16, 4096
PROJECTIONS = {0: (4096, 1024, 1024), 3: (4096,)}
# Tokens, adapters, and how many tokens in a row have the same adapter.
BATCHES = [(1, 1, 1), (64, 32, 1), (384, 32, 1), (384, 256, 1), (1024, 32, 1), (1024, 256, 1), (8192, 64, 128)]
SWEEP = {
    "SHRINK_BLOCK": (128, 512),
    "SHRINK_WARPS": (1, 4),
    "SHRINK_STAGES": (2, 4),
    "EXPAND_BLOCK": (128, 512),
    "EXPAND_WARPS": (2, 8),
    "MAX_SPLITS": (4,),
    "WANTED_PROGRAMS": (256, 768, 4096),
    "MAX_SPREAD": (1,),
    "EXPAND_STEPS": (1, 2),
    "STREAMING_TILES": (16, 256),
}


def make_bank() -> lora.LoraBank:
    index, cursor = [], 0
    for outputs in [width for widths in PROJECTIONS.values() for width in widths] * LAYERS:
        index.append((RANK, cursor, cursor + RANK * HIDDEN, -1))
        cursor += RANK * (HIDDEN + outputs)
    values = torch.empty(SLOTS, cursor, dtype=torch.bfloat16, device="cuda").normal_(std=0.01)
    return lora.LoraBank(values, torch.tensor(index, dtype=torch.int32, device="cuda").repeat(SLOTS, 1, 1), RANK, 8)


def step_ms(bank: lora.LoraBank, tokens: int, adapters: int, run: int) -> float:
    words = np.empty(lora.plan_size(tokens, SLOTS), np.int32)
    lora.write_plan(np.arange(tokens, dtype=np.int32) // run % adapters, words)
    plan = lora.Plan(torch.from_numpy(words).cuda(), tokens)
    x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")
    outputs = {row: x.new_zeros(tokens, sum(widths)) for row, widths in PROJECTIONS.items()}

    def step() -> None:
        for layer in range(LAYERS):
            for row, widths in PROJECTIONS.items():
                lora_triton.add_lora(x, outputs[row], None, bank, plan, 4 * layer + row, widths)

    return do_bench_cudagraph(step, rep=10, return_mode="median")


def report(bank: lora.LoraBank, label: str) -> None:
    print(f"{label:22}" + "".join(f"{step_ms(bank, *batch):10.2f}" for batch in BATCHES), flush=True)


def main() -> None:
    bank = make_bank()
    print(f"{'tokens/adapters':22}" + "".join(f"{f'{tokens}/{adapters}':>10}" for tokens, adapters, _ in BATCHES))
    report(bank, "as shipped")
    if "--sweep" in sys.argv:
        for name, values in SWEEP.items():
            for value in values:
                with patch.object(lora_triton, name, value):
                    report(bank, f"{name}={value}")
        with patch.object(lora_triton, "overlap", lambda device: {"OVERLAP": False}):
            report(bank, "no overlapped launch")


if __name__ == "__main__":
    main()

"""Random adapters in a bank, with their effect worked out token by token in float64."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from model_executors.native.kernels import lora

ROW = 2


@dataclass
class Case:
    x: torch.Tensor
    y: torch.Tensor
    bias: torch.Tensor | None
    bank: lora.LoraBank
    plan: lora.Plan
    widths: tuple
    expected: torch.Tensor

    def run(self, add):
        y = self.y.clone()
        add(self.x, y, self.bias, self.bank, self.plan, ROW, self.widths)
        return y


def random_case(token_slots, inputs, widths, ranks, *, dora=(), bias=False, dtype=torch.float32, device="cpu"):
    """`ranks[slot][part]`. Unused memory is NaN, so that a read out of bounds shows."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, scale=1.0):
        return (torch.randn(*shape, generator=generator) * scale).to(dtype)

    max_rank = max(map(max, ranks))
    values = torch.full((len(ranks), sum((max_rank + 1) * (inputs + w) for w in widths)), math.nan, dtype=dtype)
    index = torch.zeros(len(ranks), ROW + len(widths), lora.INDEX_FIELDS, dtype=torch.int32)
    x, y, shift = draw(len(token_slots), inputs), draw(len(token_slots), sum(widths)), draw(sum(widths)) * bias
    expected = y.to(torch.float64, copy=True)
    for slot, slot_ranks in enumerate(ranks):
        tokens, cursor = torch.tensor(token_slots) == slot, 0
        parts = zip(slot_ranks, expected.split(widths, 1), shift.double().split(widths), strict=True)
        for part, (rank, out, offset) in enumerate(parts):
            if not rank:
                continue
            down, up = draw(rank, inputs, scale=inputs**-0.5), draw(rank, len(offset), scale=rank**-0.5)
            gain = 1 + draw(len(offset), scale=0.2)
            gain_at = cursor + down.numel() + up.numel()
            index[slot, ROW + part] = torch.tensor(
                [rank, cursor, cursor + down.numel(), gain_at if slot in dora else -1]
            )
            values[slot, cursor : gain_at + len(gain)] = torch.cat([down.flatten(), up.flatten(), gain])
            cursor = gain_at + len(gain)
            out[tokens] += x[tokens].double() @ down.double().t() @ up.double()
            if slot in dora:
                out[tokens] = (out[tokens] - offset) * gain.double() + offset
    words = np.empty(lora.plan_size(len(token_slots), len(ranks)), np.int32)
    lora.write_plan(np.array(token_slots, np.int32), words)
    bank = lora.LoraBank(values.to(device), index.to(device), max_rank, math.gcd(8, inputs, *widths))
    plan = lora.Plan(torch.from_numpy(words).to(device))
    return Case(x.to(device), y.to(device), shift.to(device) if bias else None, bank, plan, widths, expected)


MIXED = [2, -1, 0, 3, 0, 1, -1, 2] + [1] * 21
CASES = {
    "qkv": {
        "token_slots": MIXED,
        "inputs": 64,
        "widths": (64, 32, 32),
        "ranks": [(4, 4, 4), (16, 0, 3), (0, 0, 0), (33, 1, 17)],
    },
    "dora": {"token_slots": MIXED, "inputs": 48, "widths": (40, 40), "ranks": [(8, 2)] * 4, "dora": (1, 3)},
    "dora-with-bias": {
        "token_slots": MIXED,
        "inputs": 48,
        "widths": (72,),
        "ranks": [(5,)] * 4,
        "dora": (0, 1),
        "bias": True,
    },
    "odd-widths": {
        "token_slots": [1, 0, 1],
        "inputs": 37,
        "widths": (21, 7, 7),
        "ranks": [(3, 2, 1), (1, 5, 0)],
        "dora": (0,),
    },
    "split-inputs": {"token_slots": [0, -1, 0], "inputs": 1160, "widths": (264, 272, 272), "ranks": [(8, 8, 8)]},
    "no-adapter": {"token_slots": [-1, -1], "inputs": 64, "widths": (64,), "ranks": [(4,)]},
}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}


def check(case, add):
    tolerance = TOLERANCES[case.y.dtype]
    torch.testing.assert_close(case.run(add).cpu().double(), case.expected, atol=tolerance, rtol=tolerance)

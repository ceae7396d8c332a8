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
    plan = lora.Plan(torch.from_numpy(words).to(device), len(token_slots))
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


def expert_case(token_slots, experts, top_k, by_pair, dtype=torch.float32, device="cpu"):
    """Two modules, with a matrix for each expert. `by_pair`: `x` has a row for each pair."""
    torch.manual_seed(0)
    inputs, width, ranks, tokens = 40, 24, [(3, 17), (2, 0), (5, 5)], len(token_slots)
    chosen = torch.rand(tokens, experts).argsort()[:, :top_k].int()
    x, y = torch.randn(tokens * (top_k if by_pair else 1), inputs).to(dtype), torch.randn(tokens * top_k, 2 * width)
    values = torch.full((len(ranks), 20 * experts * (inputs + width)), math.nan, dtype=dtype)
    index = torch.zeros(len(ranks), ROW + 2, lora.INDEX_FIELDS, dtype=torch.int32)
    y = y.to(dtype)
    expected, rows = y.double(), x.double().repeat_interleave(len(y) // len(x), 0)
    for slot, slot_ranks in enumerate(ranks):
        pairs, cursor = torch.tensor(token_slots).repeat_interleave(top_k) == slot, 0
        for part, (rank, out) in enumerate(zip(slot_ranks, expected.chunk(2, 1), strict=True)):
            down, up = ((torch.randn(rank, experts, size) / 5).to(dtype) for size in (inputs, width))
            index[slot, ROW + part] = torch.tensor([rank, cursor, cursor + down.numel(), -1])
            values[slot, cursor : (cursor := cursor + down.numel() + up.numel())] = torch.cat(
                [down.ravel(), up.ravel()]
            )
            own = chosen.flatten()[pairs]
            out[pairs] += torch.einsum("pi,rpi,rpo->po", rows[pairs], down[:, own].double(), up[:, own].double())
    words = np.empty(lora.plan_size(tokens, len(ranks)), np.int32)
    lora.write_plan(np.array(token_slots, np.int32), words)
    plan = lora.Plan(torch.from_numpy(words).to(device), tokens).by_expert(chosen.to(device), experts, len(ranks))
    bank = lora.LoraBank(values.to(device), index.to(device), 17, 8)
    return Case(x.to(device), y.to(device), None, bank, plan, (width, width), expected)


EXPERT_CASES = {
    "sorted": {"token_slots": [2, -1, 0] + [1] * 30, "experts": 3, "top_k": 2, "by_pair": False},
    "few": {"token_slots": [0, -1, 2], "experts": 24, "top_k": 2, "by_pair": True},
}

"""LoRA, one slot's tokens at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from model_executors.native.kernels.lora import LoraBank, Plan


def add_lora(
    x: Tensor, y: Tensor, bias: Tensor | None, bank: LoraBank, plan: Plan, row: int, widths: Sequence[int]
) -> None:
    outputs = y.split(list(widths), dim=1)
    biases = None if bias is None else bias.split(list(widths))
    for group, tokens in plan.groups:
        slot, expert = divmod(group, plan.experts)
        values, inputs = bank.values[slot], x[tokens // (len(y) // len(x))]
        for part, (rank, down, up, gain) in enumerate(bank.index[slot, row : row + len(widths)].tolist()):
            if not rank:
                continue
            width = widths[part]
            a, b = (
                values[start : start + rank * plan.experts * size].view(rank, -1, size)[:, expert]
                for start, size in ((down, x.shape[1]), (up, width))
            )
            adapted = torch.addmm(outputs[part][tokens], (inputs @ a.t()).to(y.dtype), b.to(y.dtype))
            if gain >= 0:
                shift = 0.0 if biases is None else biases[part].float()
                adapted = ((adapted.float() - shift) * values[gain : gain + width] + shift).to(y.dtype)
            outputs[part][tokens] = adapted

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
    for slot, tokens in plan.groups:
        values, inputs = bank.values[slot], x[tokens]
        for part, (rank, down, up, gain) in enumerate(bank.index[slot, row : row + len(widths)].tolist()):
            if not rank:
                continue
            width = widths[part]
            hidden = inputs @ values[down : down + rank * x.shape[1]].view(rank, -1).t()
            adapted = torch.addmm(outputs[part][tokens], hidden, values[up : up + rank * width].view(rank, -1))
            if gain >= 0:
                shift = 0.0 if biases is None else biases[part].float()
                adapted = ((adapted.float() - shift) * values[gain : gain + width] + shift).to(y.dtype)
            outputs[part][tokens] = adapted

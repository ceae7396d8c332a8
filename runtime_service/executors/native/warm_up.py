"""Runs each kind of step once on padding, so that no request waits for a kernel to compile or a graph's capture."""

import numpy as np
import torch

from runtime_service.executors.native.inputs import Inputs, Shape
from runtime_service.executors.native.kernels.draw import draw
from runtime_service.executors.native.runner import Runner
from runtime_service.executors.native.scheduling.job import NO_LORA
from runtime_service.executors.native.sizing import Sizes


def warm_up(runner: Runner, sizes: Sizes) -> None:
    model, rows, tokens = runner.model, sizes.limits.max_batch_size, sizes.step_tokens
    tiles = -(-tokens // model.tile_size)
    shapes = [Shape(tokens, 0, tiles), Shape(tokens, rows, tiles), Shape(1, 1, 0)]
    nothing = np.zeros(0, dtype=np.int32)
    for lora_slots in [None, np.array([NO_LORA], dtype=np.int32)][: 1 + bool(sizes.limits.max_lora_rank)]:
        padding = Inputs(nothing, nothing, nothing, 0, [], [], lora_slots)
        for shape in (runner.graphs.shapes if runner.graphs else []) + shapes:
            runner.decode(padding, shape)
        if model.spec.encoder is not None:
            for length in {tokens, min(tokens, model.tile_size), min(tokens, 8)}:
                runner.encode(padding, Shape(length, 0, -(-length // model.tile_size)))

    for count in (1, 2, 16, 32):
        logits = model.logits(torch.zeros(count, model.hidden_size, dtype=model.dtype, device=model.device))
    for each in (logits, logits.float()):
        draw(each)
        draw(each, each.new_zeros(len(each), 4, dtype=torch.float32), each.new_zeros(len(each), dtype=torch.int64))
    torch.cuda.synchronize(model.device)

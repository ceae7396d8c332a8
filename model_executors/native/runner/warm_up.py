"""Runs each kind of step once on padding, so that no request waits for a kernel to compile or a graph's capture."""

import numpy as np
import torch

from model_executors.native.cache.budget import HEAD_ROWS
from model_executors.native.cache.sizing import Sizes
from model_executors.native.runner.inputs import Inputs, Shape
from model_executors.native.runner.model_runner import Runner
from model_executors.native.sampling.warm_up import warm_up_sampling
from model_executors.native.scheduling.job import NO_LORA


def warm_up(runner: Runner, sizes: Sizes) -> None:
    model, graphs, tokens = runner.model, runner.graphs, sizes.step_tokens
    longest = Shape(tokens, 0, -(-tokens // model.tile_size))
    # Drafts and short chunks count as decodes too.
    decoder_shapes = [longest, longest._replace(decodes=tokens), Shape(1, 1, 0)]
    nothing = np.zeros(0, dtype=np.int32)
    for lora_slots in [None, np.array([NO_LORA], dtype=np.int32)][: 1 + bool(sizes.limits.max_lora_rank)]:
        padding = Inputs(nothing, nothing, nothing, 0, [], [], lora_slots)
        for shape in (graphs.decoder_shapes if graphs else []) + decoder_shapes:
            if shape.tiles or not model.spec.decoder.pooler:
                runner.decode(padding, shape)
        if model.spec.encoder is not None:
            for shape in [*(reversed(graphs.encoder_shapes) if graphs else []), longest]:
                runner.encode(padding, shape)

    if model.spec.decoder.pooler:
        return
    # The most rows first. Later logits then reuse that memory, where a growing batch would leave a block of each size.
    for count in (min(sizes.limits.max_batch_size, HEAD_ROWS), 1, 2, 16, 32):
        logits = model.logits(torch.zeros(count, model.hidden_size, dtype=model.dtype, device=model.device))
    warm_up_sampling(logits)
    if sizes.limits.max_beam_width > 1:
        runner.move_beams(torch.zeros(3, 1, dtype=torch.int64, device=model.device), 0)
    torch.cuda.synchronize(model.device)

"""Context logits and prompt log probabilities, chunk by chunk."""

from collections.abc import Iterator

import torch
from torch import Tensor

from model_executors.logit_files import write_logits
from model_executors.native.model import Transformer
from model_executors.native.sampling.scores import Logprobs
from model_executors.native.scheduling.step import Chunk
from model_executors.protocol import Details

_ROWS_AT_ONCE = 256


def score_prompt(model: Transformer, chunk: Chunk, hidden: Tensor) -> Iterator[Details]:
    """Score what the chunk, whose states begin `hidden`, adds to the prompt. This waits for the device."""
    job = chunk.sequence.job
    end = min(chunk.start + len(chunk.tokens), job.prompt_len)
    # After a preemption, the beginning has been sent already.
    for first in range(max(chunk.start, job.scored_prompt_len), end, _ROWS_AT_ONCE):
        job.scored_prompt_len = last = min(first + _ROWS_AT_ONCE, end)
        logits = model.logits(hidden[first - chunk.start : last - chunk.start])
        details = Details()
        following = chunk.sequence.tokens[first + 1 : min(last + 1, job.prompt_len)].tolist()
        if (top := job.decoding.prompt_logprobs) is not None and following:
            logprobs = Logprobs(logits[: len(following)], torch.tensor(following, device=model.device)[:, None], top)
            if logits.is_cuda:
                torch.cuda.current_stream().synchronize()
            details.prompt_logprobs = [logprobs.entry(row, 0, token, top) for row, token in enumerate(following)]
        if job.decoding.context_logits:
            details.context_logits = write_logits(logits.float().cpu().numpy())
        yield details

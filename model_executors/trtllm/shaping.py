"""The options that TensorRT-LLM lacks or gets wrong, applied in its callback between a step and its sampling."""

import contextlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from model_executors.processors import LogitsProcessor
from model_executors.protocol import Request
from model_executors.trtllm.guiding import Follower
from model_executors.trtllm.penalties import Penalties
from service_core.errors import FailedPrecondition
from service_core.failure import Failure

PROCESSOR_NAME = "enginehouse"
# Beam search needs more candidates than a forced token leaves. The exponential of a lower logit would be 0 in float32.
_UNLIKELY = -80.0


class Shape:
    """One sequence's rules. They run on the library's thread, which only ever sets `failure` for ours to read."""

    def __init__(self, request: Request, processors: Mapping[str, LogitsProcessor], guide: Follower | None) -> None:
        self._request = request
        self._processors = {name: processors[name] for name in request.decoding.logits_processors}
        self.guide = guide
        self._penalties = Penalties(request)
        self._start = len(request.prompt) + (request.prompt_table.count if request.prompt_table else 0)
        self.failure: Failure | None = None

    def apply(self, logits: Tensor, beams: Sequence[Sequence[int]]) -> None:
        """`logits` is `[beams, vocabulary]`. Only a single beam's tokens are its true history."""
        decoding = self._request.decoding
        step = max(map(len, beams)) - self._start
        if decoding.beam_width == 1:
            self._penalties.apply(logits[0], beams[0])
            if step < decoding.min_tokens:
                logits[:, list(decoding.end_ids)] = -torch.inf
        forced = decoding.forced_first_id if step == 0 else None
        if step == decoding.max_tokens - 1 and decoding.forced_last_id is not None:
            forced = decoding.forced_last_id
        if forced is not None:
            logits.fill_(_UNLIKELY if decoding.beam_width > 1 else -torch.inf)
            logits[:, list(decoding.end_ids)] = -torch.inf
            logits[:, forced] = 0
        if self._processors:
            self._run_processors(logits[0], beams[0][self._start :])
        if self.guide:
            self.guide.restrict(logits[0], step, beams[0][-1])

    def _run_processors(self, logits: Tensor, generated: Sequence[int]) -> None:
        row = logits.float()
        for name in self._request.decoding.logits_processors:
            try:
                self._processors[name](self._request.prompt, generated, row)
            except Exception as error:
                raise FailedPrecondition(
                    "LOGITS_PROCESSOR_FAILED", f"The logits processor {name!r} failed: {error!r}"
                ) from error
        logits.copy_(row)


class Shaper:
    """The callback. An exception that left it would fail every request of the batch."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self.shapes: dict[int, Shape] = {}

    def __call__(self, _id: int, logits: Tensor, beams: list[list[int]], stream: int, key: int) -> None:
        shape = self.shapes.get(key)
        if shape is None or shape.failure:
            return
        on_stream = torch.cuda.stream(torch.cuda.ExternalStream(stream, logits.device)) if logits.is_cuda else None
        try:
            with on_stream or contextlib.nullcontext():
                # With tensor parallelism the vocabulary is padded.
                shape.apply(logits.view(-1, logits.shape[-1])[:, : self._vocab_size], beams)
        except Exception as error:
            shape.failure = Failure.of(error)

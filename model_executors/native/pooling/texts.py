"""A pooled request has many texts. Each is scheduled as a request of its own, and they are answered together."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from model_executors.commands import Command, Outcome
from model_executors.protocol import Details, Executor, FinishReason, Output, Pooling, Request, Stats
from model_formats.spec.stack import StackSpec
from service_core.errors import FailedPrecondition, InvalidArgument
from service_core.failure import Failure
from service_core.options.build import Limits
from service_core.options.load import LoadOptions

_FIELDS = frozenset({"pooling", "lora", "tenant", "priority", "deadline_seconds", "cache_salt"})
# An encoder has no decoding sequences that a long step would hold up.
_ENCODER_STEP_TOKENS = {True: 16384, False: 512}
# torch's `normalize` has the same.
_LEAST_NORM = 1e-12
_NOT_FINITE = FailedPrecondition(
    "NON_FINITE_LOGITS",
    "The output is NaN or infinite. If the model is float16 it has overflowed: build it as bfloat16.",
)
_NO_TEXTS = InvalidArgument("TASK_UNSUPPORTED", "This model pools texts, and generates none.")


def pooled_options(
    spec: StackSpec, limits: Limits, options: LoadOptions, on_gpu: bool
) -> tuple[LoadOptions, dict[str, str]]:
    """The load options as they can be applied, and why any that was given is not."""
    assert spec.pooler
    changes: dict[str, tuple[object, str]] = {"prompt_lookup_tokens": (0, "the model generates nothing")}
    if not spec.causal or spec.pooler.modes != ("lasttoken",):
        changes["prefix_reuse"] = False, "the result depends on the states of the whole text"
    if not spec.causal:
        if options.attention_window:
            raise InvalidArgument("INVALID_LOAD_OPTIONS", "attention_window needs a decoder; this is an encoder.")
        whole = "an encoder reads a whole text in one step"
        tokens = options.max_num_tokens or limits.max_num_tokens or _ENCODER_STEP_TOKENS[on_gpu]
        changes |= {"chunked_prefill": (False, whole), "max_num_tokens": (max(tokens, limits.max_input_len), whole)}
        changes["kv_cache_tokens"] = limits.tokens_per_block or 1, "an encoder has no cache"
    unapplied = {name: why for name, (value, why) in changes.items() if getattr(options, name) not in (None, 0, value)}
    return replace(options, **{name: value for name, (value, _) in changes.items()}), unapplied


@dataclass(slots=True)
class _Gathering:
    request_id: int
    pooling: Pooling
    # Of its texts, in order.
    ids: range
    rows: list[bytes]
    unfinished: int
    ending: FinishReason = "end"
    details: Details = field(default_factory=Details)


class TextsExecutor:
    """Around an executor whose model has a pooler."""

    def __init__(self, executor: Executor, spec: StackSpec, limits: Limits, unapplied: dict[str, str]) -> None:
        self._executor, self._spec = executor, spec
        own = executor.capabilities
        self.capabilities = replace(
            own,
            # A text needs no position for an output.
            limits=replace(own.limits, max_input_len=min(limits.max_input_len, own.limits.max_seq_len)),
            fields=own.fields & _FIELDS,
            unapplied_options=own.unapplied_options | unapplied,
        )
        self._next_id = 0
        self._requests: dict[int, _Gathering] = {}
        self._texts: dict[int, _Gathering] = {}
        self._refused: list[Output] = []

    def submit(self, requests: Sequence[Request]) -> None:
        self._executor.submit([text for request in requests for text in self._split(request)])

    def cancel(self, request_id: int, index: int | None = None) -> None:
        if gathering := self._requests.get(request_id):
            self._abandon(gathering, "cancelled")

    def poll(self, timeout: float) -> list[Output]:
        outputs, self._refused = self._refused, []
        for output in self._executor.poll(timeout):
            gathering = self._texts.pop(output.request_id)
            self._take(gathering, output)
            # Only once every text has ended may the caller let go of the adapter's file.
            if not gathering.unfinished:
                outputs.append(self._answer(self._requests.pop(gathering.request_id)))
        return outputs

    def perform(self, command: Command) -> Outcome:
        return self._executor.perform(command)

    def stats(self) -> Stats:
        return self._executor.stats()

    def close(self) -> None:
        self._executor.close()

    def _split(self, request: Request) -> list[Request]:
        if not (pooling := request.pooling) or not pooling.lengths:
            self._refused.append(Output(request.id, 0, [], None, True, Details(failure=Failure.of(_NO_TEXTS))))
            return []
        count = len(pooling.lengths)
        ids, self._next_id = range(self._next_id, self._next_id + count), self._next_id + count
        self._requests[request.id] = gathering = _Gathering(request.id, pooling, ids, [b""] * count, count)
        self._texts |= dict.fromkeys(ids, gathering)
        one, texts = Pooling(skipped=pooling.skipped), []
        bounds = itertools.pairwise(itertools.accumulate(pooling.lengths, initial=0))
        for own_id, (start, end), second in zip(ids, bounds, pooling.second_starts or pooling.lengths, strict=True):
            prompt = request.prompt[start:end]
            prompt[second:] = [token + self._spec.vocab_size for token in prompt[second:]]
            texts.append(replace(request, id=own_id, prompt=prompt, pooling=one))
        return texts

    def _take(self, gathering: _Gathering, output: Output) -> None:
        details, total = output.details or Details(), gathering.details
        gathering.unfinished -= 1
        total.cached_tokens += details.cached_tokens
        total.start_time = total.start_time or details.start_time
        total.failure = total.failure or details.failure
        if details.pooled is None:
            self._abandon(gathering, output.finish_reason or "cancelled")
        else:
            gathering.rows[output.request_id - gathering.ids.start] = details.pooled

    def _abandon(self, gathering: _Gathering, reason: FinishReason) -> None:
        if gathering.ending == "end":
            gathering.ending = reason
            for text_id in reversed(gathering.ids):
                self._executor.cancel(text_id)

    def _answer(self, gathering: _Gathering) -> Output:
        details, pooling = gathering.details, gathering.pooling
        if gathering.ending == "end":
            values = np.frombuffer(b"".join(gathering.rows), np.float32).reshape(len(gathering.rows), -1)
            if np.isfinite(values).all():
                details.pooled = _finished(values, pooling).tobytes()
            else:
                details.failure = Failure.of(_NOT_FINITE)
        return Output(gathering.request_id, 0, [], None if details.failure else gathering.ending, True, details)


def _finished(values: NDArray[np.float32], pooling: Pooling) -> NDArray[np.float32]:
    values = values[:, : pooling.dimensions]
    if pooling.normalize:
        values = values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), _LEAST_NORM)
    # In this form no logit overflows.
    return np.exp(-np.logaddexp(0, -values)).astype(np.float32) if pooling.sigmoid else values

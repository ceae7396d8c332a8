"""Turns one sequence's outputs into deltas: text, stop strings, log probabilities and logits."""

from model_executors.protocol import Details, FinishReason, Output
from model_formats.text.tokenizer import Tokenizer
from runtime_service.requests.options import Options
from runtime_service.requests.outbox import Outbox
from runtime_service.requests.outputs import Delta, Extras, Logits
from runtime_service.text.detokenizer import Detokenizer, open_detokenizer
from runtime_service.text.stop_strings import StopStrings

# Rough sizes in memory.
DELTA_BYTES = 300
_TOKEN_BYTES = 50
_LOGPROB_BYTES = 250
_ALTERNATIVE_BYTES = 80
# Logits wait on disk, where there is this many times as much room.
_DISK_FACTOR = 256


def output_detokenizer(tokenizer: Tokenizer, options: Options) -> Detokenizer:
    detokenizer = open_detokenizer(tokenizer, options.skip_special_tokens)
    if options.json_schema or options.regex or options.choices:  # the guide has counted that space
        detokenizer.keep_first_space()
    return detokenizer


class Sequence:
    """Without an outbox, everything gathers in one delta."""

    def __init__(
        self, request_id: int, index: int, detokenizer: Detokenizer, stops: tuple[str, ...], outbox: Outbox | None
    ) -> None:
        self.delta = Delta(request_id, index, [])
        self.finish_reason: FinishReason | None = None
        self.tokens = 0
        self.held_bytes = DELTA_BYTES
        self._detokenizer = detokenizer
        self._stops = StopStrings(stops) if stops else None
        self._outbox = outbox
        self._batch_number = -1
        self._logprob_sum = 0.0

    def extend(self, output: Output) -> None:
        token_ids = output.token_ids
        if self._stops:
            token_ids, text = self._read_until_stop(token_ids, self._stops)
        elif len(token_ids) == 1:
            text = self._detokenizer.add(token_ids[0])
        else:
            text = "".join(map(self._detokenizer.add, token_ids))
        delta = self.open_delta()
        delta.token_ids += token_ids
        delta.text += text
        self.tokens += len(token_ids)
        size = _TOKEN_BYTES * len(token_ids)
        if output.details:
            size += self._add_details(delta, output.details, len(token_ids))
        if self._stops and self._stops.found:
            self.finish_reason = delta.finish_reason = "stop"
        elif output.finish_reason:
            self.finish(output.finish_reason)
        if self._outbox:
            self._outbox.charge(size)
        else:
            self.held_bytes += size

    def finish(self, reason: FinishReason) -> None:
        text = self._detokenizer.flush()
        if self._stops:
            text = self._stops.add(text) + self._stops.flush()
            reason = "stop" if self._stops.found else reason
        delta = self.open_delta()
        delta.text += text
        self.finish_reason = delta.finish_reason = reason

    def open_delta(self) -> Delta:
        """The delta that has not been sent yet, or else a new one."""
        outbox = self._outbox
        if outbox and self._batch_number != outbox.batch_number:
            self.delta = Delta(self.delta.request_id, self.delta.index, [])
            self._batch_number = outbox.batch_number
            outbox.put(self.delta)
        return self.delta

    def _read_until_stop(self, token_ids: list[int], stops: StopStrings) -> tuple[list[int], str]:
        text = ""
        for count, token_id in enumerate(token_ids, 1):
            text += stops.add(self._detokenizer.add(token_id))
            if stops.found:
                return token_ids[:count], text
        return token_ids, text

    def _add_details(self, delta: Delta, details: Details, kept: int) -> int:
        extras = delta.extras = delta.extras or Extras()
        logprobs = details.logprobs[:kept]
        extras.logprobs += logprobs
        extras.prompt_logprobs += details.prompt_logprobs
        extras.cumulative_logprob, extras.score = details.cumulative_logprob, details.score
        self._logprob_sum += sum(entry.logprob for entry in logprobs)
        if logprobs and self._stops and self._stops.found:
            extras.cumulative_logprob = self._logprob_sum
        entries = (*logprobs, *details.prompt_logprobs)
        size = sum(_LOGPROB_BYTES + _ALTERNATIVE_BYTES * len(entry.top_ids) for entry in entries)
        for files, path, rows in (
            (extras.generation_logits, details.generation_logits, kept),
            (extras.context_logits, details.context_logits, None),
        ):
            if path:
                files.append(Logits(path, rows))
                size += files[-1].size // _DISK_FACTOR
        return size

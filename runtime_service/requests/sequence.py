"""Turns one sequence's outputs into deltas: text, stop strings, log probabilities and logits."""

from model_executors.protocol import Details, FinishReason, Output
from model_formats.text.dialects.form import ReplyForm
from runtime_service.chat.templating import continues_text
from runtime_service.models.instance import ModelInstance
from runtime_service.requests.costs import DELTA_BYTES, DISK_FACTOR, TOKEN_BYTES, AnswerLimit, logprob_bytes
from runtime_service.requests.inputs import Request
from runtime_service.requests.options import guides
from runtime_service.requests.outbox import Outbox
from runtime_service.requests.outputs import Delta, Ending, Extras, Logits
from runtime_service.text.reading import Reading
from runtime_service.text.stop_strings import StopStrings


def reading_of(instance: ModelInstance, request: Request, form: ReplyForm | None = None) -> Reading:
    """The first space stays in a text that continues its prompt, and under a guide, which has counted it."""
    joins = request.joins_prompt or (request.chat is not None and continues_text(request.chat))
    continues = joins and not instance.spec.decoder.cross_attention
    keep_first_space = continues or bool(guides(request.options))
    return Reading(instance.tokenizer, request.options.skip_special_tokens, keep_first_space, form=form)


class Sequence:
    """Without an outbox, everything gathers in one delta."""

    def __init__(
        self, request_id: int, index: int, reading: Reading, outbox: Outbox | None, limit: AnswerLimit | None
    ) -> None:
        self.delta = Delta(request_id, index, [])
        self.finish_reason: Ending | None = None
        self.tokens = 0
        self.held_bytes = DELTA_BYTES
        self._reading = reading
        self.reply = reading.reply_reader()
        self._detokenizer = self.reply or reading.detokenizer()
        self._stops = StopStrings(reading.stops) if reading.stops else None
        self._limit = limit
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
        size, on_disk = TOKEN_BYTES * len(token_ids), 0
        if output.details:
            in_memory, on_disk = self._add_details(delta, output.details, len(token_ids))
            size += in_memory
        if self._limit:
            self._limit.add(size, on_disk)
        size += on_disk // DISK_FACTOR
        if self._stops and self._stops.found:
            self.finish_reason = delta.finish_reason = "stop"
            delta.stop_string = self._reading.as_given(self._stops.match)
        elif output.finish_reason:
            self.finish(output.finish_reason)
        if self.reply and (self._outbox or self.finish_reason):
            self.reply.hand_over(delta)
        if self._outbox:
            self._outbox.charge(size)
        else:
            self.held_bytes += size

    def finish(self, reason: FinishReason) -> None:
        if self.reply:
            self.reply.cut_off = reason != "end"
        delta, text = self.open_delta(), self._detokenizer.flush()
        if self._stops:
            text = self._reading.unmarked(self._stops.add(text) + self._stops.flush())
            reason = "stop" if self._stops.found else reason
            delta.stop_string = self._reading.as_given(self._stops.match)
        delta.text += text
        self.finish_reason = delta.finish_reason = reason
        if self.reply:
            self.reply.hand_over(delta)
            if reason == "end" and self.reply.ends_in_calls:
                self.finish_reason = delta.finish_reason = "tool_calls"

    def open_delta(self) -> Delta:
        """The delta that has not been sent yet, or else a new one."""
        outbox = self._outbox
        if outbox and self._batch_number != outbox.batch_number:
            self.delta = Delta(self.delta.request_id, self.delta.index, [])
            self._batch_number = outbox.batch_number
            outbox.put(self.delta)
        return self.delta

    def _read_until_stop(self, token_ids: list[int], stops: StopStrings) -> tuple[list[int], str]:
        text, marks = "", self._reading.marks
        for count, token_id in enumerate(token_ids, 1):
            text += stops.add(marks.get(token_id) or self._detokenizer.add(token_id))
            if stops.found:
                # What the detokenizer still holds came before a marked token.
                token_ids, text = token_ids[:count], text + (self._detokenizer.flush() if token_id in marks else "")
                break
        return token_ids, self._reading.unmarked(text) if marks else text

    def _add_details(self, delta: Delta, details: Details, kept: int) -> tuple[int, int]:
        """Returns the bytes that they take in memory and on disk."""
        extras = delta.extras = delta.extras or Extras()
        logprobs = details.logprobs[:kept]
        extras.logprobs += logprobs
        extras.prompt_logprobs += details.prompt_logprobs
        extras.cumulative_logprob, extras.score = details.cumulative_logprob, details.score
        extras.pooled = details.pooled
        in_memory, on_disk = len(details.pooled or b""), 0
        for entry in logprobs:
            self._logprob_sum += entry.logprob
            in_memory += logprob_bytes(len(entry.top_ids))
        if logprobs and self._stops and self._stops.found:
            extras.cumulative_logprob = self._logprob_sum
        for entry in details.prompt_logprobs:
            in_memory += logprob_bytes(len(entry.top_ids))
        for files, path, rows in (
            (extras.generation_logits, details.generation_logits, kept),
            (extras.context_logits, details.context_logits, None),
        ):
            if path:
                files.append(Logits(path, rows))
                on_disk += files[-1].size
        return in_memory, on_disk

"""TensorRT-LLM's results as our outputs."""

from typing import Any

import torch
from torch import Tensor

from model_executors.automaton import START, Automaton
from model_executors.logit_files import write_logits
from model_executors.protocol import Decoding, Details, FinishReason, Logprob, Output, Request
from model_executors.trtllm.guiding import Follower
from model_executors.trtllm.pieces import Piece

_FINISH_REASONS: dict[str, FinishReason] = {
    "END_ID": "end",
    "STOP_WORDS": "stop",
    "LENGTH": "length",
    "TIMED_OUT": "deadline",
    "CANCELLED": "cancelled",
}


class Stream:
    """One sampled or greedy sequence. Tokens that may begin a stop sequence wait here, with what belongs to them."""

    def __init__(self, request: Request, index: int, vocab_size: int, guide: Follower | None) -> None:
        self._request = request
        self._guide = guide
        self._index = index
        self._vocab_size = vocab_size
        decoding = request.decoding
        self._stops = Automaton(decoding.stop_sequences) if decoding.stop_sequences else None
        self._stop_state = START
        self._detailed = decoding.logprobs is not None or decoding.generation_logits
        # All that the library has given, in all pieces.
        self.received: list[int] = []
        self._logprob_sum = 0.0
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []
        self._logits: list[Tensor] = []
        self._context_due = index == 0 and (decoding.context_logits or decoding.prompt_logprobs is not None)

    def take(self, result: Any, piece: Piece) -> list[Output]:
        tokens = result.output_token_ids[0]
        if self._detailed and tokens:
            self._note_scores(result, tokens, len(self.received) - len(piece.earlier))
        self.received += tokens
        reason = self._extend(tokens)
        if reason is None and result.is_sequence_final:
            reason = self._reason(result, piece)
        output = self._release(len(self._tokens) - (0 if reason else self._undecided()), reason)
        if self._context_due and result.context_logits is not None:
            # Every streamed result repeats them.
            self._context_due = False
            output.details = _with_context(output.details, result, self._request, self._vocab_size)
        return [output] if output.token_ids or reason or output.details else []

    def end(self, reason: FinishReason) -> list[Output]:
        return [self._release(len(self._tokens), reason)]

    def _reason(self, result: Any, piece: Piece) -> FinishReason | None:
        """None if only the piece has ended."""
        decoding, count = self._request.decoding, len(self.received)
        reason = _FINISH_REASONS.get(result.finish_reasons[0].name, "length")
        if reason == "length" and count == len(piece.earlier) + piece.max_tokens < decoding.max_tokens:
            return None
        return "length" if reason == "end" and _was_forced(decoding, count) else reason

    def _note_scores(self, result: Any, tokens: list[int], start: int) -> None:
        decoding = self._request.decoding
        if (logits := result.generation_logits) is None:
            # Each result repeats the log probabilities of all of its piece so far.
            values = result.log_probs[0][start : start + len(tokens)]
            self._logprobs += [Logprob(token, value, [], []) for token, value in zip(tokens, values, strict=True)]
            return
        rows = logits[: len(tokens), 0, : self._vocab_size].float()
        if decoding.logprobs is not None:
            self._logprobs += _logprobs(rows, tokens, decoding.logprobs)
        if decoding.generation_logits:
            self._logits += rows

    def _extend(self, tokens: list[int]) -> FinishReason | None:
        """Add tokens up to the first ending, which the library leaves in its output and we leave out."""
        stops, other_ends = self._stops, self._request.decoding.end_ids[1:]
        for count, token in enumerate(tokens, len(self.received) - len(tokens) + 1):
            if token in other_ends:
                return "end"
            self._tokens.append(token)
            if stops:
                self._stop_state = stops.step(self._stop_state, token)
                if length := stops.matched[self._stop_state]:
                    del self._tokens[-length:]
                    return "stop"
            if self._guide and self._guide.is_complete(count, token):
                return "end"
        return None

    def _undecided(self) -> int:
        return self._stops.depth[self._stop_state] if self._stops else 0

    def _release(self, count: int, reason: FinishReason | None) -> Output:
        output = Output(self._request.id, self._index, self._tokens[:count], reason)
        if self._detailed and (count or reason):
            output.details = details = Details(logprobs=self._logprobs[:count])
            self._logprob_sum += sum(entry.logprob for entry in details.logprobs)
            if reason and self._request.decoding.logprobs is not None:
                details.cumulative_logprob = self._logprob_sum
            if count and self._logits:
                details.generation_logits = write_logits(torch.stack(self._logits[:count]).numpy())
        del self._tokens[:count], self._logprobs[:count], self._logits[:count]
        return output


class Beams:
    """A beam search, which answers once, with its best beams in order."""

    def __init__(self, request: Request, vocab_size: int) -> None:
        self._request = request
        self._vocab_size = vocab_size

    def take(self, result: Any, piece: Piece) -> list[Output]:
        decoding = self._request.decoding
        outputs = [self._beam(result, index) for index in range(decoding.n)]
        if decoding.context_logits or decoding.prompt_logprobs is not None:
            outputs[0].details = _with_context(outputs[0].details, result, self._request, self._vocab_size)
        return outputs

    def end(self, reason: FinishReason) -> list[Output]:
        """The library gives nothing of a search that is cut short."""
        return [Output(self._request.id, index, [], reason) for index in range(self._request.decoding.n)]

    def _beam(self, result: Any, index: int) -> Output:
        decoding = self._request.decoding
        tokens, total = result.output_token_ids[index], result.cum_log_probs[index]
        while tokens and tokens[-1] in decoding.end_ids:
            tokens = tokens[:-1]
        if len(tokens) > decoding.max_tokens:
            # Wide searches can run past the limit. The score is then that of the longer beam.
            return Output(self._request.id, index, tokens[: decoding.max_tokens], "length", details=Details())
        # Its finish reasons stay in the order of the last step's beams, not of the ranked ones.
        ended = len(tokens) < decoding.max_tokens
        details = Details(cumulative_logprob=total, score=total / (len(tokens) + ended) ** decoding.length_penalty)
        chosen = ended and not _was_forced(decoding, len(tokens))
        return Output(self._request.id, index, tokens, "end" if chosen else "length", details=details)


def _was_forced(decoding: Decoding, length: int) -> bool:
    """An end token that the limit forced is no sign that the model had finished."""
    return decoding.forced_last_id is not None and length + 1 == decoding.max_tokens


def _logprobs(logits: Tensor, tokens: list[int], top: int) -> list[Logprob]:
    """A row at a time, since a long prompt's logits take gigabytes."""
    entries = []
    for row, token in zip(logits, tokens, strict=True):
        logprobs = row.log_softmax(0)
        best = logprobs.topk(top)
        entries.append(Logprob(token, float(logprobs[token]), best.indices.tolist(), best.values.tolist()))
    return entries


def _with_context(details: Details | None, result: Any, request: Request, vocab_size: int) -> Details:
    details = details or Details()
    rows = result.context_logits[-len(request.prompt) :, :vocab_size].float()
    if request.decoding.context_logits:
        details.context_logits = write_logits(rows.numpy())
    if request.decoding.prompt_logprobs is not None:
        details.prompt_logprobs = _logprobs(rows[:-1], request.prompt[1:], request.decoding.prompt_logprobs)
    return details

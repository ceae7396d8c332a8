"""One active request: its steps and its results."""

import torch

from tensorrt_llm._double.decoding import BeamSearch, Sampler, adjusted
from tensorrt_llm._double.surface import CLASSES, check, made


class Sequence:
    def __init__(self, request_id, request, logits_of, config, padding):
        """`logits_of(tokens, every_position)` runs the model."""
        self.id, self.request = request_id, request
        self.done = False
        self.width = request.sampling_config.beam_width
        # The tokens of the prompt that no step has read, and the steps that have drawn for it.
        self.unread, self.steps = len(request.input_token_ids), 0
        self._logits_of, self._padding = logits_of, padding
        processors = config.logits_post_processor_config
        name = request.logits_post_processor_name
        self._processor = name and processors.processor_map[name]
        self._sampler = Sampler(request.sampling_config, config.normalize_log_probs)
        self._search = BeamSearch(request) if request.sampling_config.beam_width > 1 else None
        self._tokens, self._logprobs, self._rows = [], [], []
        self._context = None
        self._sent = 0

    def step(self, batch):
        """A result, or None if there is nothing to send."""
        request, prompt = self.request, self.request.input_token_ids
        self.steps += 1
        if request.output_config.return_context_logits and self._context is None:
            self._context = self._padded(self._logits_of(prompt, True))
        histories = [prompt + tokens for tokens, _ in self._search.beams] if self._search else [prompt + self._tokens]
        raw = self._padded(torch.cat([self._logits_of(tokens, False) for tokens in histories]))
        self._rows.append(raw[0].clone())
        if self._processor:
            self._processor(self.id, raw[None], histories, 0, request.client_id)
        vocab_size = raw.shape[1] - self._padding
        logits = [
            adjusted(row[:vocab_size], tokens, len(tokens) - len(prompt), request, batch)
            for row, tokens in zip(raw, histories, strict=True)
        ]
        if self._search:
            return self._beams(len(batch)) if self._search.step(torch.stack(logits)) else None
        return self._sample(logits[0])

    def finish(self, reason):
        self.done = reason != "NOT_FINISHED"
        request = self.request
        if not (self.done or request.streaming):
            return None
        start, self._sent = self._sent, len(self._tokens)
        with_prompt = not (request.streaming or request.output_config.exclude_input_from_output)
        tokens = request.input_token_ids * with_prompt + self._tokens[start:]
        rows = None
        if request.output_config.return_generation_logits and self._rows:
            rows = torch.stack(self._rows)[start : self._sent].unsqueeze(1 if request.streaming else 0)
        return self._result([tokens], [list(self._logprobs)], [sum(self._logprobs)], reason, rows)

    def _sample(self, logits):
        token, logprob = self._sampler.draw(logits)
        if token == self.request.end_id:
            return self.finish("END_ID")
        self._tokens.append(token)
        self._logprobs.append(logprob)
        everything = self.request.input_token_ids + self._tokens
        if any(everything[-len(words) :] == words for words in self.request.stop_words or ()):
            return self.finish("STOP_WORDS")
        return self.finish("LENGTH" if len(self._tokens) == self.request.max_tokens else "NOT_FINISHED")

    def _beams(self, batch_size):
        self.done = True
        beams = self._search.ranked()
        check(not self.request.streaming, "the double does not stream beams")
        prompt = [] if self.request.output_config.exclude_input_from_output else self.request.input_token_ids
        return self._result(
            [prompt + tokens for tokens, _ in beams],
            # In a batch they are gathered with the wrong stride.
            [values[: len(tokens)][:: 1 if batch_size == 1 else -1] for tokens, values in beams],
            [sum(values) for _, values in beams],
            # The real reasons belong to the last step's beams, so they say nothing about these.
            "LENGTH",
        )

    def _result(self, tokens, logprobs, totals, reason, rows=None):
        scored = self.request.output_config.return_log_probs
        return made(
            "Result",
            output_token_ids=tokens,
            log_probs=logprobs if scored else None,
            cum_log_probs=totals if scored else None,
            context_logits=self._context,
            generation_logits=rows,
            finish_reasons=[CLASSES["FinishReason"][reason]] * len(tokens),
            sequence_index=0,
            is_sequence_final=self.done,
            is_final=self.done,
        )

    def _padded(self, logits):
        return torch.nn.functional.pad(logits, (0, self._padding))

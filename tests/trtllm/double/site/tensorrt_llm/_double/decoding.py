"""How the library turns logits into tokens, in its own order and with its own surprises."""

import torch

from tensorrt_llm._double.surface import check


def adjusted(logits, tokens, generated, request, batch):
    """`tokens` holds the prompt too, and `batch` every request of the step."""
    config = request.sampling_config
    penalties = (config.repetition_penalty, config.presence_penalty, config.frequency_penalty)
    check(penalties == (None, None, None), "token counts are kept by place in the batch, and pass between requests")
    check(request.embedding_bias is None, "a beam search gets the bias of the first slot besides its own")
    logits = logits.log_softmax(0) if config.beam_width > 1 else logits / (config.temperature or 1)
    # Unset means 1, and a batch that has only ones skips the masking.
    masking = any(other.sampling_config.min_tokens not in (None, 1) for other in batch)
    if masking and request.end_id is not None and generated < (1 if config.min_tokens is None else config.min_tokens):
        logits[request.end_id] = -torch.inf
    size = config.no_repeat_ngram_size or len(tokens) + 1
    ngrams = [tokens[start : start + size] for start in range(len(tokens) - size + 1)]
    for words in (request.bad_words or []) + ngrams:
        if tokens[len(tokens) - len(words) + 1 :] == words[:-1]:
            logits[words[-1]] = -torch.inf
    return logits


class Sampler:
    def __init__(self, config, normalize):
        self._config, self._normalize = config, normalize
        self._generator = torch.Generator().manual_seed(config.seed or 0)
        self._top_k = min(config.top_k or 0, 1024)
        if (not self._top_k and config.top_p is None) or (config.temperature == 0 and config.top_k is not None):
            self._top_k = 1
        self._top_p = config.top_p or 1.0

    def draw(self, logits):
        config = self._config
        probabilities = logits.softmax(0)
        probabilities[probabilities < (config.min_p or 0) * probabilities.max()] = 0
        ordered, order = (probabilities / probabilities.sum()).sort(descending=True, stable=True)
        ordered = ordered[: self._top_k or None]
        point = torch.rand((), generator=self._generator) * self._top_p * ordered.sum()
        place = min(int(torch.searchsorted(ordered.cumsum(0), point)), len(ordered) - 1)
        token = int(order[place])
        if not self._top_k:
            decayed = max(self._top_p * (config.top_p_decay or 1), config.top_p_min or 1e-6)
            self._top_p = config.top_p if token == config.top_p_reset_ids else decayed
        return token, float((ordered[place] / (ordered.sum() if self._normalize else 1)).log())


class BeamSearch:
    """A beam is its tokens and their log probabilities; a finished one has its end token's too."""

    def __init__(self, request):
        self._request, self._config = request, request.sampling_config
        self.beams = [([], [])]
        self._finished = []

    def step(self, logprobs):
        """Returns whether the search is over."""
        width = self._config.beam_width
        check(self._config.early_stopping in (None, 0, 1), "a late end token would leave beams unwritten")
        totals = logprobs + torch.tensor([sum(values) for _, values in self.beams])[:, None]
        best, places = totals.flatten().topk(2 * width)
        parents, self.beams = self.beams, []
        for rank, place in enumerate(places.tolist()):
            parent, token = divmod(place, logprobs.shape[1])
            tokens, values = parents[parent][0], [*parents[parent][1], float(logprobs[parent, token])]
            if token != self._request.end_id:
                self.beams.append(([*tokens, token], values))
            elif rank < width:
                self._finished = sorted([*self._finished, (tokens, values)], key=self._score, reverse=True)[:width]
            if len(self.beams) == width:
                break
        length = len(self.beams[0][0])
        if len(self._finished) == width and self._cannot_improve(float(best[0]), length):
            return True
        if length == self._request.max_tokens:
            self._finished += self.beams
        return length == self._request.max_tokens

    def ranked(self):
        count = self._config.num_return_sequences or self._config.beam_width
        return sorted(self._finished, key=self._score, reverse=True)[:count]

    def _score(self, beam):
        return sum(beam[1]) / len(beam[1]) ** (self._config.length_penalty or 0)

    def _cannot_improve(self, best, length):
        if self._config.early_stopping in (None, 1):
            return True
        return self._score(self._finished[-1]) >= best / length ** (self._config.length_penalty or 0)

"""The checks that the library's small classes make as they are constructed."""

from tensorrt_llm._double.surface import Record, check, made

_SAMPLING_RANGES = {
    **dict.fromkeys(("top_k", "temperature", "min_tokens", "length_penalty", "early_stopping"), lambda x: x >= 0),
    **dict.fromkeys(("no_repeat_ngram_size", "top_p_reset_ids", "seed", "prompt_ignore_length"), lambda x: x >= 0),
    **dict.fromkeys(("top_p", "top_p_decay"), lambda x: 0 < x <= 1),
    **dict.fromkeys(("min_p", "top_p_min"), lambda x: 0 <= x <= 1),
    **dict.fromkeys(("repetition_penalty", "num_return_sequences", "beam_width"), lambda x: x > 0),
}


class SamplingConfig(Record):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        for name, allowed in _SAMPLING_RANGES.items():
            check(arguments[name] is None or allowed(arguments[name]), f"{name} is out of range")
        check(self.beam_width == 1 or (self.num_return_sequences or 1) <= self.beam_width, "numReturnSequences")


class Request(Record):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        check(self.input_token_ids, "!mInputTokenIds.empty()")
        check(self.max_tokens > 0, "mMaxNewTokens > 0")
        check(0 <= self.priority <= 1, "Priority must be in [0, 1]")
        check(self.embedding_bias is None or self.embedding_bias.ndim == 1, "embedding bias must be 1-D")
        check(not self.guided_decoding_params or self.sampling_config.beam_width == 1, "guided beam search")


class KvCacheConfig(Record):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        for fraction in (self.free_gpu_memory_fraction, self.cross_kv_cache_fraction):
            check(fraction is None or 0 < fraction < 1, "a fraction must be between 0 and 1, exclusive")


class LoraConfig(Record):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        check((self.weights is None) == (self.config is None), "Request for LoRA inference must have both tensors")
        if self.weights is not None:
            check(self.weights.ndim == self.config.ndim == 2, "Expected LoRA tensors to have 2 dimensions")
            check(str(self.config.dtype) == "torch.int32" and len(self.weights) == len(self.config), "LoRA config")


class Response:
    def __init__(self, request_id, client_id, result=None, error_msg=None):
        self.request_id, self.client_id, self._result, self._error = request_id, client_id, result, error_msg

    def has_error(self):
        return self._error is not None

    @property
    def result(self):
        check(not self.has_error(), "Cannot get the result for a response with an error")
        return self._result

    @property
    def error_msg(self):
        check(self.has_error(), "Cannot get the error message for a response without error")
        return self._error


class DecodingMode(Record):
    pass


for _name in ("Auto", "TopKTopP", "BeamSearch", "Medusa", "Lookahead", "Eagle"):
    setattr(DecodingMode, _name, staticmethod(lambda name=_name: made("DecodingMode", name=name)))

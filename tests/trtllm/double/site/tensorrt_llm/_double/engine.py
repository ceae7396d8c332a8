"""What the library checks as it loads an engine and admits a request, and what it lets slip."""

import functools
import math
import os
from collections import Counter
from pathlib import Path

import torch

from tensorrt_llm._double.adapters import LoraCache
from tensorrt_llm._double.oracle import open_oracle
from tensorrt_llm._double.scheduler import CROSS, Scheduler
from tensorrt_llm._double.surface import check

_WORKING_BYTES = 2 << 30
_RECURRENT = ("MambaForCausalLM", "RecurrentGemmaForCausalLM")


class Engine:
    def __init__(self, folders, configs, settings):
        self._folders, self._configs = folders, configs
        decoder = configs.get("") or configs["decoder"]
        self._model, self._build, self._settings = decoder["pretrained_config"], decoder["build_config"], settings
        self._plugins, self._encoder = self._build["plugin_config"], configs.get("encoder")
        cache = settings.kv_cache_config
        self.max_batch_size = settings.max_batch_size or self._build["max_batch_size"]
        self.padding = -self._model["vocab_size"] % self._model["mapping"]["world_size"]
        self._length = self._build["max_seq_len"]
        self._windows = cache.max_attention_window or [self._length]
        self._reuse = cache.enable_block_reuse and self._plugins["use_paged_context_fmha"]
        # Like reuse, it is switched off with only a warning.
        self._chunked = settings.enable_chunked_context and self._plugins["use_paged_context_fmha"]
        # What the cached blocks were computed from, by the key that finds them.
        self._blocks = {}
        self._check_settings()
        self.scheduler = self._make_scheduler(cache)
        self.loras = LoraCache(decoder, settings.peft_cache_config)

    @functools.cached_property
    def _oracle(self):
        """Opened by the first request, so that a test can load the sizes of a large model without its weights."""
        return open_oracle(self._folders, self._configs, self._windows)

    def close(self):
        if "_oracle" in vars(self):
            self._oracle.close()

    def admit(self, request, active):
        """Raises what fails the request alone. The function that it returns raises what fails the batch."""
        config, output = request.sampling_config, request.output_config
        prompt, table = request.input_token_ids, request.prompt_tuning_config
        check(len(prompt) <= self._longest_prompt(), f"Prompt length ({len(prompt)}) exceeds maximum input length")
        request.max_tokens = min(request.max_tokens, self._length - len(prompt))
        check(config.no_repeat_ngram_size != 0 and config.top_p_min != 0, "Incorrect sampling config")
        check(self._build["gather_context_logits"] or not output.return_context_logits, "need gather_context_logits")
        check(
            self._settings.gather_generation_logits or not output.return_generation_logits, "gather_generation_logits"
        )
        rows, source = table and table.embedding_table, request.encoder_input_token_ids
        if table and self._reuse:
            check(len(table.input_token_extra_ids or ()) == len(prompt), "Input token extra ids must be provided")
            rows = self._blocks.setdefault(tuple(filter(None, table.input_token_extra_ids)), rows)
        if source and self._settings.kv_cache_config.enable_block_reuse:
            source = self._blocks.setdefault(tuple(prompt), source)
        lora = self.loras.admit(request, active)
        return lambda tokens, every_position: self._forward(request, tokens, every_position, source, rows, lora)

    def _forward(self, request, tokens, every_position, source, rows, lora):
        vocab_size, width = self._model["vocab_size"], request.sampling_config.beam_width
        check(width <= self._settings.max_beam_width, "Requested beam width is larger than configured max")
        check(width == 1 or len(tokens) <= min(self._windows), "detachBlock does not support beamWidth > 1")
        speculative = self._build["speculative_decoding_mode"] != 1
        check(not (speculative and request.output_config.return_generation_logits), "Only external draft tokens")
        if self._encoder:
            check(0 < len(source or ()) <= self._encoder["build_config"]["max_input_len"], "encoder input shape")
        virtual = [token - vocab_size for token in tokens if token >= vocab_size]
        check(min(tokens) >= 0 and (rows is not None or not virtual), "CUDA runtime error: illegal memory access")
        if rows is not None:
            most = self._build["max_prompt_embedding_table_size"] // self._build["max_batch_size"]
            check(len(rows) <= most, "Prompt vocab size is larger than the maximum")
            check(rows.dtype == getattr(torch, self._model["dtype"]), "Request embedding table data type")
            rows = rows[virtual]
        return self._oracle.logits(tokens[len(virtual) :], every_position, source, rows, lora)

    def _longest_prompt(self):
        if self._chunked:
            return self._length - 1
        if self._plugins["context_fmha"]:
            return min(self._length - 1, self._step_tokens())
        return self._build["max_input_len"]

    def _step_tokens(self):
        return min(self._settings.max_num_tokens or self._build["max_num_tokens"], self._build["max_num_tokens"])

    def _check_settings(self):
        settings, build, plugins = self._settings, self._build, self._plugins
        ranks = self._model["mapping"]["world_size"]
        check(int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) == ranks, "mpiSize == tp * pp")
        devices = (settings.parallel_config and settings.parallel_config.device_ids) or range(ranks)
        check(len(devices) == ranks and max(devices) < int(os.environ.get("DOUBLE_GPUS", 2)), "invalid device ids")
        check(build["kv_cache_type"] == "PAGED" and plugins["remove_input_padding"], "requires paged KV cache")
        check(settings.max_beam_width <= build["max_beam_width"], "must not exceed engine max beam width")
        check(self.max_batch_size <= build["max_batch_size"], "must not exceed engine max batch size")
        recurrent = self._model["architecture"] in _RECURRENT
        check(not (recurrent and self._chunked), "RNN based model doesn't support Chunked Context now.")
        check(plugins["context_fmha"] or build["max_input_len"] <= self._step_tokens(), "the max context length")
        check(build["weight_streaming"] or settings.gpu_weights_percent == 1, "weight streaming is not enabled")
        graphs = settings.extended_runtime_perf_knob_config.cuda_graph_mode
        check(not (graphs and settings.gather_generation_logits), "a graph would replay a stale logits buffer")

    def _free_bytes(self):
        """When the cache is sized: after the weights, the working memory and the adapters' device cache."""
        model = self._model
        widest = model["hidden_size"] + (model.get("intermediate_size") or 0)
        adapters = self._settings.peft_cache_config.num_device_module_layer * widest * 2
        weights = sum(Path(folder, "rank0.engine").stat().st_size for folder in self._folders.values())
        free = (int(os.environ.get("DOUBLE_FREE_MIB", 80000)) << 20) - weights - _WORKING_BYTES - adapters
        check(free > 0, "CUDA runtime error in cudaMalloc: out of memory")
        return free

    def _pools(self, cache, page_size):
        """Each window size gets an equal share of the bytes, and with several, `max_tokens` is ignored."""
        model, cross = self._model, cache.cross_kv_cache_fraction or 0
        heads = model.get("num_key_value_heads") or model["num_attention_heads"]
        head_size = model.get("head_size") or model["hidden_size"] // model["num_attention_heads"]
        layer_bytes = (
            2 * math.ceil(heads / model["mapping"]["tp_size"]) * head_size * getattr(torch, model["dtype"]).itemsize
        )
        layers = Counter(self._windows[index % len(self._windows)] for index in range(model["num_hidden_layers"]))
        budget = (cache.free_gpu_memory_fraction or 0.9) * self._free_bytes()
        tokens = {size: budget * (1 - cross) / len(layers) // (count * layer_bytes) for size, count in layers.items()}
        tokens |= {CROSS: budget * cross // (layers.total() * layer_bytes)} if cross else {}
        most = cache.max_tokens if cache.max_tokens and len(layers) == 1 else math.inf
        return {pool: math.ceil(min(count, most) / page_size) for pool, count in tokens.items()}

    def _make_scheduler(self, cache):
        check((cache.cross_kv_cache_fraction is None) == (self._encoder is None), "crossKvCacheFraction")
        page_size = self._plugins["tokens_per_block"]
        pools = {} if self._model["architecture"] == "MambaForCausalLM" else self._pools(cache, page_size)
        unit = max(page_size, 256) if self._longest_prompt() > max(self._windows) else page_size
        scheduler = Scheduler(pools, page_size, self._step_tokens(), unit if self._chunked else None)
        for window in pools.keys() - {CROSS}:
            kept = min(window, self._length)
            prompt = max(0, kept - (self._length - self._longest_prompt()))
            fits = scheduler.pages_for(prompt, kept, self._settings.max_beam_width) <= pools[window]
            check(self._settings.fail_fast_on_attention_window_too_large, "the windows could be cut without a word")
            check(fits, "Attention window too large to fit")
        return scheduler

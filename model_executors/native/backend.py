"""The row of `native` in the table of backends."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from model_executors.backend import Backend
from model_executors.protocol import Executor
from service_core.hardware.machine import Machine
from service_core.options.build import Limits
from service_core.options.load import LoadOptions

# More than a tile of the attention kernel, and less than verification's long prompt.
_LEAST_STEP_TOKENS = 144


class Native(Backend):
    name = "native"
    request_options = frozenset(
        {"source", "encoder_output", "lora", "prompt_table", "tenant", "pooling", "audio", "pictures"}
        | {"max_tokens", "min_tokens", "end_ids", "pad_id", "stop_sequences"}
        | {"temperature", "top_k", "top_p", "min_p", "top_p_decay", "top_p_min", "top_p_reset_id", "seed", "n"}
        | {"repetition_penalty", "presence_penalty", "frequency_penalty", "prompt_ignore_length"}
        | {"no_repeat_ngram_size", "bad_sequences", "logit_bias", "logits_processors"}
        | {"forced_first_id", "forced_last_id"}
        | {"beam_width", "length_penalty", "early_stopping", "beam_diversity_rate", "beam_widths"}
        | {"json_schema", "regex", "choices", "reply", "draft_tokens"}
        | {"logprobs", "sampled_logprobs", "prompt_logprobs", "context_logits", "generation_logits"}
        | {"priority", "deadline_seconds", "cache_salt"}
    )
    load_options = frozenset(
        {"backend", "device", "device_ids", "ranks", "load_check"}
        | {"memory_fraction", "kv_cache_fraction", "kv_cache_tokens", "max_batch_size", "max_num_tokens"}
        | {"lora_slots", "lora_host_bytes", "kv_host_bytes", "target_gap_seconds"}
        | {"prefix_reuse", "chunked_prefill", "cuda_graphs", "overlap"}
        | {"speculation", "max_draft_tokens", "prompt_lookup_tokens"}
        | {"attention_window", "sink_tokens"}
    )
    lacks: ClassVar[Mapping[str, str]] = {
        "cross_kv_cache_fraction": "self- and cross-attention share one pool of pages",
        "executor": "a setting of the trtllm backend",
    }
    fixes_long_rope = True

    def open(self, folder: Path, limits: Limits, options: LoadOptions) -> Executor:
        from model_executors.native.opening import open_native

        return open_native(folder, limits, options)

    def examine(self, machine: Machine) -> tuple[bool, str]:
        try:
            from model_executors.native.devices import pick_device
        except (ImportError, OSError) as error:
            return False, f"torch does not load: {error}"
        why_cpu = pick_device().reason
        return True, f"runs on the CPU, since {why_cpu}" if why_cpu else "runs on the GPU"

    def least_memory(self, limits: Limits, cached_tokens: int) -> Mapping[str, int]:
        return {"kv_cache_tokens": cached_tokens, "max_num_tokens": _LEAST_STEP_TOKENS}

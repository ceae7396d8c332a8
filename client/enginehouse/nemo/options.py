"""The arguments of NeMo's exporter as build options."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

_RENAMED = {
    "tensor_parallelism_size": "tp",
    "pipeline_parallelism_size": "pp",
    "max_prompt_embedding_table_size": "max_virtual_tokens",
}
_ALWAYS_PASSED = ("dtype", "max_batch_size")
# Both executors need these, and they change no result.
_ALWAYS_ON = ("paged_kv_cache", "remove_input_padding")
_PASSED_IF_CHANGED = (
    *_RENAMED,
    "gather_context_logits",
    "gather_generation_logits",
    "gemm_plugin",
    "gpt_attention_plugin",
    "max_beam_width",
    "max_input_len",
    "max_num_tokens",
    "max_output_len",
    "max_seq_len",
    "multiple_profiles",
    "opt_num_tokens",
    "paged_context_fmha",
    "reduce_fusion",
    "tokens_per_block",
    "use_embedding_sharing",
    "use_parallel_embedding",
)


def build_options(method: Callable[..., Any], arguments: Mapping[str, Any], has_adapters: bool) -> dict[str, Any]:
    """An argument left at NeMo's default is not passed on, so that it cannot clash with the model's own limits."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(method).parameters.items()}
    changed = [name for name in _PASSED_IF_CHANGED if name in defaults and arguments[name] != defaults[name]]
    options = {_RENAMED.get(name, name): arguments[name] for name in changed}
    options |= {name: arguments.get(name) for name in _ALWAYS_PASSED}
    for name in _ALWAYS_ON:
        if not arguments.get(name, True):
            warnings.warn(f"{name}=False is not applied: it is always on, and changes no result.", stacklevel=3)
    dtype = str(options["dtype"]).removeprefix("torch.").lower()
    if dtype in ("fp8", "int8"):
        options |= {"dtype": None, "quantization": dtype}
    else:
        options["dtype"] = None if dtype in ("none", "auto") else dtype
    if arguments.get("fp8_quantized"):
        options["quantization"] = "fp8"
    if arguments.get("fp8_kvcache"):
        options["kv_cache_quantization"] = "fp8"
    if arguments.get("use_lora_plugin") or has_adapters:
        options["max_lora_rank"] = arguments.get("max_lora_rank", 64)
        options["lora_targets"] = arguments.get("lora_target_modules")
    return options

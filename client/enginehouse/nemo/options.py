"""The arguments of NeMo's exporter as build options."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from enginehouse.errors import invalid

_RENAMED = {
    "tensor_parallelism_size": "tp",
    "pipeline_parallelism_size": "pp",
    "max_prompt_embedding_table_size": "max_virtual_tokens",
}
# The names of earlier releases, which NeMo's guides and the scripts made from them still use.
_EARLIER_NAMES = {
    "tensor_parallel_size": "tensor_parallelism_size",
    "pipeline_parallel_size": "pipeline_parallelism_size",
    "max_input_token": "max_input_len",
    "max_output_token": "max_output_len",
}
_ALWAYS_PASSED = ("dtype", "max_batch_size")
# Both executors need these, and they change no result.
_ALWAYS_ON = ("paged_kv_cache", "remove_input_padding")
_LENGTHS = ("max_input_len", "max_output_len", "max_seq_len", "tokens_per_block")
_PASSED_IF_CHANGED = (
    *_RENAMED,
    "gather_context_logits",
    "gather_generation_logits",
    "gemm_plugin",
    "gpt_attention_plugin",
    "max_beam_width",
    "max_num_tokens",
    "multiple_profiles",
    "opt_num_tokens",
    "paged_context_fmha",
    "reduce_fusion",
    "use_embedding_sharing",
    "use_parallel_embedding",
)


class Default(int):
    """NeMo's default for a length. Unlike the same number from a caller, it gives way to the model's own limits."""


def under_current_names(earlier: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments` of `export`, with those that came under an `earlier` name."""
    if unknown := sorted(earlier.keys() - {"n_gpus", *_EARLIER_NAMES}):
        raise TypeError(f"export() got an unexpected keyword argument {unknown[0]!r}")
    given = {name: value for name, value in earlier.items() if value is not None}
    total = given.pop("n_gpus", None)
    merged = {**arguments, **{_EARLIER_NAMES[name]: value for name, value in given.items()}}
    if total is not None:
        stages = merged["pipeline_parallelism_size"] or 1
        if total % stages or merged["tensor_parallelism_size"] not in (None, 1, total // stages):
            raise invalid("INVALID_OPTION", f"n_gpus={total} is not the product of the two parallel sizes.")
        merged["tensor_parallelism_size"] = total // stages
    return merged


def build_options(method: Callable[..., Any], arguments: Mapping[str, Any], has_adapters: bool) -> dict[str, Any]:
    """An argument left at NeMo's default is not passed on, so that the builder chooses for the model."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(method).parameters.items()}
    changed = [name for name in _PASSED_IF_CHANGED if name in defaults and arguments[name] != defaults[name]]
    changed += [name for name in _LENGTHS if not isinstance(arguments.get(name), Default | None)]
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
    elif arguments.get("fp8_quantized") is not None and "qnemo" not in str(arguments.get("nemo_checkpoint_path")):
        # A checkpoint that was trained in FP8 would otherwise run in it.
        options.setdefault("quantization", "none")
    if arguments.get("fp8_kvcache"):
        options["kv_cache_quantization"] = "fp8"
    if arguments.get("use_lora_plugin") or has_adapters:
        options["max_lora_rank"] = arguments.get("max_lora_rank", 64)
        options["lora_targets"] = arguments.get("lora_target_modules") or None
    return options

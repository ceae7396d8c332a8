"""Starts TensorRT-LLM's executor. Every rank does so alike."""

from pathlib import Path
from typing import Any

from tensorrt_llm.bindings import executor as trtllm

from model_executors.trtllm.lora import cache_sizes
from model_executors.trtllm.memory import CROSS_FRACTION
from model_executors.trtllm.plan import Plan
from model_executors.trtllm.shaping import PROCESSOR_NAME, Shaper
from model_formats.trtllm.engine_config import Engines
from service_core.errors import FailedPrecondition, ResourceExhausted, ServiceError
from service_core.options.load import LoadOptions

_MEMORY_ERRORS = ("out of memory", "outofmemory", "attention window too large", "not enough space")


def start_executor(
    folder: Path, engines: Engines, plan: Plan, options: LoadOptions, fraction: float, shaper: Shaper
) -> Any:
    """`folder` holds the engines, and `fraction` is the cache's. The call keeps the GIL until they are loaded."""
    try:
        config = _executor_config(engines, plan, options, fraction, shaper)
        if engines.encoder:
            kind = trtllm.ModelType.ENCODER_DECODER
            return trtllm.Executor(folder / "encoder", folder / "decoder", kind, config)
        return trtllm.Executor(folder, trtllm.ModelType.DECODER_ONLY, config)
    except RuntimeError as error:
        raise _load_error(library_message(str(error))) from error


def library_message(text: str) -> str:
    """The library appends its C++ stack, a frame a line."""
    return text.strip().partition("\n")[0]


def _load_error(message: str) -> ServiceError:
    if any(sign in message.lower() for sign in _MEMORY_ERRORS):
        return ResourceExhausted(
            "OUT_OF_MEMORY",
            "The engine and the cache for one whole sequence do not fit in their share of the GPU. Raise "
            "kv_cache_fraction, memory_fraction or kv_cache_tokens, or build with a lower max_seq_len. "
            f"TensorRT-LLM says: {message}",
        )
    return FailedPrecondition("ENGINE_LOAD_FAILED", f"TensorRT-LLM did not load the engine: {message}")


def _executor_config(engines: Engines, plan: Plan, options: LoadOptions, fraction: float, shaper: Shaper) -> Any:
    return trtllm.ExecutorConfig(
        max_beam_width=plan.limits.max_beam_width,
        max_batch_size=plan.limits.max_batch_size,
        max_num_tokens=plan.limits.max_num_tokens,
        scheduler_config=trtllm.SchedulerConfig(trtllm.CapacitySchedulerPolicy.GUARANTEED_NO_EVICT),
        kv_cache_config=_kv_cache_config(engines, plan, options, fraction),
        peft_cache_config=_peft_cache_config(engines, plan, options),
        enable_chunked_context=plan.chunked_prefill,
        # Otherwise they are shares of the top k, and a greedy token's is 0.
        normalize_log_probs=False,
        gather_generation_logits=plan.generation_logits,
        parallel_config=trtllm.ParallelConfig(
            trtllm.CommunicationType.MPI,
            trtllm.CommunicationMode.LEADER,
            device_ids=list(options.device_ids) or None,
        ),
        # Only the leader knows the requests, so it alone shapes logits and the others take its tokens.
        logits_post_processor_config=trtllm.LogitsPostProcessorConfig({PROCESSOR_NAME: shaper}, replicate=False),
        decoding_config=_decoding_config(engines, plan),
        extended_runtime_perf_knob_config=_knobs(plan, options),
        gpu_weights_percent=plan.gpu_weights_fraction,
        use_gpu_direct_storage=bool(options.executor.use_gpu_direct_storage),
        # Otherwise a small cache shortens the window and the sequence limit, with only a warning.
        fail_fast_on_attention_window_too_large=True,
    )


def _kv_cache_config(engines: Engines, plan: Plan, options: LoadOptions, fraction: float) -> Any:
    return trtllm.KvCacheConfig(
        enable_block_reuse=plan.prefix_reuse,
        max_tokens=options.kv_cache_tokens,
        max_attention_window=plan.windows,
        free_gpu_memory_fraction=fraction,
        cross_kv_cache_fraction=(options.cross_kv_cache_fraction or CROSS_FRACTION) if engines.encoder else None,
    )


def _peft_cache_config(engines: Engines, plan: Plan, options: LoadOptions) -> Any:
    rank = engines.decoder.build.lora_config.max_lora_rank
    if not engines.decoder.plugins.lora_plugin:
        return trtllm.PeftCacheConfig()
    sizes = cache_sizes(engines.decoder, plan.limits, options)
    return trtllm.PeftCacheConfig(
        num_host_module_layer=sizes.units * sizes.host,
        num_device_module_layer=sizes.units * sizes.device,
        optimal_adapter_size=sizes.page_rank,
        max_adapter_size=rank,
    )


def _decoding_config(engines: Engines, plan: Plan) -> Any:
    kind = engines.decoder.speculation
    if kind == "medusa":
        return trtllm.DecodingConfig(trtllm.DecodingMode.Medusa(), medusa_choices=plan.draft_tree)
    if kind == "eagle":
        return trtllm.DecodingConfig(trtllm.DecodingMode.Eagle(), eagle_config=trtllm.EagleConfig(plan.draft_tree))
    if plan.lookahead:
        lookahead = trtllm.LookaheadDecodingConfig(*plan.lookahead)
        return trtllm.DecodingConfig(trtllm.DecodingMode.Lookahead(), lookahead_decoding_config=lookahead)
    return None


def _knobs(plan: Plan, options: LoadOptions) -> Any:
    knobs = trtllm.ExtendedRuntimePerfKnobConfig(
        multi_block_mode=options.executor.multi_block_mode is not False,
        enable_context_fmha_fp32_acc=bool(options.executor.context_fmha_fp32_acc),
    )
    knobs.cuda_graph_mode = plan.cuda_graphs
    knobs.cuda_graph_cache_size = plan.limits.max_batch_size if plan.cuda_graphs else 0
    return knobs

"""What TensorRT-LLM 1.2 cannot build or run, known before any work is done."""

import msgspec

from builder_service.compile.flags import has_fused_attention
from model_formats.adapters.modules import resolve_targets
from model_formats.spec.stack import ModelSpec
from model_formats.spec.weight_formats import FORMATS, Packed
from model_formats.trtllm.config import exportable, inexpressible, to_config, uniform
from model_formats.trtllm.engine_config import Model, unfused_score_bytes
from service_core.hardware.machine import Machine
from service_core.options.build import BuildOptions, Limits
from service_core.options.load import given_options

_WITHOUT_TABLES = ("GPTNeoX", "GPTJ", "Falcon", "Bloom")


def engine_obstacles(spec: ModelSpec, options: BuildOptions, machine: Machine) -> list[str]:
    if spec.decoder.hf_model:
        return ["implementation=transformers runs in the native backend alone"]
    obstacles = [complaint for stack in spec.stacks.values() for complaint in inexpressible(stack)]
    if isinstance(FORMATS[options.quantization], Packed):
        obstacles.append(f"quantization={options.quantization} is stored packed, which only native reads")
    if not all(map(exportable, spec.stacks.values())):
        return obstacles
    if spec.decoder.cross_attention:
        obstacles += _pair_obstacles(spec, options)
    architecture = spec.decoder.architecture
    if options.max_lora_rank and architecture.startswith((*_WITHOUT_TABLES, "OPT")):
        obstacles.append(f"max_lora_rank: its {architecture} takes no LoRA (merge_lora works)")
    elif options.max_lora_rank and not spec.decoder.cross_attention:
        obstacles += _lora_obstacles(spec, options)
    if options.max_virtual_tokens and architecture.startswith(_WITHOUT_TABLES):
        obstacles.append(f"max_virtual_tokens: its {architecture} takes no prompt table")
    if machine.gpus:
        obstacles += _gpu_obstacles(spec, options, machine)
    return list(dict.fromkeys(obstacles))


def memory_obstacles(spec: ModelSpec, limits: Limits, options: BuildOptions, machine: Machine) -> list[str]:
    """An estimate, which spares `auto` a long compilation. A build that asks for an engine may still try."""
    first = uniform(spec.encoder or spec.decoder)
    if has_fused_attention(first) or not (machine.gpus and (memory := machine.gpus[0].memory_bytes)):
        return []
    heads = first.num_heads // spec.decoder.sharding.tp
    needed = (options.max_batch_size or 1) * unfused_score_bytes(heads, limits.max_input_len)
    if needed <= memory:
        return []
    return [
        f"it has no fused attention for this model in {first.dtype}, so prompts of {limits.max_input_len} tokens would "
        f"need {needed / 2**30:.0f} GiB, and the GPU has {memory / 2**30:.0f} (lower max_input_len or max_batch_size)"
    ]


def unapplied_engine_options(options: BuildOptions) -> dict[str, str]:
    """For a `native` build: the settings of `trtllm-build` that were given, each with why it has no effect."""
    return {f"engine.{name}": "no engine is compiled for the native backend" for name in given_options(options.engine)}


def _lora_obstacles(spec: ModelSpec, options: BuildOptions) -> list[str]:
    wanted = resolve_targets(spec, options.lora_targets)
    gaps = msgspec.convert(to_config(spec.decoder), Model).lora_gaps()
    return [
        f"lora_targets: no LoRA on {', '.join(lost)}, since {why}"
        for modules, why in gaps.items()
        if (lost := [name for name in wanted if name in modules])
    ]


def _pair_obstacles(spec: ModelSpec, options: BuildOptions) -> list[str]:
    found = {
        "its executor takes no encoder output from a request": spec.encoder is None,
        "max_lora_rank: it serves no LoRA on encoder-decoder models (merge_lora works)": options.max_lora_rank,
        "max_virtual_tokens: it serves no prompt tables on encoder-decoder models": options.max_virtual_tokens,
        "kv_cache_quantization: its encoder-decoder models have no quantized cache": options.kv_cache_quantization,
        "pp: it runs no encoder-decoder model in pipeline stages": spec.decoder.sharding.pp > 1,
    }
    return [obstacle for obstacle, applies in found.items() if applies]


def _gpu_obstacles(spec: ModelSpec, options: BuildOptions, machine: Machine) -> list[str]:
    gpu = machine.gpus[0].capability
    generation = int(gpu.removeprefix("sm"))
    weights = options.quantization or uniform(spec.decoder).quantization.weights
    cache = options.kv_cache_quantization or uniform(spec.decoder).quantization.kv_cache
    ranks = spec.decoder.sharding.tp * spec.decoder.sharding.pp
    obstacles = []
    if generation < 80:
        obstacles.append(f"it needs sm80 or later, and this GPU is {gpu}")
    elif "fp8" in (weights, cache) and generation < 89:
        obstacles.append(f"fp8 needs sm89 or later, and this GPU is {gpu}")
    if weights in ("int8", "int4") and 100 <= generation < 120:
        obstacles.append(f"quantization={weights} has no kernels on {gpu}")
    if options.verify and ranks > 1 and (ranks > len(machine.gpus) or not machine.mpirun):
        obstacles.append(f"verifying {ranks} ranks needs as many GPUs and mpirun (or set verify=false)")
    return obstacles

"""Compiles an artifact's checkpoint, and reads back what was really built."""

import json
from collections.abc import Callable
from pathlib import Path

import msgspec

from builder_service.compile import flags
from builder_service.compile.command import run_trtllm_build
from model_formats.checkpoint.spec_file import read_spec
from model_formats.spec.stack import ModelSpec
from model_formats.trtllm.config import CONFIG_FILE, uniform
from model_formats.trtllm.engine_config import EngineConfig, narrowed, read_engines
from model_formats.trtllm.uniform import UniformStack
from service_core.errors import refuse_all
from service_core.hardware.target import Target
from service_core.options.build import BuildOptions, EngineOptions, Limits
from service_core.textfiles import read_json


class Compiled(msgspec.Struct, frozen=True):
    limits: Limits
    # Speed-only options that the engine lacks, and why.
    unapplied: dict[str, str]


def compile_engines(
    folder: Path,
    options: BuildOptions,
    limits: Limits,
    target: Target,
    timing_caches: Path,
    log: Callable[[str], None],
    weights: Path | None = None,
) -> Compiled:
    """Fill `folder/engine` from `folder/checkpoint`, or from the checkpoint `weights` that it outlines."""
    checkpoint = weights or folder / "checkpoint"
    timing_cache = timing_caches / f"{target.gpu}-{target.tensorrt_version}.cache"
    spec = read_spec(folder / "checkpoint")
    if options.max_batch_size is None:
        first = uniform(spec.encoder or spec.decoder)
        size = flags.default_batch_size(first.num_heads, limits.max_input_len, fused=flags.has_fused_attention(first))
        limits = msgspec.structs.replace(limits, max_batch_size=size)
    for stack, stack_flags in _plan(spec, options.engine, limits).items():
        run_trtllm_build(checkpoint / stack, folder / "engine" / stack, stack_flags, timing_cache, log)
        _record_windows(folder / "engine" / stack / CONFIG_FILE, uniform(spec.stacks[stack]))
    engines = read_engines(folder / "engine")
    built = narrowed(limits, engines.limits())
    complaints = engines.complaints() + shortfalls(options, limits, built)
    refuse_all("ENGINE_FALLS_SHORT", "trtllm-build did not build what was asked for", complaints)
    return Compiled(built, _overridden(options, engines.decoder))


def _plan(spec: ModelSpec, options: EngineOptions, limits: Limits) -> dict[str, flags.Flags]:
    if spec.encoder:
        return {name: flags.pair_flags(options, limits, uniform(stack)) for name, stack in spec.stacks.items()}
    decoder = uniform(spec.decoder)
    targets = flags.completed_targets(limits.lora_targets, decoder.gated)
    return {
        "": flags.decoder_only_flags(
            options,
            msgspec.structs.replace(limits, lora_targets=targets),
            fused=flags.has_fused_attention(decoder),
            fp8=decoder.quantization.weights == "fp8",
            fp8_cache=decoder.quantization.kv_cache == "fp8",
        )
    }


def _record_windows(file: Path, spec: UniformStack) -> None:
    """An engine has no windows; its executor is told them from this key."""
    if spec.windows:
        config = read_json(file)
        whole = config["build_config"]["max_seq_len"]
        config["pretrained_config"]["runtime_defaults"] = {
            "max_attention_window": [size or whole for size in spec.windows]
        }
        file.write_text(json.dumps(config, indent=2), encoding="utf-8")


def shortfalls(options: BuildOptions, wanted: Limits, built: Limits) -> list[str]:
    """A limit that was left to us may shrink; one that the user set may not."""
    names = ("max_batch_size", "max_input_len", "max_seq_len", "max_beam_width", "max_lora_rank", "max_virtual_tokens")
    complaints = [
        f"{name} is {getattr(built, name)}, not {getattr(wanted, name)}"
        + (" (without paged prefill, max_num_tokens must hold a whole prompt)" if name == "max_input_len" else "")
        for name in names
        if getattr(options, name) and getattr(built, name) < getattr(wanted, name)
    ]
    if missing := set(wanted.lora_targets) - set(built.lora_targets):
        complaints.append(f"lora_targets lacks {', '.join(sorted(missing))}")
    return complaints


def _overridden(options: BuildOptions, engine: EngineConfig) -> dict[str, str]:
    asked = options.engine
    outcomes = {
        "max_num_tokens": (options.max_num_tokens, engine.build.max_num_tokens),
        "engine.opt_num_tokens": (asked.opt_num_tokens, engine.build.opt_num_tokens),
        "engine.paged_context_fmha": (asked.paged_context_fmha, engine.plugins.use_paged_context_fmha),
        "engine.multiple_profiles": (asked.multiple_profiles, engine.plugins.multiple_profiles),
        "engine.reduce_fusion": (asked.reduce_fusion, engine.plugins.reduce_fusion),
        "engine.dora": (asked.dora, bool(engine.plugins.dora_plugin)),
        "engine.gather_generation_logits": (asked.gather_generation_logits, True),
    }
    return {
        name: f"for this model and these options the engine has {str(built).lower()}"
        for name, (wanted, built) in outcomes.items()
        if wanted is not None and wanted != built
    }

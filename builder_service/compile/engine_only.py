"""Sources that our converter cannot read, and that so become artifacts for the `trtllm` backend alone:

an engine built elsewhere, a TensorRT-LLM checkpoint of another architecture or quantization, and a Hugging Face
model that only TensorRT-LLM's own converter knows.
"""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from builder_service.compile.command import run_module, view_without
from builder_service.compile.engines import Compiled, compile_engines, shortfalls
from builder_service.compile.outline import describes, write_outline
from builder_service.compile.remote_code import require_known_type
from builder_service.planning.limits import resolve_limits
from builder_service.sources import pooled
from builder_service.sources.trtllm.companions import Companions, find_companions
from builder_service.sources.trtllm.files import Files, find_files
from builder_service.sources.trtllm.packed import in_floats
from model_executors.choice import Choice, build_candidates, build_target, choose_build_backend
from model_formats.families.registry import FAMILIES, UPSTREAM_TYPES
from model_formats.generation_defaults import write_defaults
from model_formats.nemo.archive import Archive, open_archive
from model_formats.spec.stack import ModelSpec
from model_formats.trtllm.engine_config import narrowed, read_engines
from service_core.errors import FailedPrecondition, refuse_all
from service_core.hardware.machine import Machine
from service_core.hardware.target import Target
from service_core.options.build import BuildOptions, Limits
from service_core.textfiles import read_json

_SUBJECT = "The model cannot be built"
_LIMITS = {"max_batch_size", "max_input_len", "max_output_len", "max_seq_len", "max_beam_width"}
# The options that each kind of source can honour, or that only have to agree with it.
_ALWAYS = {
    "backend",
    "clamp_limits",
    "tokenizer",
    "verify",
    "dtype",
    "tp",
    "pp",
    "implementation",
    "text_only",
} | _LIMITS
_WHEN_COMPILING = _ALWAYS | {"engine", "max_num_tokens", "tokens_per_block"}
_WHEN_IMPORTING = _ALWAYS | {"max_lora_rank", "max_virtual_tokens"}


class EngineOnly(msgspec.Struct, frozen=True, kw_only=True):
    format: str
    architecture: str
    # With `backend`, `dtype`, `tp` and `pp` as the engine has them.
    options: BuildOptions
    choice: Choice
    compiled: Compiled
    notes: tuple[str, ...]


def build_engine_only(
    source: Path, options: BuildOptions, machine: Machine, folder: Path, timing_caches: Path, log: Callable[[str], None]
) -> EngineOnly | None:
    """Fill the artifact's `folder`, or return None at once if the source is one for our converter."""
    files = find_files(source)
    reason = (
        _why_engine_only(files, bool(build_target(options, machine)))
        if files
        else _why_upstream_converts(source, options, machine)
    )
    if reason is None:
        return None
    options = _without_default_task(options)
    if options.implementation == "transformers":
        refuse_all("INVALID_OPTIONS", _SUBJECT, [f"implementation=transformers cannot be applied, as {reason}"])
    if not build_target(options, machine):
        compiles = any(backend.runs_engine for backend in build_candidates(options))
        asked = "a drafter" if options.drafter else f"backend={options.backend}"
        hindrance = machine.diagnosis if compiles else f"{asked} was asked for"
        raise FailedPrecondition("ENGINE_ONLY", f"Only the trtllm backend can take this, as {reason}; but {hindrance}.")
    choice = choose_build_backend(options, [], machine)
    assert choice.target
    _refuse_other_options(options, reason, importing=bool(files and files.compiled))
    build = _Build(options, choice.target, folder, timing_caches, log)
    if files is None:
        result = build.convert(source)
    else:
        result = build.import_engines(files) if files.compiled else build.import_checkpoint(files)
    config, compiled, companions = result
    companions.tokenizer.write(folder / "tokenizer")
    width = min(companions.generation.beam_width, compiled.limits.max_beam_width)
    write_defaults(folder, replace(companions.generation, beam_width=width))
    mapping = read_engines(folder / "engine").decoder.model.mapping
    return EngineOnly(
        format="trtllm" if files else "hf",
        architecture=config["architecture"],
        options=replace(options, backend=choice.backend, dtype=config["dtype"], tp=mapping.tp_size, pp=mapping.pp_size),
        choice=replace(choice, reason=reason),
        compiled=compiled,
        notes=tuple(companions.notes),
    )


def _why_engine_only(files: Files, compiles: bool) -> str | None:
    """ModelOpt's AWQ and NVFP4 are compiled as they are where that can be done, and else converted for `native`."""
    if files.compiled:
        return "the source is an engine"
    for config in files.model_configs().values():
        if not describes(config) and (compiles or not in_floats(config)):
            algorithm = (config.get("quantization") or {}).get("quant_algo")
            this = f"this {config.get('architecture')} checkpoint (quant_algo={algorithm})"
            return f"{this} is compiled as it is" if in_floats(config) else f"native cannot run {this}"
    return None


def _why_upstream_converts(source: Path, options: BuildOptions, machine: Machine) -> str | None:
    """Where it cannot, our converter takes the model or says why not."""
    if options.implementation == "transformers":
        return None
    if not build_target(options, machine) or not (source / "config.json").is_file():
        return None
    config = read_json(source / "config.json")
    kind = config.get("model_type")
    if not isinstance(kind, str) or config.get("is_encoder_decoder") or pooled.detect(source, options):
        return None
    # Under `auto`, an option that only our converter applies chooses it.
    chosen = options.backend == "auto" and _other_options(options, importing=False)
    if kind in FAMILIES:
        ours = chosen or kind not in UPSTREAM_TYPES
        return None if ours else f"only TensorRT-LLM's own converter makes an engine of the model type {kind!r}"
    require_known_type(kind)
    if chosen and options.implementation == "auto":
        return None
    return f"only TensorRT-LLM's own converter may know the model type {kind!r}"


def _without_default_task(options: BuildOptions) -> BuildOptions:
    """A generator's manifest names none."""
    return replace(options, task=None) if options.task == "generate" else options


def _refuse_other_options(options: BuildOptions, reason: str, *, importing: bool) -> None:
    others = sorted(_other_options(options, importing=importing))
    refuse_all("INVALID_OPTIONS", _SUBJECT, [f"{name} cannot be applied, as {reason}" for name in others])


def _other_options(options: BuildOptions, *, importing: bool) -> set[str]:
    # An import may name its GPU, to reach a worker that has one.
    given = replace(_without_default_task(options), engine=replace(options.engine, gpu=None))
    others = msgspec.to_builtins(given).keys() - (_WHEN_IMPORTING if importing else _WHEN_COMPILING)
    return set(others) - ({"engine"} if given.engine == BuildOptions().engine else set())


_Result = tuple[Mapping[str, Any], Compiled, Companions]


@dataclass(frozen=True)
class _Build:
    options: BuildOptions
    target: Target
    folder: Path
    timing_caches: Path
    log: Callable[[str], None]

    def convert(self, source: Path) -> _Result:
        options, scratch = self.options, self.folder.with_name("upstream")
        root = open_archive(source)
        companions = find_companions(root, options.tokenizer, {}, settings=root)
        # Its model classes each decide whether to trust a repository's code, so the config must name none.
        view_without("auto_map", source, scratch / "model")
        arguments = [options.dtype or "auto", str(options.tp), str(options.pp)]
        run_module(
            "TensorRT-LLM's converter", "builder_service.compile.upstream_converter", arguments, scratch, self.log
        )
        return self._compile(scratch, {"": read_json(scratch / "checkpoint" / "config.json")}, companions)

    def import_checkpoint(self, files: Files) -> _Result:
        configs, scratch = files.model_configs(), self.folder.with_name("upstream")
        companions = find_companions(files.root, self.options.tokenizer, [*configs.values()][-1])
        for name, stack in files.stacks.items():
            _copy(stack, scratch / "checkpoint" / name, (".safetensors", "config.json", "quant_cfg.json"))
        return self._compile(scratch, configs, companions)

    def import_engines(self, files: Files) -> _Result:
        configs = files.model_configs()
        companions = find_companions(files.root, self.options.tokenizer, [*configs.values()][-1])
        for name, stack in files.stacks.items():
            _copy(stack, self.folder / "engine" / name, (".engine", "_managed_weights.safetensors"))
            config = stack.json("config.json") | {"pretrained_config": companions.with_windows(configs[name])}
            (self.folder / "engine" / name / "config.json").write_text(json.dumps(config), encoding="utf-8")
        engines = read_engines(self.folder / "engine")
        if engines.decoder.version != self.target.trtllm_version:
            raise FailedPrecondition(
                "ENGINE_MISMATCH",
                f"The engine was built by TensorRT-LLM {engines.decoder.version}, and this worker has {self.target}. "
                "Import its checkpoint instead.",
            )
        self._outline(configs)
        possible = engines.limits()
        if not describes({**[*configs.values()][-1], "quantization": {}}):
            # Without the widths of its modules, no adapter can be checked.
            possible = replace(possible, max_lora_rank=0, lora_targets=())
        asked = {name: value for name in Limits.__struct_fields__ if (value := getattr(self.options, name))}
        limits = narrowed(wanted := replace(possible, **asked), possible)
        complaints = engines.complaints() + shortfalls(self.options, wanted, limits)
        refuse_all("ENGINE_FALLS_SHORT", "The engine cannot be imported", complaints)
        return [*configs.values()][-1], Compiled(limits, {}), companions

    def _compile(self, scratch: Path, configs: dict[str, dict[str, Any]], companions: Companions) -> _Result:
        configs = {name: companions.with_windows(config) for name, config in configs.items()}
        limits, complaints = resolve_limits(self._outline(configs), self.options, companions.generation.beam_width, 0)
        refuse_all("INVALID_OPTIONS", _SUBJECT, complaints)
        compiled = compile_engines(
            self.folder, self.options, limits, self.target, self.timing_caches, self.log, scratch / "checkpoint"
        )
        shutil.rmtree(scratch)
        return [*configs.values()][-1], compiled, companions

    def _outline(self, configs: Mapping[str, Mapping[str, Any]]) -> ModelSpec:
        spec = write_outline(self.folder / "checkpoint", configs)
        fixed = {"dtype": spec.decoder.dtype, "tp": spec.decoder.sharding.tp, "pp": spec.decoder.sharding.pp}
        complaints = [
            f"{name}={getattr(self.options, name)} cannot be applied to a source that has {name}={value}"
            for name, value in fixed.items()
            if getattr(self.options, name) not in (value, getattr(BuildOptions(), name))
        ]
        refuse_all("INVALID_OPTIONS", _SUBJECT, complaints)
        return spec


def _copy(stack: Archive, folder: Path, endings: tuple[str, ...]) -> None:
    stack.extract([name for name in stack.names if "/" not in name and name.endswith(endings)], folder)

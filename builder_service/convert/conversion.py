"""Plan a conversion from indexes and configs alone, then stream it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from builder_service.convert.merge_lora import merge_lora
from builder_service.convert.packing import keep_quantized
from builder_service.planning.outline import outline, refuse
from builder_service.sources.base import Source
from builder_service.sources.detect import open_source
from model_formats.checkpoint.writer import stack_bytes, write_stack
from model_formats.conversion.binding import Binder
from model_formats.families.rules import Stack
from model_formats.generation_defaults import GenerationDefaults, write_defaults
from model_formats.spec.stack import ModelSpec
from model_formats.tensor_files import LazyTensor
from service_core.options.build import BuildOptions, Dtype, Limits
from service_core.progress import Progress, Tally, no_progress


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """Holds no tensor's values. `stacks` and `tensors` have the keys of `spec.stacks`."""

    source: Source
    spec: ModelSpec
    stacks: Mapping[str, Stack]
    tensors: Mapping[str, Mapping[str, LazyTensor]]
    generation: GenerationDefaults
    limits: Limits
    # What the user should know although the build goes on.
    notes: tuple[str, ...]

    @property
    def dtype(self) -> Dtype:
        return self.spec.decoder.dtype

    @property
    def format(self) -> str:
        return self.source.format

    def write(self, artifact: Path, progress: Progress = no_progress) -> None:
        """`progress` counts bytes. The tokenizer goes first, because it fails sooner."""
        (artifact / "tokenizer").mkdir(parents=True, exist_ok=True)
        self.source.write_tokenizer(artifact / "tokenizer")
        write_defaults(artifact, self.generation)
        for name, text in self.source.configs.items():
            (artifact / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            (artifact / "source" / name).write_text(text, encoding="utf-8")
        total = sum(map(stack_bytes, self.spec.stacks.values()))
        tally = Tally(total, progress)
        for key, spec in self.spec.stacks.items():
            write_stack(artifact / "checkpoint" / key, spec, self.tensors[key], self.stacks[key].config, tally.advance)
        if self.source.write_tower:
            self.source.write_tower(artifact / "checkpoint", self.source.tensors)
        progress(total, total)


def plan_conversion(location: Path | str, options: BuildOptions, weight_only: bool = False) -> Conversion:
    """`location` is a local path or `random:<shape>`, and so are the options `tokenizer` and `merge_lora`.

    With `weight_only`, a quantized source rounds neither inputs nor its cache.
    Raises one error with every reason to refuse the build.
    """
    source = keep_quantized(open_source(location, options), options, weight_only)
    if options.merge_lora:
        source = merge_lora(source, Path(options.merge_lora))
    complaints = list(source.complaints)
    if source.format != "fairseq":
        given = [name for name in ("word_tokenizer", "source_lang", "target_lang") if getattr(options, name)]
        complaints += [f"{name} applies to fairseq checkpoints only; leave it unset" for name in given]
    planned = outline(
        source.encoder,
        source.decoder,
        options,
        generation=source.generation,
        virtual_tokens=source.virtual_tokens,
        complaints=complaints,
    )
    binder = Binder(source.tensors)
    tensors = {key: {} if stack.spec.random_weights else binder.bind(stack) for key, stack in planned.stacks.items()}
    refuse({**planned.complaints, **binder.complaints(source.ignored)})
    return Conversion(
        source=source,
        spec=planned.spec,
        stacks=planned.stacks,
        tensors=tensors,
        generation=planned.generation,
        limits=planned.limits,
        notes=tuple(dict.fromkeys([*source.notes, *planned.notes])),
    )

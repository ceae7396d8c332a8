"""Plan a conversion from indexes and configs alone, then stream it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from builder_service.convert import checks
from builder_service.convert.binding import Binder
from builder_service.convert.limits import limit_notes, resolve_limits
from builder_service.convert.options import apply_options, option_complaints
from builder_service.families.rules import Stack
from builder_service.merge_lora import merge_lora
from builder_service.sources.base import Source
from builder_service.sources.detect import open_source
from service_core.build_options import BuildOptions, Dtype, Limits
from service_core.checkpoint.layout import sharding_complaints
from service_core.checkpoint.spec import ModelSpec, StackSpec
from service_core.checkpoint.writer import stack_bytes, write_stack
from service_core.errors import refuse_all
from service_core.generation_defaults import GenerationDefaults
from service_core.progress import Progress, Tally, no_progress
from service_core.tensors import LazyTensor

# Part of every build key: raise it when the same source and options would give other files.
CONVERTER_VERSION = 1
_SUBJECT = "The model cannot be built"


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
        (artifact / "generation.json").write_bytes(msgspec.json.encode(self.generation))
        for name, text in self.source.configs.items():
            (artifact / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            (artifact / "source" / name).write_text(text, encoding="utf-8")
        total = sum(map(stack_bytes, self.spec.stacks.values()))
        tally = Tally(total, progress)
        for key, spec in self.spec.stacks.items():
            write_stack(artifact / "checkpoint" / key, spec, self.tensors[key], self.stacks[key].config, tally.advance)
        progress(total, total)


def plan_conversion(location: Path | str, options: BuildOptions) -> Conversion:
    """`location` is a local path or `random:<shape>`, and so are the options `tokenizer` and `merge_lora`.

    Raises one error with every reason to refuse the build.
    """
    source = open_source(location, options)
    if options.merge_lora:
        source = merge_lora(source, Path(options.merge_lora))
    given = [stack for stack in (source.encoder, source.decoder) if stack]
    if sizes := [complaint for stack in given for complaint in checks.size_complaints(stack.spec)]:
        refuse_all("UNSUPPORTED_CONFIG", _SUBJECT, [*source.complaints, *dict.fromkeys(sizes)])
    applied = [apply_options(stack, options, source.generation) for stack in given]
    spec = ModelSpec(decoder=applied[-1].spec, encoder=applied[0].spec if source.encoder else None)
    stacks = dict(zip(spec.stacks, applied, strict=True))
    limits, limit_complaints = resolve_limits(spec, options, source.generation.beam_width, source.virtual_tokens)
    generation, notes = _generation(source.generation, spec.decoder, limits)
    binder = Binder(source.tensors)
    tensors = {key: {} if stack.spec.random_weights else binder.bind(stack) for key, stack in stacks.items()}
    _refuse(
        {
            "UNSUPPORTED_CONFIG": [
                *source.complaints,
                *(complaint for stack in applied for complaint in checks.spec_complaints(stack.spec)),
                *checks.generation_complaints(generation, spec.decoder),
            ],
            "INVALID_OPTIONS": [
                *(complaint for stack in applied for complaint in sharding_complaints(stack.spec)),
                *option_complaints(spec, options),
                *limit_complaints,
            ],
            **{reason: [complaint] for reason, complaint in binder.complaints(source.ignored).items()},
        }
    )
    return Conversion(
        source=source,
        spec=spec,
        stacks=stacks,
        tensors=tensors,
        generation=generation,
        limits=limits,
        notes=(*source.notes, *notes, *limit_notes(spec, limits)),
    )


def _refuse(complaints: Mapping[str, list[str]]) -> None:
    """The first kind of complaint gives the error its reason."""
    reason = next((reason for reason, found in complaints.items() if found), "")
    refuse_all(reason, _SUBJECT, list(dict.fromkeys(text for found in complaints.values() for text in found)))


def _generation(
    defaults: GenerationDefaults, decoder: StackSpec, limits: Limits
) -> tuple[GenerationDefaults, list[str]]:
    """The defaults that this artifact can use, and notes on what had to change."""
    defaults = replace(
        defaults,
        end_ids=tuple(token for token in defaults.end_ids if token < decoder.vocab_size),
        suppressed_ids=tuple(token for token in defaults.suppressed_ids if token < decoder.vocab_size),
        bad_sequences=tuple(ids for ids in defaults.bad_sequences if ids and max(ids) < decoder.vocab_size),
        decoder_start_id=defaults.decoder_start_id if decoder.cross_attention else None,
    )
    if defaults.beam_width <= limits.max_beam_width:
        return defaults, []
    note = f"The model's default of {defaults.beam_width} beams becomes {limits.max_beam_width}, the max_beam_width."
    return replace(defaults, beam_width=limits.max_beam_width), [note]

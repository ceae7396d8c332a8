"""A model under a build's options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from builder_service.planning.limits import clamping_notes, limit_notes, resolve_limits
from builder_service.planning.options import apply_options, option_complaints
from model_formats.families.rules import Stack
from model_formats.generation_defaults import GenerationDefaults
from model_formats.spec.stack import ModelSpec, StackSpec
from service_core.errors import refuse_all
from service_core.options.build import BuildOptions, Limits

# By the reason that they would give an error.
Complaints = Mapping[str, Sequence[str]]
NO_END_TOKEN = "No end token is known, so generation runs to max_tokens unless a request gives end_ids."


@dataclass(frozen=True, kw_only=True)
class Outline:
    spec: ModelSpec
    # Has the keys of `spec.stacks`.
    stacks: Mapping[str, Stack]
    generation: GenerationDefaults
    limits: Limits
    notes: tuple[str, ...]
    complaints: Complaints


def outline(
    encoder: Stack | None,
    decoder: Stack,
    options: BuildOptions,
    *,
    generation: GenerationDefaults,
    virtual_tokens: int,
    complaints: Sequence[str],
) -> Outline:
    """The keywords are what the source says. Raises only for sizes that would make going on dangerous."""
    given = [stack for stack in (encoder, decoder) if stack]
    if sizes := [complaint for stack in given for complaint in stack.spec.size_complaints()]:
        refuse({"UNSUPPORTED_CONFIG": [*complaints, *sizes]})
    stacks = [apply_options(stack, options, generation) for stack in given]
    spec = ModelSpec(decoder=stacks[-1].spec, encoder=stacks[0].spec if encoder else None)
    limits, limit_complaints = resolve_limits(spec, options, generation.beam_width, virtual_tokens)
    generation, notes = _usable(generation, spec.decoder, limits)
    return Outline(
        spec=spec,
        stacks=dict(zip(spec.stacks, stacks, strict=True)),
        generation=generation,
        limits=limits,
        notes=(*notes, *clamping_notes(options, limits), *limit_notes(spec, limits)),
        complaints={
            "UNSUPPORTED_CONFIG": [
                *complaints,
                *(complaint for stack in stacks for complaint in stack.spec.complaints()),
                *_generation_complaints(generation, spec.decoder),
            ],
            "INVALID_OPTIONS": [
                *(complaint for stack in stacks for complaint in stack.spec.sharding_complaints()),
                *option_complaints(spec, options),
                *_implementation_complaints(spec, options),
                *limit_complaints,
            ],
        },
    )


def refuse(complaints: Complaints) -> None:
    """Raise them all, if there are any, with the reason of the first."""
    reason = next((reason for reason, found in complaints.items() if found), "")
    texts = dict.fromkeys(text for found in complaints.values() for text in found)
    refuse_all(reason, "The model cannot be built", list(texts))


def _implementation_complaints(spec: ModelSpec, options: BuildOptions) -> list[str]:
    if options.implementation == "transformers" and not spec.decoder.hf_model:
        return ["implementation=transformers needs a Hugging Face source"]
    return []


def _generation_complaints(defaults: GenerationDefaults, decoder: StackSpec) -> list[str]:
    """End tokens are left out: one beyond the vocabulary is merely never produced."""
    complaints = []
    if decoder.cross_attention and defaults.decoder_start_id is None:
        complaints.append("the model names no token for its decoder to start from; set decoder_start_token_id")
    forced = (defaults.decoder_start_id, defaults.forced_first_id, defaults.forced_last_id)
    if outside := [token for token in forced if token is not None and token >= decoder.vocab_size]:
        complaints.append(f"the generation settings force the ids {outside}, beyond the {decoder.vocab_size} tokens")
    return complaints


def _usable(defaults: GenerationDefaults, decoder: StackSpec, limits: Limits) -> tuple[GenerationDefaults, list[str]]:
    """The defaults that this artifact can use, and notes on what had to change."""
    defaults = replace(
        defaults,
        end_ids=tuple(token for token in defaults.end_ids if token < decoder.vocab_size),
        suppressed_ids=tuple(token for token in defaults.suppressed_ids if token < decoder.vocab_size),
        bad_sequences=tuple(ids for ids in defaults.bad_sequences if ids and max(ids) < decoder.vocab_size),
        decoder_start_id=defaults.decoder_start_id if decoder.cross_attention else None,
    )
    notes = []
    if not defaults.end_ids and not decoder.pooler:
        notes.append(NO_END_TOKEN)
    if defaults.beam_width > (widest := limits.max_beam_width):
        notes.append(f"The model's default of {defaults.beam_width} beams becomes {widest}, the max_beam_width.")
    return replace(defaults, beam_width=min(defaults.beam_width, widest)), notes

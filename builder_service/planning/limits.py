"""The limits of an artifact, from the build's options and what the model allows."""

from msgspec.structs import replace

from model_formats.adapters.modules import lora_targets, resolve_targets
from model_formats.spec.stack import ModelSpec, StackSpec
from service_core.errors import InvalidArgument
from service_core.options.build import BuildOptions, Limits

# `native` sizes its cache by memory, so a large batch costs nothing until it is used.
_MAX_BATCH_SIZE = 2048
# For positions that have no end, and for the features that a request brings in place of an encoder.
_OPEN_CONTEXT = 2048
_FEATURE_ROWS = 4096


def resolve_limits(
    spec: ModelSpec, options: BuildOptions, beam_width: int, virtual_tokens: int
) -> tuple[Limits, list[str]]:
    """The last two arguments are the model's own defaults. Returns the limits, and complaints about them."""
    lengths = _pair_lengths if spec.decoder.cross_attention else _decoder_lengths
    inputs, outputs, sequence = (_text_lengths if spec.decoder.pooler else lengths)(spec, options)
    complaints = []
    try:
        targets = resolve_targets(spec, options.lora_targets) if options.max_lora_rank else ()
    except InvalidArgument as error:
        targets = ()
        complaints.append(error.message)
    if options.max_lora_rank and not lora_targets(spec):
        complaints.append("max_lora_rank: this model has no linear map that an adapter can change")
    if options.lora_targets and not options.max_lora_rank:
        complaints.append("lora_targets needs max_lora_rank, which turns LoRA on")
    limits = Limits(
        max_batch_size=options.max_batch_size or _MAX_BATCH_SIZE,
        max_input_len=inputs,
        max_output_len=outputs,
        max_seq_len=sequence,
        max_beam_width=options.max_beam_width or beam_width,
        max_num_tokens=options.max_num_tokens,
        tokens_per_block=options.tokens_per_block,
        max_lora_rank=options.max_lora_rank,
        lora_targets=targets,
        max_virtual_tokens=options.max_virtual_tokens or virtual_tokens,
    )
    limits = _clamped(spec, limits) if options.clamp_limits else limits
    return limits, complaints + _complaints(spec, limits)


def clamping_notes(options: BuildOptions, limits: Limits) -> list[str]:
    return [
        f"{name}={asked} is more than fits, and becomes {getattr(limits, name)}."
        for name in ("max_seq_len", "max_input_len", "max_output_len", "max_virtual_tokens")
        if options.clamp_limits and (asked := getattr(options, name) or 0) > getattr(limits, name)
    ]


def limit_notes(spec: ModelSpec, limits: Limits) -> list[str]:
    short, longest = _short_context(spec.decoder), spec.decoder.max_positions
    if short and limits.max_seq_len > short:
        return [
            f"With max_seq_len above {short}, native uses LongRoPE's long factors for every sequence. "
            f"transformers uses the short ones up to {short} tokens, so its output differs there."
        ]
    if short and limits.max_seq_len == short < longest:
        return [f"max_seq_len is {short}, where LongRoPE's short factors apply. It can be set as high as {longest}."]
    return []


def _is_open_ended(spec: StackSpec) -> bool:
    """Relative and ALiBi positions work at any length."""
    return not (spec.learned_positions or spec.ropes or spec.hf_model)


def _context(spec: StackSpec, needed: int) -> int:
    return max(spec.max_positions, _OPEN_CONTEXT, needed) if _is_open_ended(spec) else spec.max_positions


def _decoder_lengths(spec: ModelSpec, options: BuildOptions) -> tuple[int, int, int]:
    inputs, outputs = options.max_input_len, options.max_output_len
    needed = (inputs or 1) + (outputs or 1)
    context = _context(spec.decoder, needed)
    sequence = options.max_seq_len or (
        min(needed, context) if inputs and outputs else _usual_length(spec.decoder, needed)
    )
    return _within(inputs, sequence), _within(outputs, sequence), sequence


def _usual_length(spec: StackSpec, needed: int) -> int:
    """LongRoPE stays within its short factors unless asked, because going beyond changes short sequences too."""
    short = _short_context(spec)
    return short if short and needed <= short else _context(spec, needed)


def _short_context(spec: StackSpec) -> int | None:
    return min(spec.long_rope.original_max_positions, spec.max_positions) if spec.long_rope else None


def _text_lengths(spec: ModelSpec, options: BuildOptions) -> tuple[int, int, int]:
    """A pooled text may fill every position, since its one output takes none."""
    stack = spec.decoder
    assert stack.pooler
    usual = _usual_length(stack, 0)
    if stated := stack.pooler.usual_length:
        usual = stated if _is_open_ended(stack) else min(stated, stack.max_positions)
    inputs = options.max_input_len or options.max_seq_len or usual
    return inputs, 1, options.max_seq_len or inputs


def _pair_lengths(spec: ModelSpec, options: BuildOptions) -> tuple[int, int, int]:
    sequence = options.max_seq_len or _context(spec.decoder, (options.max_output_len or 0) + 1)
    inputs = options.max_input_len or (_context(spec.encoder, 0) if spec.encoder else _FEATURE_ROWS)
    return inputs, _within(options.max_output_len, sequence), sequence


def _within(length: int | None, sequence: int) -> int:
    """Prompt and output each need one position, so neither can have the whole sequence."""
    return sequence - 1 if length is None or length == sequence else length


def _clamped(spec: ModelSpec, limits: Limits) -> Limits:
    def within_positions(length: int, stack: StackSpec | None) -> int:
        return min(length, stack.max_positions) if stack and not _is_open_ended(stack) else length

    sequence = within_positions(limits.max_seq_len, spec.decoder)
    inputs = within_positions(limits.max_input_len, spec.encoder)
    inputs = inputs if spec.decoder.cross_attention else min(inputs, sequence - (spec.decoder.pooler is None))
    return replace(
        limits,
        max_seq_len=sequence,
        max_input_len=inputs,
        max_output_len=min(limits.max_output_len, sequence - 1),
        max_virtual_tokens=min(limits.max_virtual_tokens, max(0, inputs - 1)),
    )


def _complaints(spec: ModelSpec, limits: Limits) -> list[str]:
    complaints = []
    for name, stack in (("max_seq_len", spec.decoder), ("max_input_len", spec.encoder)):
        if stack and not _is_open_ended(stack) and getattr(limits, name) > stack.max_positions:
            complaints.append(
                f"{name}={getattr(limits, name)} is more than the model's {stack.max_positions} positions"
            )
    for name in ("max_output_len",) if spec.decoder.cross_attention else ("max_input_len", "max_output_len"):
        if getattr(limits, name) > limits.max_seq_len:
            complaints.append(f"{name}={getattr(limits, name)} is more than max_seq_len, {limits.max_seq_len}")
    if limits.max_seq_len < 2:
        complaints.append("max_seq_len must be at least 2")
    if limits.max_virtual_tokens >= max(limits.max_input_len, 1):
        complaints.append(
            f"max_virtual_tokens={limits.max_virtual_tokens} leaves no room in max_input_len, {limits.max_input_len}"
        )
    if limits.max_virtual_tokens and (model := spec.decoder.hf_model) and model.why_no_tables:
        complaints.append(f"max_virtual_tokens cannot be applied to this model, since {model.why_no_tables}")
    if limits.tokens_per_block and limits.tokens_per_block.bit_count() != 1:
        complaints.append(f"tokens_per_block={limits.tokens_per_block} is not a power of two")
    return complaints

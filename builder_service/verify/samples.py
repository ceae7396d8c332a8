"""Generates from an artifact, and keeps the logits."""

import dataclasses
import gc
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from msgspec.structs import replace

from builder_service.verify.pictures import Shown, show_picture
from model_executors import BACKENDS, open_executor
from model_executors.probes import Answer, run_probes, stand_in_features
from model_executors.protocol import Decoding, Executor
from model_formats.checkpoint.spec_file import read_spec
from model_formats.generation_defaults import GenerationDefaults, read_defaults
from model_formats.spec.recurrent import Recurrent
from model_formats.spec.stack import ModelSpec
from service_core.options.build import Limits
from service_core.options.load import LoadOptions
from service_core.options.validation import checked
from service_core.store.load_sample import Probe

# The positions at a long prompt's end that are compared. They lie past its first chunk and its windows.
LONG_PROMPT_ROWS = 48
HardPart = Literal["a long prompt", "a reused prefix", "a picture"]


@dataclass(frozen=True, kw_only=True)
class Subject:
    """An artifact laid out in a folder."""

    folder: Path
    backend: str
    limits: Limits
    device: str = "auto"

    @property
    def spec(self) -> ModelSpec:
        return read_spec(self.folder / "checkpoint")

    @property
    def generation(self) -> GenerationDefaults:
        return read_defaults(self.folder)


class LongPrompts(NamedTuple):
    """Two prompts with a long common prefix. The second runs once the first has left that in the cache."""

    first: list[int]
    second: list[int]


@dataclass(frozen=True, kw_only=True)
class Sample:
    probe: Probe
    # For a decoder that has no encoder, the states that stood in for its output.
    encoder_output: torch.Tensor | None = None
    shown: Shown | None = None
    generated: list[int]
    # The rows of the last positions of `inputs`: some of the prompt's, and then one for each generated token.
    logits: torch.Tensor
    # None for a short prompt.
    hard_part: HardPart | None = None
    device: str = "cpu"
    # Why the executor took the CPU, unless it was told to.
    why_cpu: str = ""

    @property
    def source(self) -> list[int] | None:
        return self.probe.source

    @property
    def inputs(self) -> list[int]:
        return (self.probe.prompt + self.generated)[:-1]


def run_samples(
    subject: Subject,
    prompts: Sequence[list[int]],
    new_tokens: int,
    long: LongPrompts | None = None,
    picture: bool = False,
) -> list[Sample]:
    """Decode all prompts greedily in one batch. The executor's memory is free again afterwards.

    With `picture`, the last sample is of one, if the artifact takes pictures and has room for it.
    """
    # A sound always fills the encoder.
    least = subject.limits.max_input_len if subject.spec.mel_bins else 0
    lengths = [max(len(prompt), least) + new_tokens for prompt in (*prompts, *(long or ()))]

    def run(scratch: Path) -> list[Sample]:
        shown = show_picture(subject.folder, scratch) if picture else None
        if shown and shown.tokens > longest_prompt(subject.spec, subject.limits, new_tokens):
            shown = None
        options = load_options(subject, [*lengths, shown.tokens + new_tokens] if shown else lengths)
        with closing(open_executor(subject.backend, subject.folder, subject.limits, options)) as executor:
            return _run(subject, executor, prompts, new_tokens, long, shown)

    try:
        with tempfile.TemporaryDirectory() as scratch:
            return run(Path(scratch))
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def _run(
    subject: Subject,
    executor: Executor,
    prompts: Sequence[list[int]],
    new_tokens: int,
    long: LongPrompts | None,
    shown: Shown | None,
) -> list[Sample]:
    spec, capabilities = subject.spec, executor.capabilities
    width = spec.decoder.encoder_hidden_size
    # An engine that was built elsewhere may give no logits, and can then only be smoke tested.
    logits = "generation_logits" in capabilities.fields
    context_logits = logits and "context_logits" in capabilities.fields
    decoding = Decoding(max_tokens=new_tokens, generation_logits=logits, context_logits=context_logits)

    def sample(probe: Probe, answer: Answer, hard_part: HardPart | None = None) -> Sample:
        features = stand_in_features(probe, width)
        rows = answer.logits[-LONG_PROMPT_ROWS - new_tokens :] if hard_part else answer.logits
        return Sample(
            probe=probe,
            encoder_output=None if features is None else torch.from_numpy(features),
            generated=answer.generated,
            logits=torch.from_numpy(rows.copy()),
            hard_part=hard_part,
            device=capabilities.device,
            why_cpu=capabilities.device_reason,
        )

    probes = [_probe(subject, prompt) for prompt in (*prompts, *(long or ()))]
    together = probes[: len(prompts) + bool(long)]
    answers = run_probes(executor, [(probe, decoding) for probe in together], width)
    samples = list(map(sample, probes[: len(prompts)], answers))
    if long:
        samples.append(sample(together[-1], answers[-1], "a long prompt"))
        # Context logits would have the whole prompt computed again.
        again = [(probes[-1], replace(decoding, context_logits=False))]
        (answer,) = run_probes(executor, again, width)
        if not answer.cached_tokens and subject.spec.decoder.blocks(Recurrent):
            # That run left a snapshot of its state.
            (answer,) = run_probes(executor, again, width)
        if answer.cached_tokens:
            samples.append(sample(probes[-1], answer, "a reused prefix"))
    if shown:
        probe = replace(_probe(subject, shown.ids), feature_rows=0)
        (answer,) = run_probes(executor, [(probe, decoding)], width, (shown.picture,))
        samples.append(dataclasses.replace(sample(probe, answer, "a picture"), shown=shown))
    return samples


def longest_prompt(spec: ModelSpec, limits: Limits, new_tokens: int) -> int:
    if spec.decoder.cross_attention:
        return limits.max_input_len
    return min(limits.max_input_len, limits.max_seq_len - new_tokens)


def load_options(subject: Subject, lengths: list[int]) -> LoadOptions:
    """The least memory that runs sequences of these lengths together."""
    limits = subject.limits
    page = limits.tokens_per_block or 64
    tokens = 2 * sum(length + 2 * page for length in lengths)
    options = {
        "device": subject.device,
        "speculation": "off",
        "max_batch_size": min(len(lengths), limits.max_batch_size),
        **BACKENDS[subject.backend].least_memory(limits, tokens),
        "lora_slots": 1 if limits.max_lora_rank else None,
    }
    return checked(options, LoadOptions)


def _probe(subject: Subject, ids: list[int]) -> Probe:
    spec = subject.spec
    if not spec.decoder.cross_attention:
        return Probe(prompt=ids)
    start = [subject.generation.decoder_start_id or 0]
    reads_text = spec.encoder and not spec.mel_bins
    return Probe(prompt=start, source=ids) if reads_text else Probe(prompt=start, feature_rows=len(ids))

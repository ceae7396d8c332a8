"""The check that an artifact must pass to be published."""

import dataclasses
import functools
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace

from builder_service.verify.comparison import Comparison, compare
from builder_service.verify.prompts import gate_prompts, long_prompts
from builder_service.verify.reference import Original, Reference, uses_long_rope
from builder_service.verify.samples import Sample, Subject, run_samples
from builder_service.verify.windows import window_cut, with_shorter_windows
from model_executors import BACKENDS, REFERENCE_BACKEND, load_check
from model_executors.native.devices import pick_device
from model_formats.checkpoint.writer import stack_bytes
from model_formats.spec.stack import ModelSpec
from model_formats.spec.tower import read_tower_spec
from model_formats.spec.weight_formats import Float
from service_core.errors import FailedPrecondition, ResourceExhausted
from service_core.hardware.machine import visible_gpus
from service_core.hardware.memory import host_memory
from service_core.options.build import Dtype
from service_core.store.load_sample import LoadSample
from service_core.store.manifest import Verification

_NEW_TOKENS = 8
_NOTABLE_LOSS = 0.1
_LARGEST_FLOAT32_BYTES = 8 << 30


# Converts the source again into the given folder, for `native`, and rounds nothing that the source has not.
Convert = Callable[[Dtype, Path], Subject]


def smoke_test(subject: Subject, why: str) -> Verification:
    samples = _run(subject, long=False)
    reason = f"{why}. The artifact generates tokens{cpu_note(samples)}"
    return Verification(kind="smoke", reason=reason, backend=subject.backend, sample=_load_sample(subject, samples))


def verify(subject: Subject, original: Original, convert: Convert | None, log: Callable[[str], None]) -> Verification:
    """The executors and the reference take turns, so that one model is in memory at a time."""
    dtype, quantized, small = subject.spec.decoder.dtype, is_quantized(subject.spec), fits_in_float32(subject.spec)
    log(f"Running the artifact in the {subject.backend} executor")
    final = _Trial.of(subject, original, long=not quantized)
    strict_dtype: Dtype = "float32" if small else dtype
    plain = None
    if convert and (quantized or strict_dtype != dtype or (small and subject.backend != REFERENCE_BACKEND)):
        log(f"Running the unquantized conversion in {strict_dtype}")
        unquantized = convert(strict_dtype, subject.folder.with_name("unquantized"))
        plain = _Trial.of(unquantized, original, long=True)
        shutil.rmtree(unquantized.folder)
    log("Running the source model under transformers")
    reference = functools.lru_cache(1)(
        lambda long_rope, cut: Reference(original, in_float32=small, long_rope=long_rope, window_cut=cut)
    )
    if plain:
        _require_match(plain.compare(reference), "The conversion", REFERENCE_BACKEND, strict_dtype)
    comparison = final.compare(reference)
    if not quantized:
        _require_match(comparison, "The artifact", subject.backend, dtype)
    if (loss := comparison.loss) > _NOTABLE_LOSS:
        cause = "Quantization" if quantized else f"Rounding to {dtype}"
        log(f"{cause} costs this model {loss:.2g} nats a token, which will show in its answers")
    outcome = f"The artifact's loss is {loss:.2g} nats" if quantized else f"The artifact {final.matches(dtype)}"
    strict = f"; the plain conversion {plain.matches(strict_dtype)}" if plain else ""
    if read_tower_spec(subject.folder / "checkpoint") and not any(each.shown for each in (plain or final).samples):
        strict += "; no picture was compared, since the limits leave no room for one"
    verification = describe(comparison, subject.backend, outcome + strict + cpu_note(final.samples))
    # Weights are rounded alike on every device, so their loss is no noise.
    noise = comparison.error if not quantized or load_check.rounds_activations(subject.spec) else comparison.noise
    return replace(verification, sample=_load_sample(subject, final.samples, noise.median().item()))


class _Trial(NamedTuple):
    """An executor's samples, and how the reference must be set to give the same."""

    samples: list[Sample]
    long_rope: bool
    window_cut: int

    @classmethod
    def of(cls, subject: Subject, original: Original, long: bool) -> "_Trial":
        cut = window_cut(subject, original.folder)
        with with_shorter_windows(subject, cut) as shortened:
            return cls(_run(shortened, long), uses_long_rope(subject), cut)

    def compare(self, reference: Callable[[bool, int], Reference]) -> Comparison:
        return compare(self.samples, reference(self.long_rope, self.window_cut))

    def matches(self, dtype: Dtype) -> str:
        hard = " and ".join(sample.hard_part for sample in self.samples if sample.hard_part)
        windows = f", with any window {self.window_cut} tokens shorter" if self.window_cut else ""
        return f"matches transformers in {dtype}" + (f", also on {hard}{windows}" if hard else "")


def _load_sample(subject: Subject, samples: Sequence[Sample], noise: float = 0.0) -> LoadSample | None:
    answers = [
        (sample.probe, sample.logits[-len(sample.generated) :].numpy())
        for sample in samples
        if len(sample.logits) and not sample.hard_part
    ]
    return load_check.record(subject.spec, subject.backend, samples[0].device, answers, noise) if answers else None


def describe(comparison: Comparison, backend: str, reason: str) -> Verification:
    return Verification(
        kind="compared",
        reason=reason,
        backend=backend,
        positions=len(comparison.error),
        max_error=comparison.max_error.max().item(),
        top1_agreement=comparison.agrees.float().mean().item(),
        loss=comparison.loss,
    )


def cpu_note(samples: Sequence[Sample]) -> str:
    """On a machine that has a GPU, a reader would take the verdict to cover its kernels."""
    return f". It ran on the CPU, since {samples[0].why_cpu}" if samples[0].why_cpu and visible_gpus() else ""


def is_quantized(spec: ModelSpec) -> bool:
    return any(stack.quantized for stack in spec.stacks.values())


def fits_in_float32(spec: ModelSpec) -> bool:
    """Whether a float32 copy is cheap enough to make for a stricter comparison."""
    size = sum(stack_bytes(replace(stack, dtype="float32").with_weights(Float())) for stack in spec.stacks.values())
    return size <= min(_LARGEST_FLOAT32_BYTES, host_memory().available // 2)


def require_finite(samples: Sequence[Sample], dtype: Dtype) -> None:
    if all(sample.logits.isfinite().all() for sample in samples):
        return
    if dtype == "float16":
        raise FailedPrecondition(
            "NON_FINITE_LOGITS", "The model overflows float16: its logits are not finite. Build it with dtype=bfloat16."
        )
    raise FailedPrecondition(
        "NON_FINITE_LOGITS", f"In {dtype} the model's logits are not finite. Its weights may be damaged."
    )


def _run(subject: Subject, long: bool) -> list[Sample]:
    spec, limits = subject.spec, subject.limits
    new_tokens = max(1, min(_NEW_TOKENS, limits.max_output_len, limits.max_seq_len // 2))
    prompts = gate_prompts(subject.folder, spec, limits, new_tokens)
    hard = long_prompts(prompts, spec, limits, new_tokens) if long else None
    try:
        samples = run_samples(subject, prompts, new_tokens, hard, picture=long)
    except (ResourceExhausted, torch.OutOfMemoryError):
        # The GPU may be serving, or one of several that the model is meant for.
        if BACKENDS[subject.backend].runs_engine or pick_device().device == "cpu":
            raise
        samples = run_samples(dataclasses.replace(subject, device="cpu"), prompts, new_tokens, hard, picture=long)
        samples = [dataclasses.replace(sample, why_cpu="the GPU has no room for it") for sample in samples]
    require_finite(samples, spec.decoder.dtype)
    return samples


def _require_match(comparison: Comparison, what: str, backend: str, dtype: Dtype) -> None:
    if mismatch := comparison.mismatch(backend, dtype):
        advice = (
            "If float16 overflows inside this model, dtype=bfloat16 will pass."
            if dtype == "float16"
            else "Please report this, with the model's config.json."
        )
        raise FailedPrecondition(
            "VERIFICATION_FAILED",
            f"{what} does not match the source model: {mismatch}. Nothing was published. {advice}",
        )

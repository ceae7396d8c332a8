"""The check that an artifact must pass to be published."""

import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from builder_service.verify.comparison import Comparison, compare
from builder_service.verify.prompts import gate_prompts
from builder_service.verify.reference import Reference
from builder_service.verify.samples import Sample, Subject, run_samples
from service_core.build_options import Backend, Dtype
from service_core.checkpoint.spec import ModelSpec, Quantization
from service_core.checkpoint.tensors import stack_tensors
from service_core.errors import FailedPrecondition
from service_core.manifest import Verification

_NEW_TOKENS = 8
_NOTABLE_LOSS = 0.1
_LARGEST_FLOAT32_BYTES = 8 << 30


@dataclass(frozen=True, kw_only=True)
class Original:
    """A source that transformers can run."""

    folder: Path
    merged_lora: Path | None
    # Converts it again into the given folder, unquantized and for `native`.
    convert: Callable[[Dtype, Path], Subject]


def smoke_test(subject: Subject, why: str) -> Verification:
    _run(subject)
    return Verification(
        kind="smoke", reason=f"{why}. The artifact generates, with finite logits", backend=subject.backend
    )


def verify(subject: Subject, original: Original, log: Callable[[str], None]) -> Verification:
    """The executors and the reference take turns, so that one model is in memory at a time."""
    spec = subject.spec
    dtype, quantized, small = spec.decoder.dtype, is_quantized(spec), fits_in_float32(spec)
    strict_dtype: Dtype = "float32" if small else dtype
    log(f"Running the artifact in the {subject.backend} executor")
    final, plain = _run(subject), None
    if quantized or strict_dtype != dtype or (small and subject.backend != "native"):
        log(f"Running the unquantized conversion in {strict_dtype}")
        folder = subject.folder.parent / "unquantized"
        plain = _run(original.convert(strict_dtype, folder))
        shutil.rmtree(folder)
    log("Running the source model under transformers")
    reference = Reference(original.folder, original.merged_lora, in_float32=small)
    if plain:
        _require_match(compare(plain, reference), "The conversion", "native", strict_dtype)
    comparison = compare(final, reference)
    if not quantized:
        _require_match(comparison, "The artifact", subject.backend, dtype)
    outcome = "the quantized artifact's loss is measured" if quantized else f"so does the artifact in {dtype}"
    reason = f"The conversion matches transformers in {strict_dtype}" + (f", and {outcome}" if plain else "")
    verification = describe(comparison, subject.backend, reason)
    if (loss := verification.loss or 0) > _NOTABLE_LOSS:
        cause = "Quantization" if quantized else f"Rounding to {dtype}"
        log(f"{cause} costs this model {loss:.2g} nats a token, which will show in its answers")
    return verification


def describe(comparison: Comparison, backend: Backend, reason: str) -> Verification:
    return Verification(
        kind="compared",
        reason=reason,
        backend=backend,
        positions=len(comparison.error),
        max_error=comparison.max_error.max().item(),
        top1_agreement=comparison.agrees.float().mean().item(),
        loss=comparison.divergence.mean().item(),
    )


def is_quantized(spec: ModelSpec) -> bool:
    return any(stack.quantization != Quantization() for stack in spec.stacks.values())


def fits_in_float32(spec: ModelSpec) -> bool:
    """Whether a float32 copy is cheap enough to make for a stricter comparison."""
    size = 4 * sum(math.prod(info.shape) for stack in spec.stacks.values() for info in stack_tensors(stack).values())
    memory = [psutil.virtual_memory().available, *(torch.cuda.mem_get_info()[:1] if torch.cuda.is_available() else ())]
    return size <= min(_LARGEST_FLOAT32_BYTES, min(memory) // 2)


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


def _run(subject: Subject) -> list[Sample]:
    spec, limits = subject.spec, subject.limits
    new_tokens = max(1, min(_NEW_TOKENS, limits.max_output_len, limits.max_seq_len // 2))
    samples = run_samples(subject, gate_prompts(subject.folder, spec, limits, new_tokens), new_tokens)
    require_finite(samples, spec.decoder.dtype)
    return samples


def _require_match(comparison: Comparison, what: str, backend: Backend, dtype: Dtype) -> None:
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

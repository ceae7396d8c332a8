"""Verifies a model that embeds or classifies, from texts to vectors."""

import dataclasses
import gc
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from builder_service.verify import gate
from builder_service.verify.pooled_reference import Case, PooledReference, chat_ids
from builder_service.verify.prompts import GATE_TEXTS
from builder_service.verify.reference import Original, uses_long_rope
from builder_service.verify.samples import Subject
from model_executors import BACKENDS, load_check, open_executor
from model_executors.native.devices import pick_device
from model_executors.pooled_probes import pooled_runs, run_pooled, spread_of
from model_formats.text.framing import Framing, read_framing
from model_formats.text.tokenizer import Tokenizer
from service_core.errors import FailedPrecondition, ResourceExhausted
from service_core.hardware.machine import visible_gpus
from service_core.options.build import Dtype
from service_core.options.load import LoadOptions
from service_core.store.load_sample import LoadSample, Probe
from service_core.store.manifest import Verification

# In units of the reference's own error in bfloat16, as for logits.
_ALLOWED: dict[Dtype, float] = {"bfloat16": 2.5, "float16": 1.0, "float32": 0.01}
# In units of the values' spread. Rounding them alone to bfloat16 moves them about this far.
_LEAST_NOISE = 2**-8
# The longest text is cut here. It passes a tile of the attention kernel, and a decoder's step.
_LONGEST = 320
_PROMPT = "query: "


class Trial(NamedTuple):
    """What an artifact made of some texts."""

    cases: list[Case]
    probes: list[Probe]
    values: torch.Tensor
    long_rope: bool
    why_cpu: str
    device: str


class Difference(NamedTuple):
    """`error` and `noise` are root mean squares over all values."""

    error: float
    noise: float
    max_error: float
    # For embeddings the mean cosine distance, and for logits the mean KL divergence.
    loss: float
    agreement: float | None

    def mismatch(self, dtype: Dtype) -> str | None:
        allowed = _ALLOWED[dtype] * self.noise
        if self.error <= allowed:
            return None
        return f"its outputs differ by {self.error:.3g}, and {dtype} rounding explains {allowed:.3g}"


def smoke_test(subject: Subject, why: str) -> Verification:
    trial = run_trial(subject)
    reason = f"{why}. The artifact gives finite outputs"
    return Verification(kind="smoke", reason=reason, backend=subject.backend, sample=_load_sample(subject, trial, 0))


def verify(
    subject: Subject, original: Original, tokenizer: Any, convert: gate.Convert | None, log: Callable[[str], None]
) -> Verification:
    """`tokenizer` is the source's, in transformers. The executors and the reference take turns in memory."""
    dtype, quantized, small = (
        subject.spec.decoder.dtype,
        gate.is_quantized(subject.spec),
        gate.fits_in_float32(subject.spec),
    )
    strict_dtype: Dtype = "float32" if small else dtype
    log(f"Running the artifact in the {subject.backend} executor")
    final, plain = run_trial(subject), None
    if convert and (quantized or strict_dtype != dtype):
        log(f"Running the unquantized conversion in {strict_dtype}")
        unquantized = convert(strict_dtype, subject.folder.with_name("unquantized"))
        plain = run_trial(unquantized)
        shutil.rmtree(unquantized.folder)
    log("Running the source model under transformers")
    expected = reference_values(subject, original, tokenizer, final)
    if plain:
        _require_match(compare(subject, plain, expected), "The conversion", strict_dtype)
    found = compare(subject, final, expected)
    if not quantized:
        _require_match(found, "The artifact", dtype)
    reason = (
        f"The artifact's loss is {found.loss:.2g}" if quantized else f"The artifact matches transformers in {dtype}"
    )
    reason += f", from {len(final.cases)} texts to their {'logits' if _has_labels(subject) else 'embeddings'}"
    reason += f"; the plain conversion matches in {strict_dtype}" if plain else ""
    noise = found.error if not quantized or load_check.rounds_activations(subject.spec) else found.noise
    return replace(describe(subject, final, found, reason), sample=_load_sample(subject, final, noise))


def describe(subject: Subject, trial: Trial, found: Difference, reason: str) -> Verification:
    return Verification(
        kind="compared",
        reason=reason + (f". It ran on the CPU, since {trial.why_cpu}" if trial.why_cpu and visible_gpus() else ""),
        backend=subject.backend,
        positions=len(trial.cases),
        max_error=found.max_error,
        top1_agreement=found.agreement,
        loss=found.loss,
    )


def run_trial(subject: Subject, texts: Sequence[str] = ()) -> Trial:
    """On these texts, or else on our own. The executor's memory is free again afterwards."""
    framing, tokenizer = read_framing(subject.folder / "tokenizer"), Tokenizer(subject.folder / "tokenizer")
    limit = subject.limits.max_input_len if texts else min(subject.limits.max_input_len, _LONGEST)
    second = GATE_TEXTS[0] if framing.only_pairs else None
    cases = [Case(framing.default_prompt, text, second, limit) for text in texts] or _cases(subject, framing, limit)
    framed = [_frame(case, framing, tokenizer, subject.spec.decoder.vocab_size) for case in cases]
    try:
        try:
            return _run(subject, cases, framed)
        except (ResourceExhausted, torch.OutOfMemoryError):
            if pick_device().device == "cpu":
                raise
        return _run(dataclasses.replace(subject, device="cpu"), cases, framed)._replace(why_cpu="the GPU has no room")
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def reference_values(
    subject: Subject, original: Original, tokenizer: Any, trial: Trial
) -> tuple[torch.Tensor, torch.Tensor]:
    """In float32, and in bfloat16."""
    reference = PooledReference(
        subject, original, tokenizer, in_float32=gate.fits_in_float32(subject.spec), long_rope=trial.long_rope
    )
    exact, rounded = (
        torch.stack([reference.values(case, dtype) for case in trial.cases])
        for dtype in (torch.float32, torch.bfloat16)
    )
    return exact, rounded


def compare(subject: Subject, trial: Trial, expected: tuple[torch.Tensor, torch.Tensor]) -> Difference:
    actual, (exact, rounded) = trial.values.double(), (each.double() for each in expected)
    agreement = None
    if not _has_labels(subject):
        loss = 1 - torch.cosine_similarity(actual, exact)
    else:
        # One logit is that of two outcomes.
        truth, ours = (torch.nn.functional.pad(x, (int(x.shape[1] == 1), 0)).log_softmax(-1) for x in (exact, actual))
        loss = (truth.exp() * (truth - ours)).sum(-1)
        agreement = (truth.argmax(-1) == ours.argmax(-1)).float().mean().item()
    least = _LEAST_NOISE * exact.square().mean().sqrt().item()
    error, noise = ((values - exact).square().mean().sqrt().item() for values in (actual, rounded))
    return Difference(
        error, max(noise, least), (actual - exact).abs().max().item(), max(loss.mean().item(), 0), agreement
    )


def _has_labels(subject: Subject) -> bool:
    return bool(subject.spec.decoder.pooler and subject.spec.decoder.pooler.labels)


def _cases(subject: Subject, framing: Framing, limit: int) -> list[Case]:
    """Enough that a model with one logit has a measurable noise. A chat is never cut, so its texts are short."""
    words = " ".join(GATE_TEXTS).split()
    texts = [" ".join(words[start : start + 1 + start // 4]) for start in range(0, 48, 4)]
    if framing.as_chat:
        # A classifier's template is for pairs, and may write nothing else.
        return [Case("", text, texts[1] if _has_labels(subject) else None, limit) for text in texts]
    long = " ".join(words * 4)
    cases = [Case("", text, None, limit) for text in (*texts, *GATE_TEXTS, long)]
    if _has_labels(subject):
        pairs = [(texts[3], GATE_TEXTS[1]), (GATE_TEXTS[0], long), (long, GATE_TEXTS[3])]
        return cases + [Case("", first, second, limit) for first, second in pairs]
    return [*cases, Case(framing.default_prompt or _PROMPT, GATE_TEXTS[1], None, limit)]


def _frame(case: Case, framing: Framing, tokenizer: Tokenizer, vocab_size: int) -> tuple[Probe, int]:
    """As the runtime does. Also gives the number of tokens that are not pooled."""
    if framing.as_chat and (chat := tokenizer.chat):
        messages = framing.messages(case.prompt, case.text, case.second)
        ids = chat_ids(lambda: tokenizer.encode(chat.render(messages, {"add_generation_prompt": False}), False))
        return Probe(prompt=framing.unpadded([token % vocab_size for token in ids[: case.limit]])), 0
    prompt, first, second = tokenizer.encode_many(
        [framing.cased(text) for text in (case.prompt, case.prompt + case.text, case.second or "")]
    )
    ids, second_start, _ = framing.frame(first, None if case.second is None else second, case.limit)
    if not 0 < len(ids) <= case.limit:
        raise FailedPrecondition("LIMIT_EXCEEDED", f"A text and its special tokens do not fit in {case.limit} tokens.")
    # A tokenizer's vocabulary can exceed its model's.
    kept = framing.unpadded([token % vocab_size for token in ids])
    probe = Probe(prompt=kept, second_start=second_start if second_start < len(ids) else 0)
    return probe, min(framing.unpooled_tokens(prompt), len(kept) - 1)


def _run(subject: Subject, cases: list[Case], framed: list[tuple[Probe, int]]) -> Trial:
    limits, probes = subject.limits, [probe for probe, _ in framed]
    tokens = 2 * sum(len(probe.prompt) + 2 * (limits.tokens_per_block or 64) for probe in probes)
    options = LoadOptions(
        device=subject.device,  # type: ignore[arg-type]
        max_batch_size=min(len(probes), limits.max_batch_size),
        lora_slots=1 if limits.max_lora_rank else None,
    )
    options = replace(options, **BACKENDS[subject.backend].least_memory(limits, tokens))
    rows: dict[int, torch.Tensor] = {}
    with closing(open_executor(subject.backend, subject.folder, limits, options)) as executor:
        for skipped in {skipped for _, skipped in framed}:
            places = [place for place, (_, own) in enumerate(framed) if own == skipped]
            values = run_pooled(executor, [probes[place] for place in places], skipped)
            rows |= zip(places, torch.from_numpy(values), strict=True)
        own = executor.capabilities
    ordered = torch.stack([rows[place] for place in range(len(probes))])
    return Trial(cases, probes, ordered, uses_long_rope(subject), own.device_reason, own.device)


def _load_sample(subject: Subject, trial: Trial, noise: float) -> LoadSample:
    places = [place for place, case in enumerate(trial.cases) if not case.prompt][::3]
    spread = spread_of(trial.values.numpy(), _has_labels(subject))
    runs = pooled_runs([trial.probes[place] for place in places], trial.values[places].numpy(), spread)
    return load_check.sample_of(subject.spec, subject.backend, trial.device, runs, noise)


def _require_match(found: Difference, what: str, dtype: Dtype) -> None:
    if mismatch := found.mismatch(dtype):
        advice = "If float16 overflows inside this model, dtype=bfloat16 will pass." if dtype == "float16" else ""
        raise FailedPrecondition(
            "VERIFICATION_FAILED",
            f"{what} does not match the source model: {mismatch}. Nothing was published. "
            + (advice or "Please report this, with the model's config.json."),
        )

"""Checks an artifact that is already in the store, on prompts of the user's choice."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from builder_service.sources import PROCESSOR_FILES
from builder_service.sources.hf.tokenizer import load_tokenizer
from builder_service.sources.hf.tokenizer_files import find_tokenizer
from builder_service.sources.pictures import adopt_processors_template
from builder_service.sources.text_references import TextReferences
from builder_service.sources.wanted import WANTED
from builder_service.verify import gate, pooled, prompts
from builder_service.verify.comparison import Comparison, compare
from builder_service.verify.reference import Original, Reference, uses_long_rope, why_no_reference
from builder_service.verify.samples import Sample, Subject, longest_prompt, run_samples
from builder_service.verify.text import verify_text
from model_executors.choice import choose_load_backend
from model_formats.pictures.settings import read_pictures
from service_core.errors import FailedPrecondition, InvalidArgument, refuse_all
from service_core.hardware.machine import this_machine
from service_core.locations import Locations
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions
from service_core.store import Store
from service_core.store.manifest import Artifact, Verification


class Question(msgspec.Struct, frozen=True, kw_only=True):
    prompt: list[str]
    max_tokens: int
    source: str | None
    merge_lora: str | None
    backend: str
    device: Literal["auto", "cpu", "cuda"]


class Answer(msgspec.Struct, frozen=True):
    prompt: str
    text: str
    token_ids: list[int]
    # The first generated token for which transformers prefers another.
    first_difference: int | None


class Report(msgspec.Struct, frozen=True, kw_only=True):
    artifact: str
    passed: bool
    problem: str | None
    verification: Verification
    prompts: list[Answer]

    def __str__(self) -> str:
        found = self.verification
        lines = []
        for answer in self.prompts:
            index = answer.first_difference
            verdict = "the same tokens" if index is None else f"another token at position {index}"
            lines += [f"{answer.prompt!r}", f"  -> {answer.text!r}", f"  transformers prefers {verdict}"]
        if self.prompts:
            lines.append(
                f"{found.positions} positions in the {found.backend} executor: largest logit error "
                f"{found.max_error:.3g}, same top token at {found.top1_agreement:.1%}, KL divergence "
                f"{found.loss:.3g} nats"
            )
        else:
            lines.append(f"{found.positions} texts: largest error {found.max_error:.3g}, loss {found.loss:.3g}")
        lines.append(f"{'PASSED' if self.passed else 'FAILED'}: {found.reason}")
        return "\n".join(lines)


def check_published(
    store: Store, home: Path, artifact: Artifact, question: Question, log: Callable[[str], None]
) -> Report:
    # Beside the store, its files can be linked rather than copied.
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home, prefix="verify-") as scratch:
        log("Fetching the source model and the artifact")
        original = _fetch_original(store, home, artifact, question, Path(scratch))
        subject = _lay_out(store, artifact, question, Path(scratch) / "artifact")
        if artifact.manifest.options.task:
            return _check_pooled(artifact, original, subject, question)
        texts = question.prompt or list(prompts.GATE_TEXTS)
        if subject.spec.mel_bins:
            if question.prompt:
                raise InvalidArgument("INVALID_PROMPT", "This model is verified on made-up sounds. Leave out --prompt.")
            texts = [f"made-up sound {number}" for number in range(1, len(texts) + 1)]
        log(f"Running the artifact in the {subject.backend} executor")
        samples = run_samples(subject, _encode(subject, question), question.max_tokens, picture=not question.prompt)
        if samples[-1].shown:
            texts = [*texts, "a made-up picture"]
            original = original._replace(tokenizer=_text_references(original).pretrained)
        gate.require_finite(samples, subject.spec.decoder.dtype)
        log("Running the source model under transformers")
        small = gate.fits_in_float32(subject.spec)
        comparison = compare(samples, Reference(original, in_float32=small, long_rope=uses_long_rope(subject)))
        problem, reason = _judge(subject, comparison.mismatch(subject.backend, subject.spec.decoder.dtype))
        if mismatch := _text_mismatch(artifact, original, subject):
            problem, reason = mismatch, mismatch
        return Report(
            artifact=artifact.reference,
            passed=problem is None,
            problem=problem,
            verification=gate.describe(comparison, subject.backend, reason + gate.cpu_note(samples)),
            prompts=_answers(subject, texts, samples, comparison),
        )


def _text_references(original: Original) -> TextReferences:
    options = BuildOptions(merge_lora=str(original.merged_lora) if original.merged_lora else None)
    return load_tokenizer(find_tokenizer(original.folder, options)[0]).references


def _check_pooled(artifact: Artifact, original: Original, subject: Subject, question: Question) -> Report:
    trial = pooled.run_trial(subject, question.prompt)
    expected = pooled.reference_values(subject, original, _text_references(original).pretrained, trial)
    found = pooled.compare(subject, trial, expected)
    problem, reason = _judge(subject, found.mismatch(subject.spec.decoder.dtype))
    verification = pooled.describe(subject, trial, found, reason)
    return Report(
        artifact=artifact.reference, passed=not problem, problem=problem, verification=verification, prompts=[]
    )


def _fetch_original(store: Store, home: Path, artifact: Artifact, question: Question, scratch: Path) -> Original:
    manifest = artifact.manifest
    if not question.source and (why := why_no_reference(manifest.source.format)):
        raise FailedPrecondition("NO_REFERENCE", f"{why}. Name the same model in Hugging Face's format with --source.")
    if manifest.options.merge_lora and not question.merge_lora:
        raise InvalidArgument("NO_REFERENCE", "The build merged an adapter. Say where it is with --merge-lora.")

    def fetch(field: str, location: str, revision: str = "") -> tuple[Path, str]:
        # The user's own process may read whatever the user may.
        locations = Locations(store, home / "cache", [Path("/")], [location])
        location = str(Path(location).absolute()) if Path(location).exists() else location
        # The artifact keeps a copy of those that its build read.
        kept = {file.path for file in manifest.files}
        processor = {name for name in PROCESSOR_FILES if field == "source" and f"source/{name}" in kept}

        def wanted(names: list[str]) -> list[str]:
            return [*WANTED[field](names), *processor.intersection(names)]

        fetched = locations.fetch(location, scratch / field, revision=revision, wanted=wanted)
        return fetched.path, fetched.digest

    origin = artifact.origin
    source, digest = (
        fetch("source", question.source) if question.source else fetch("source", origin.location, origin.revision)
    )
    if not question.source and digest != manifest.source.digest:
        raise FailedPrecondition(
            "SOURCE_CHANGED",
            f"{origin.location} has changed since the build. To compare all the same, give it as --source.",
        )
    return Original(source, fetch("merge_lora", question.merge_lora)[0] if question.merge_lora else None)


def _lay_out(store: Store, artifact: Artifact, question: Question, folder: Path) -> Subject:
    manifest = artifact.manifest
    choice = choose_load_backend(
        manifest, LoadOptions(backend=question.backend, device=question.device), this_machine()
    )
    store.blobs.materialize(manifest.files, folder)
    return Subject(folder=folder, backend=choice.backend, limits=manifest.limits, device=question.device)


def _encode(subject: Subject, question: Question) -> list[list[int]]:
    spec, limits, new_tokens = subject.spec, subject.limits, question.max_tokens
    most = min(limits.max_output_len, limits.max_seq_len - 1)
    if not 1 <= new_tokens <= most:
        raise InvalidArgument("LIMIT_EXCEEDED", f"--max-tokens is {new_tokens}; this artifact allows 1 to {most}.")
    if not question.prompt:
        return prompts.gate_prompts(subject.folder, spec, limits, new_tokens)
    encoded, longest = prompts.encode(subject.folder, question.prompt), longest_prompt(spec, limits, new_tokens)
    complaints = [
        f"prompt {number} has {len(ids)} tokens, and 1 to {longest} fit"
        for number, ids in enumerate(encoded, 1)
        if not 1 <= len(ids) <= longest
    ]
    refuse_all("LIMIT_EXCEEDED", "Cannot verify", complaints)
    return encoded


def _judge(subject: Subject, problem: str | None) -> tuple[str | None, str]:
    if gate.is_quantized(subject.spec):
        return None, "The artifact is quantized, so its loss is reported and not judged"
    dtype = subject.spec.decoder.dtype
    if problem:
        return problem, f"The artifact does not match transformers: {problem}"
    return None, f"The artifact matches transformers in {dtype}"


def _text_mismatch(artifact: Artifact, original: Original, subject: Subject) -> str | None:
    """None too if the tokenizer came from elsewhere than `original`."""
    if artifact.manifest.source.format != "hf" or artifact.manifest.options.tokenizer:
        return None
    references = _text_references(original)
    if read_pictures(subject.folder / "tokenizer"):
        adopt_processors_template(references.pretrained, original.folder, original.merged_lora)
    try:
        verify_text(subject.folder, references)
    except FailedPrecondition as error:
        return error.message
    return None


def _answers(subject: Subject, texts: list[str], samples: list[Sample], comparison: Comparison) -> list[Answer]:
    tokenizer = prompts.load_tokenizer(subject.folder / "tokenizer")
    agreements = comparison.agrees.split([len(sample.logits) for sample in samples])
    answers = []
    for text, sample, agrees in zip(texts, samples, agreements, strict=True):
        differences = (~agrees[-len(sample.generated) :]).nonzero()
        first = int(differences[0]) if len(differences) else None
        answers.append(Answer(text, tokenizer.decode(sample.generated), sample.generated, first))
    return answers

"""The second child: convert, quantize, compile, verify, publish."""

import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from builder_service.calibrate.calibration import measure_ranges
from builder_service.calibrate.quantize import needs_quantizing, quantize
from builder_service.compile.engine_only import build_engine_only
from builder_service.compile.engines import Compiled, compile_engines
from builder_service.compile.obstacles import engine_obstacles, memory_obstacles, unapplied_engine_options
from builder_service.convert import Conversion, plan_conversion
from builder_service.drafters.acceptance import with_acceptance
from builder_service.drafters.plan import plan_drafter
from builder_service.job.cache import Built, find_built, shaping_options
from builder_service.job.child import Job, run_child
from builder_service.job.fetch import require_unchanged
from builder_service.job.publish import publish
from builder_service.queue.builds import RANDOM_SCHEME, Result
from builder_service.sources.detect import open_source
from builder_service.sources.dialect import dialect_notes
from builder_service.sources.text_references import TextReferences
from builder_service.sources.trtllm.files import find_files
from builder_service.verify import pooled
from builder_service.verify.gate import smoke_test, verify
from builder_service.verify.reference import Original, why_no_reference
from builder_service.verify.samples import Subject
from builder_service.verify.text import verify_text
from model_executors import REFERENCE_BACKEND
from model_executors.choice import Choice, choose_build_backend, engine_is_optional, setback
from service_core.digests import digest_bytes, digest_value
from service_core.errors import ServiceError
from service_core.hardware.target import Target
from service_core.options.build import BuildOptions, Dtype, Limits
from service_core.processes.channel import Channel
from service_core.store.artifacts import encode_manifest
from service_core.store.manifest import Manifest, SourceInfo, Verification
from service_core.textfiles import read_json


def main(channel: Channel) -> None:
    run_child(channel, lambda job: _Pipeline(job).run())


class _Product(NamedTuple):
    """What the manifest says about a filled folder."""

    format: str
    architecture: str
    options: BuildOptions
    target: Target | None
    compiled: Compiled
    native_can_serve: bool


class _Pipeline:
    def __init__(self, job: Job) -> None:
        assert job.order.prepared
        self._job = job
        self._prepared = job.order.prepared
        self._inputs = self._prepared.inputs
        self._folder = job.folder / "artifact"
        source = self._inputs["source"].path
        self._source = source if source.startswith(RANDOM_SCHEME) else Path(source)
        paths = {field: self._inputs[field].path for field in self._inputs.keys() - {"source"}}
        self._asked = replace(job.submission.options, **paths)
        # "none" only says how the source is read, so equal files get the digest that they have without it.
        self._options = replace(self._asked, quantization=None) if self._asked.quantization == "none" else self._asked
        self._machine = job.order.machine
        self._timing_caches = job.order.cache_folder / "timing"
        # Shown again by each build that reuses this one.
        self._notes: list[str] = []
        # True while the build tries an engine that it can do without.
        self._can_fall_back = False
        # Why an engine has failed. The build then goes on with `native`.
        self._setbacks: list[str] = []
        # Kept from the conversion, since opening a source can take many seconds.
        self._references: TextReferences | None = None

    def run(self) -> Result:
        try:
            return self._attempt()
        except ServiceError as error:
            if not (self._can_fall_back and (cause := setback(error))):
                raise
        self._setbacks = [cause]
        shutil.rmtree(self._folder)
        return self._attempt()

    def _attempt(self) -> Result:
        job = self._job
        with nullcontext() if self._setbacks else find_built(job, self._prepared.key) as found:
            if found:
                built, manifest = found[0], found[1].manifest
                self._note_target(manifest.target if manifest.native_can_serve else None)
                job.log("An equal build was made before, but not verified; reusing it")
                job.store.blobs.materialize(manifest.files, self._folder, job.progress)
            else:
                built, manifest = self._build()
            verification = self._verify(manifest)
            require_unchanged(job, self._inputs)
            return publish(job, self._prepared, built, manifest, verification, None if found else self._folder)

    def _build(self) -> tuple[Built, Manifest]:
        job = self._job
        job.begin("convert", "Converting")
        product = self._build_engine_only() or self._convert()
        for note in dialect_notes(self._folder / "tokenizer"):
            self._notes.append(note)
            job.log(note)
        weights = [self._inputs[field].weights_digest for field in ("source", "merge_lora") if field in self._inputs]
        manifest = Manifest(
            source=SourceInfo(
                format=product.format, architecture=product.architecture, digest=self._inputs["source"].digest
            ),
            options=shaping_options(product.options, self._inputs),
            limits=product.compiled.limits,
            target=product.target,
            native_can_serve=product.native_can_serve,
            weights_digest=digest_value(weights),
            files=job.store.blobs.describe(self._folder),
        )
        digest = digest_bytes(encode_manifest(manifest))
        return Built(digest=digest, notes=tuple(self._notes), unapplied_options=product.compiled.unapplied), manifest

    def _build_engine_only(self) -> _Product | None:
        if not isinstance(self._source, Path):
            return None
        options = self._options
        try:
            only = build_engine_only(
                self._source, options, self._machine, self._folder, self._timing_caches, self._job.log
            )
        except ServiceError as error:
            # Only trying shows whether TensorRT-LLM's converter knows a model.
            may_convert = engine_is_optional(options) and not find_files(self._source)
            if not (may_convert and (cause := setback(error))):
                raise
            self._setbacks = [cause]
            shutil.rmtree(self._folder, ignore_errors=True)
            return None
        if only is None:
            return None
        self._note(only.choice, only.notes)
        options = replace(only.options, implementation="auto")
        return _Product(only.format, only.architecture, options, only.choice.target, only.compiled, False)

    def _convert(self) -> _Product:
        conversion = plan_conversion(self._source, self._asked)
        self._references = conversion.source.text_references
        drafter = self._options.drafter and plan_drafter(self._options.drafter, self._source, conversion)
        # A model may need prompt tables without the build asking for them.
        needed = replace(self._options, max_virtual_tokens=conversion.limits.max_virtual_tokens)
        obstacles = self._setbacks or engine_obstacles(conversion.spec, needed, self._machine)
        if conversion.source.write_tower:
            obstacles = [*obstacles, "it runs no vision tower (backend=trtllm builds the text half)"]
        if not obstacles and engine_is_optional(needed):
            obstacles = memory_obstacles(conversion.spec, conversion.limits, needed, self._machine)
        choice = choose_build_backend(needed, obstacles, self._machine)
        self._note_target(choice.target)
        self._note(choice, conversion.notes)
        conversion.write(self._folder, self._job.progress)
        if drafter:
            drafter.write(self._folder)
        self._quantize(conversion)
        compiled = self._compile(conversion.limits, choice.target)
        # A tuned artifact's digest does not depend on whether the build asked for that.
        implementation = "transformers" if conversion.spec.decoder.hf_model else "auto"
        options = replace(self._options, backend=choice.backend, dtype=conversion.dtype, implementation=implementation)
        options = replace(options, task=pooler.task if (pooler := conversion.spec.decoder.pooler) else None)
        return _Product(conversion.format, self._architecture(conversion), options, choice.target, compiled, True)

    def _note_target(self, target: Target | None) -> None:
        self._can_fall_back = target is not None and engine_is_optional(self._options)

    def _note(self, choice: Choice, notes: Sequence[str]) -> None:
        self._notes = [f"The backend is {choice.backend}: {choice.reason}", *notes]
        for note in self._notes:
            self._job.log(note)

    def _quantize(self, conversion: Conversion) -> None:
        if needs_quantizing(conversion.spec, self._options):
            self._job.begin("quantize", "Quantizing")
            prompts, progress = self._options.calibration_prompts, partial(self._job.progress, unit="prompts")
            calibrate = partial(measure_ranges, self._folder, prompts, conversion.limits, progress, self._job.log)
            quantize(self._folder / "checkpoint", self._options, calibrate, self._job.progress)

    def _compile(self, limits: Limits, target: Target | None) -> Compiled:
        if target is None:
            return Compiled(limits, unapplied_engine_options(self._options))
        self._job.begin("compile", f"Compiling for {target}")
        return compile_engines(self._folder, self._options, limits, target, self._timing_caches, self._job.log)

    def _architecture(self, conversion: Conversion) -> str:
        config = read_json(Path(self._source) / "config.json") if conversion.format == "hf" else {}
        return str(config.get("model_type", conversion.spec.decoder.architecture))

    def _verify(self, manifest: Manifest) -> Verification:
        if not self._options.verify:
            return Verification(kind="skipped", reason="The build set verify=false")
        self._job.begin("verify", "Verifying")
        references = None
        if manifest.native_can_serve:
            references = self._references or open_source(self._source, self._asked).text_references
        text = references and verify_text(self._folder, references)
        subject = Subject(folder=self._folder, backend=manifest.options.backend, limits=manifest.limits)
        if why := why_no_reference(manifest.source.format):
            verification = (pooled.smoke_test if manifest.options.task else smoke_test)(subject, why)
        else:
            lora = Path(self._options.merge_lora) if self._options.merge_lora else None
            convert = self._convert_plainly if manifest.native_can_serve else None
            original = Original(Path(self._source), lora, references and references.pretrained)
            if manifest.options.task and references:
                verification = pooled.verify(subject, original, references.pretrained, convert, self._job.log)
            else:
                verification = verify(subject, original, convert, self._job.log)
        if text:
            verification = replace(verification, reason=f"{verification.reason}. {text}")
        if self._options.drafter:
            verification = with_acceptance(verification, subject, self._job.log)
        self._job.log(verification.reason)
        return verification

    def _convert_plainly(self, dtype: Dtype, folder: Path) -> Subject:
        options = replace(
            self._options, dtype=dtype, quantization=None, kv_cache_quantization=None, calibration_prompts=()
        )
        conversion = plan_conversion(self._source, options, weight_only=True)
        conversion.write(folder, self._job.progress)
        return Subject(folder=folder, backend=REFERENCE_BACKEND, limits=conversion.limits)

"""The second child: convert, quantize, compile, verify, publish."""

from pathlib import Path

from msgspec.structs import replace

from builder_service.builds import RANDOM_SCHEME, Result
from builder_service.compile.engines import compile_engines
from builder_service.compile.obstacles import engine_obstacles, unapplied_engine_options
from builder_service.convert import Conversion, plan_conversion
from builder_service.job.cache import Built, find_built, shaping_options
from builder_service.job.child import Job, run_child
from builder_service.job.publish import publish
from builder_service.verify.gate import Original, smoke_test, verify
from builder_service.verify.reference import why_no_reference
from builder_service.verify.samples import Subject
from service_core.build_options import Dtype, Limits
from service_core.channel import Channel
from service_core.digests import digest_bytes, digest_value
from service_core.errors import Unimplemented
from service_core.manifest import Manifest, SourceInfo, Verification
from service_core.store.artifacts import encode_manifest
from service_core.store.blobs import describe_folder
from service_core.target import Choice, choose_build_backend
from service_core.textfiles import read_json


def main(channel: Channel) -> None:
    run_child(channel, lambda job: _Pipeline(job).run())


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
        self._options = replace(job.submission.options, **paths)

    def run(self) -> Result:
        job = self._job
        with find_built(job, self._prepared.key) as found:
            if found:
                built, manifest = found[0], found[1].manifest
                job.log("An equal build was made before, but not verified; reusing it")
                job.store.blobs.materialize(manifest.files, self._folder, job.progress)
            else:
                built, manifest = self._build()
            verification = self._verify(manifest)
            return publish(job, self._prepared, built, manifest, verification, None if found else self._folder)

    def _build(self) -> tuple[Built, Manifest]:
        job, options = self._job, self._options
        job.begin("convert", "Converting")
        conversion = plan_conversion(self._source, options)
        machine = job.order.machine
        choice = choose_build_backend(options, engine_obstacles(conversion.spec, options, machine), machine)
        notes = (f"The backend is {choice.backend}: {choice.reason}", *conversion.notes)
        for note in notes:
            job.log(note)
        conversion.write(self._folder, job.progress)
        self._quantize(conversion)
        limits, unapplied = self._compile(conversion.limits, choice)
        manifest = self._manifest(conversion, choice, limits)
        return Built(digest=digest_bytes(encode_manifest(manifest)), notes=notes, unapplied_options=unapplied), manifest

    def _quantize(self, conversion: Conversion) -> None:
        options = self._options
        if (options.quantization or options.kv_cache_quantization) and not conversion.spec.decoder.random_weights:
            raise Unimplemented("OPTION_UNSUPPORTED", "quantization and kv_cache_quantization are not supported.")

    def _compile(self, limits: Limits, choice: Choice) -> tuple[Limits, dict[str, str]]:
        if choice.target is None:
            return limits, unapplied_engine_options(self._options)
        self._job.begin("compile", f"Compiling for {choice.target}")
        timing_caches = self._job.order.cache_folder / "timing"
        compiled = compile_engines(self._folder, self._options, limits, choice.target, timing_caches, self._job.log)
        return compiled.limits, compiled.unapplied

    def _manifest(self, conversion: Conversion, choice: Choice, limits: Limits) -> Manifest:
        weights = [self._inputs[field].weights_digest for field in ("source", "merge_lora") if field in self._inputs]
        return Manifest(
            source=SourceInfo(
                format=conversion.format,
                architecture=self._architecture(conversion),
                digest=self._inputs["source"].digest,
            ),
            options=replace(
                shaping_options(self._options, self._inputs), backend=choice.backend, dtype=conversion.dtype
            ),
            limits=limits,
            target=choice.target,
            weights_digest=digest_value(weights),
            files=describe_folder(self._folder),
        )

    def _architecture(self, conversion: Conversion) -> str:
        config = read_json(Path(self._source) / "config.json") if conversion.format == "hf" else {}
        return str(config.get("model_type", conversion.spec.decoder.architecture))

    def _verify(self, manifest: Manifest) -> Verification:
        if not self._options.verify:
            return Verification(kind="skipped", reason="The build set verify=false")
        self._job.begin("verify", "Verifying")
        subject = Subject(
            folder=self._folder, backend="trtllm" if manifest.target else "native", limits=manifest.limits
        )
        if why := why_no_reference(manifest.source.format, Path(self._source)):
            verification = smoke_test(subject, why)
        else:
            lora = Path(self._options.merge_lora) if self._options.merge_lora else None
            original = Original(folder=Path(self._source), merged_lora=lora, convert=self._convert_plainly)
            verification = verify(subject, original, self._job.log)
        self._job.log(verification.reason)
        return verification

    def _convert_plainly(self, dtype: Dtype, folder: Path) -> Subject:
        options = replace(
            self._options, dtype=dtype, quantization=None, kv_cache_quantization=None, calibration_prompts=()
        )
        conversion = plan_conversion(self._source, options)
        conversion.write(folder, self._job.progress)
        return Subject(folder=folder, backend="native", limits=conversion.limits)

"""The first child: fetches, and ends the build if an equal one was made before. It imports no torch."""

from pathlib import Path

from builder_service import sources
from builder_service.builds import Result
from builder_service.job.cache import build_key, find_built
from builder_service.job.child import Job, run_child
from builder_service.job.messages import AskForKey, Input, Prepared
from builder_service.job.publish import publish
from service_core.adapters.files import wanted_adapter_files
from service_core.channel import Channel
from service_core.digests import digest_value
from service_core.locations import Locations, Wanted

WANTED: dict[str, Wanted] = {
    "source": sources.wanted_files,
    "tokenizer": sources.wanted_tokenizer_files,
    "merge_lora": wanted_adapter_files,
}
_NOT_WEIGHTS = (".json", ".jinja", ".txt", ".model", ".spm", ".tiktoken")


def main(channel: Channel) -> None:
    run_child(channel, _prepare)


def _prepare(job: Job) -> Prepared | Result:
    job.begin("fetch", f"Fetching {job.submission.source}")
    inputs = _fetch(job)
    prepared = Prepared(key=build_key(job.order, inputs), inputs=inputs)
    if result := _reuse(job, prepared):
        return result
    job.ask(AskForKey(prepared.key))
    return _reuse(job, prepared) or prepared


def _fetch(job: Job) -> dict[str, Input]:
    order, submission = job.order, job.submission
    locations = Locations(job.store, order.cache_folder, list(map(Path, order.allowed_roots)), order.allowed_buckets)
    # A random source is its own name.
    name = digest_value(submission.source)
    inputs = {"source": Input(submission.source, name, name)}
    for field, location in submission.locations.items():
        fetched = locations.fetch(
            location,
            job.folder / field,
            revision=submission.revision if field == "source" else "",
            wanted=WANTED[field],
            progress=job.progress,
        )
        weights = sorted(digest for path, digest in fetched.files.items() if not path.endswith(_NOT_WEIGHTS))
        inputs[field] = Input(str(fetched.path), fetched.digest, digest_value(weights), fetched.revision)
    return inputs


def _reuse(job: Job, prepared: Prepared) -> Result | None:
    with find_built(job, prepared.key) as found:
        if found is None:
            return None
        built, artifact = found
        if job.submission.options.verify and artifact.verification.kind == "skipped":
            return None
        for note in ("An equal build was made before; reusing it", *built.notes):
            job.log(note)
        return publish(job, prepared, built, artifact.manifest, artifact.verification, None)

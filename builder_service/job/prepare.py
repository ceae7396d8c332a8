"""The first child: fetches, and ends the build if an equal one was made before. It imports no torch."""

from builder_service.job.cache import build_key, find_built
from builder_service.job.child import Job, run_child
from builder_service.job.fetch import fetch_inputs
from builder_service.job.messages import AskForKey, Prepared
from builder_service.job.publish import publish
from builder_service.queue.builds import Result
from service_core.processes.channel import Channel


def main(channel: Channel) -> None:
    run_child(channel, _prepare)


def _prepare(job: Job) -> Prepared | Result:
    job.begin("fetch", f"Fetching {job.submission.source}")
    inputs = fetch_inputs(job)
    prepared = Prepared(key=build_key(job.order, inputs), inputs=inputs)
    if result := _reuse(job, prepared):
        return result
    job.ask(AskForKey(prepared.key))
    return _reuse(job, prepared) or prepared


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

"""Blobs, then the manifest, then the tag: a crash in between leaves only garbage."""

from pathlib import Path

from msgspec.structs import replace

from builder_service.job.cache import Built, built_records
from builder_service.job.child import Job
from builder_service.job.messages import AskToPublish, Prepared
from builder_service.queue.builds import Result
from service_core.errors import FailedPrecondition
from service_core.store.manifest import Manifest, Origin, Verification
from service_core.store.references import parse_tag


def publish(
    job: Job, prepared: Prepared, built: Built, manifest: Manifest, verification: Verification, folder: Path | None
) -> Result:
    """`folder` holds a new artifact's files. For one from the cache it is None, and the caller holds the digest."""
    check_loss(verification, job.submission.options.max_loss)
    tag = parse_tag(job.submission.name)
    origin = Origin(job.submission.source, prepared.inputs["source"].revision)
    job.begin("publish", f"Publishing {tag} as {built.digest}")
    with job.store.hold([built.digest, *(file.digest for file in manifest.files)]) as lease:
        if folder:
            job.store.blobs.put(manifest.files, folder, job.progress)
        job.store.artifacts.register(manifest, tag.name, origin, verification)
        built_records(job.store).put(prepared.key, built)
        artifact = job.store.artifacts.get(f"{tag.name}@{built.digest}")
        artifact = replace(artifact, tags=tuple(sorted({*artifact.tags, tag.tag})))
        result = Result(artifact=artifact, cached=folder is None, unapplied_options=built.unapplied_options)
        lease.check()
        job.ask(AskToPublish(result))
    return result


def check_loss(verification: Verification, max_loss: float | None) -> None:
    if max_loss is None:
        return
    if verification.loss is None:
        raise FailedPrecondition(
            "LOSS_UNKNOWN", f"max_loss cannot be checked ({verification.reason}). Leave it out to build all the same."
        )
    if verification.loss > max_loss:
        raise FailedPrecondition(
            "LOSS_TOO_HIGH",
            f"The artifact's loss against the source model is {verification.loss:.4g} nats, above "
            f"max_loss={max_loss:g}. Quantize less, calibrate on prompts like yours, or raise max_loss.",
        )

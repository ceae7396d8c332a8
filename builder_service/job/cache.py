"""The build cache: which artifact equal content and options gave before."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata, util
from pathlib import Path

import msgspec

import builder_service
import model_executors
import model_formats
import service_core
from builder_service.job.child import Job
from builder_service.job.messages import Input, Order
from model_executors.choice import build_target
from service_core.digests import digest_file, digest_value
from service_core.errors import DataLoss, NotFound
from service_core.options.build import BuildOptions
from service_core.store import Store
from service_core.store.manifest import Artifact
from service_core.store.records import Records
from service_core.store.references import Pinned

BUILD_KEYS = "build-keys"


class Built(msgspec.Struct, frozen=True, kw_only=True):
    digest: str
    notes: tuple[str, ...]
    unapplied_options: dict[str, str]


def built_records(store: Store) -> Records[Built]:
    return store.records(BUILD_KEYS, Built)


def digest_builder() -> str:
    """All code that converts, calibrates or verifies, and the calibration text: no change leaves a stale result."""
    packages = [
        Path(package.__file__ or "").parent
        for package in (builder_service, model_executors, model_formats, service_core)
    ]
    code = {
        path.relative_to(package.parent).as_posix(): digest_file(path)
        for package in packages
        for path in package.rglob("*")
        if path.suffix in (".py", ".txt")
    }
    # Without Pillow, a build leaves the vision tower out.
    return digest_value([code, metadata.version("transformers"), util.find_spec("PIL") is not None])


def shaping_options(options: BuildOptions, inputs: dict[str, Input]) -> BuildOptions:
    """The options as far as they shape the artifact, with content in place of locations."""
    contents = {field: inputs[field].digest for field in inputs.keys() - {"source"}}
    return msgspec.structs.replace(options, verify=True, max_loss=None, **contents)


def build_key(order: Order, inputs: dict[str, Input]) -> str:
    options = order.submission.options
    target = build_target(options, order.machine)
    # With several ranks, the choice of backend depends on whether they must run here, and can.
    ranks = (options.verify, len(order.machine.gpus)) if target and options.tp * options.pp > 1 else None
    parts = [inputs["source"].digest, shaping_options(options, inputs), order.builder_digest, target, ranks]
    return digest_value(parts).removeprefix("sha256:")


@contextmanager
def find_built(job: Job, key: str) -> Iterator[tuple[Built, Artifact] | None]:
    """What this key gave before, held against garbage collection; None if that is gone or known to be damaged."""
    if (built := built_records(job.store).unless_damaged(key)) is None:
        yield None
        return
    with job.store.hold([built.digest]):
        try:
            artifact = job.store.artifacts.describe(Pinned("", built.digest), [])
        except (NotFound, DataLoss):
            artifact = None
        yield (built, artifact) if artifact and all(map(job.store.blobs.has, artifact.manifest.files)) else None

"""Brings a build's source, tokenizer, adapter and drafter to this machine."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from builder_service import sources
from builder_service.job.child import Job
from builder_service.job.messages import Input
from builder_service.planning.preview import check_features, preview_config
from builder_service.sources.quantized.schemes import SETTINGS_FILES
from builder_service.sources.wanted import WANTED
from model_executors.choice import build_target
from model_formats.adapters.files import wanted_adapter_files
from model_formats.families.hf_config import HfConfig
from model_formats.pictures.families import TOWERS
from service_core.digests import digest_value
from service_core.errors import Aborted, Unavailable
from service_core.locations import Fetched, Locations
from service_core.store.blobs import describe_folder
from service_core.store.manifest import digest_files
from service_core.store.uploads import UPLOAD_SCHEME
from service_core.textfiles import read_json

_NOT_WEIGHTS = (".json", ".jinja", ".txt", ".model", ".spm", ".tiktoken")
_QUICKLY_HASHED_BYTES = 1 << 30


def fetch_inputs(job: Job) -> dict[str, Input]:
    # A random source is its own name.
    name = digest_value(job.submission.source)
    fetched = {field: _fetch(job, field, preview=field == "source") for field in job.submission.locations}
    return {"source": Input(job.submission.source, name, name)} | fetched


def require_unchanged(job: Job, inputs: dict[str, Input]) -> None:
    """Sources are read in place, or through links. If one changed, the result would be cached under the wrong key."""
    for field, location in job.submission.locations.items():
        if Path(location).is_absolute() and _fetch(job, field) != inputs[field]:
            raise Aborted("SOURCE_CHANGED", f"{location} changed during the build. Build it once it is complete.")
        if location.startswith((UPLOAD_SCHEME, "s3://")):
            copied = digest_files(describe_folder(job.folder / field))
            if copied != inputs[field].digest:
                # The next try fetches it again, and so mends the copy or names the damaged blob.
                raise Unavailable("SOURCE_DAMAGED", f"The copy of {location} was damaged during the build.")


def _fetch(job: Job, field: str, preview: bool = False) -> Input:
    order, submission = job.order, job.submission
    locations = Locations(job.store, order.cache_folder, list(map(Path, order.allowed_roots)), order.allowed_buckets)

    def wanted(names: list[str]) -> Sequence[str]:
        chosen = WANTED[field](names)
        if field != "source" or not sources.is_hugging_face(chosen):
            return chosen
        if preview:
            _preview(job, locations, chosen)
        return [*chosen, *_processor_files(job, locations, names)]

    fetched = locations.fetch(
        submission.locations[field],
        job.folder / field,
        revision=submission.revision if field == "source" else "",
        wanted=wanted,
        progress=job.progress,
        log=job.log,
    )
    return Input(str(fetched.path), fetched.digest, _weights_digest(field, fetched.files), fetched.revision)


def _weights_digest(field: str, files: dict[str, str]) -> str:
    if field == "merge_lora":
        # Its config, too, decides the merged weights.
        return digest_value({name: files[name] for name in wanted_adapter_files(list(files))})
    return digest_value(sorted(digest for name, digest in files.items() if not name.endswith(_NOT_WEIGHTS)))


def _processor_files(job: Job, locations: Locations, names: list[str]) -> list[str]:
    """They are part of the source only for a model with a vision tower, so that other models keep their digests."""
    if not (processor := [name for name in sources.PROCESSOR_FILES if name in names]):
        return []
    with _small_files(job, locations, ["config.json"]) as found:
        config = HfConfig(read_json(found.path / "config.json"))
    model_type = config.get("model_type", str, "")
    if model_type == "whisper":
        with _small_files(job, locations, processor) as found:
            check_features(config, found.path)
    return processor if model_type in TOWERS else []


def _preview(job: Job, locations: Locations, names: Sequence[str]) -> None:
    """Refuse by the config before the weights are fetched. A small folder is left to the converter.

    That reports the faults of the config and of the tensors together.
    """
    submission, location = job.submission, job.submission.source
    kind = locations.check(location, submission.revision)
    files = [Path(location, name) for name in names] if kind == "path" else []
    size = sum(file.stat().st_size for file in files if file.exists())
    if kind in ("hub", "s3") or size > _QUICKLY_HASHED_BYTES:
        upstream_converts = build_target(submission.options, job.order.machine) is not None
        settings = [name for name in ("config.json", *SETTINGS_FILES) if name in names]
        with _small_files(job, locations, settings) as found:
            tensor_names = partial(_tensor_names, job, locations, names)
            preview_config(found.path / "config.json", submission.options, upstream_converts, tensor_names)


def _tensor_names(job: Job, locations: Locations, names: Sequence[str]) -> list[str]:
    """Empty where only the whole of the weights would tell, as with a single `.bin` file."""
    weights, shards = sources.find_weights(names) or ("", None)
    if shards:
        with _small_files(job, locations, [weights]) as found:
            places = read_json(found.path / weights).get("weight_map")
        return list(places) if isinstance(places, dict) else []
    if weights.endswith(".safetensors"):
        return locations.tensor_names(job.submission.source, weights, job.submission.revision)
    return []


@contextmanager
def _small_files(job: Job, locations: Locations, names: list[str]) -> Iterator[Fetched]:
    """A first look at some of the source's files."""
    source, revision = job.submission.source, job.submission.revision
    with tempfile.TemporaryDirectory(dir=job.folder) as scratch:
        yield locations.fetch(
            source, Path(scratch), revision=revision, wanted=lambda _: names, log=job.log, preview=True
        )

"""What an artifact is. Its digest is the manifest's, so the manifest holds only what equal builds share."""

from collections.abc import Iterable
from datetime import datetime
from typing import Literal

import msgspec

from service_core.digests import digest_value
from service_core.errors import NotFound
from service_core.hardware.target import Target
from service_core.options.build import BuildOptions, Limits, Task, tasks_of
from service_core.store.load_sample import LoadSample

MANIFEST_VERSION = 1


class File(msgspec.Struct, frozen=True):
    # Relative, with forward slashes.
    path: str
    digest: str
    size: int


class SourceInfo(msgspec.Struct, frozen=True, kw_only=True):
    format: str
    architecture: str
    # Of the content of the source's files.
    digest: str


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = MANIFEST_VERSION
    source: SourceInfo
    # With `backend` and `dtype` resolved, and with content digests in place of locations.
    options: BuildOptions
    limits: Limits
    # None if there is no engine.
    target: Target | None = None
    # False if only the engine can run: an imported one, or one of an architecture that `native` lacks.
    native_can_serve: bool = True
    # The same for every dtype, sharding and quantization of one base model.
    weights_digest: str
    files: tuple[File, ...]

    def select(self, paths: Iterable[str]) -> list[File]:
        """The files that are among `paths` or in one of those folders. Each path must match."""
        chosen: dict[str, File] = {}
        for path in paths:
            prefix = path.rstrip("/") + "/"
            matches = {file.path: file for file in self.files if (file.path + "/").startswith(prefix)}
            if not matches:
                present = ", ".join(sorted({file.path.split("/")[0] for file in self.files}))
                raise NotFound("FILE_NOT_FOUND", f"The artifact has no {path!r}. It holds: {present}.")
            chosen |= matches
        return list(chosen.values())


class Verification(msgspec.Struct, frozen=True, kw_only=True):
    kind: Literal["compared", "smoke", "skipped"]
    reason: str
    backend: str = ""
    positions: int = 0
    max_error: float | None = None
    top1_agreement: float | None = None
    loss: float | None = None
    acceptance: float | None = None
    sample: LoadSample | None = None


class Origin(msgspec.Struct, frozen=True):
    """Where a source was fetched from."""

    location: str
    revision: str = ""


class Artifact(msgspec.Struct, frozen=True, kw_only=True):
    """A manifest as published under one name, with what the store keeps beside it."""

    name: str
    digest: str
    tags: tuple[str, ...]
    manifest: Manifest
    origin: Origin
    verification: Verification
    create_time: datetime
    labels: dict[str, str] = {}

    @property
    def reference(self) -> str:
        """Names this artifact for ever, wherever its tags move."""
        return f"{self.name}@{self.digest}"

    @property
    def tasks(self) -> tuple[Task, ...]:
        return tasks_of(self.manifest.options.task)

    @property
    def implementation(self) -> str:
        """A tuned artifact's manifest leaves it out, so that its digest is the same in every release."""
        return "transformers" if self.manifest.options.implementation == "transformers" else "tuned"


def digest_files(files: Iterable[File]) -> str:
    return digest_value({file.path: file.digest for file in files})

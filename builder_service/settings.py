"""The settings of a builder and of a worker."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta
from sqlalchemy import URL

from service_core.settings import ServerSettings


class WorkerSettings(ServerSettings, frozen=True, kw_only=True):
    """Runs the builds of a queue."""

    queue: Annotated[str, Meta(description="The job queue: a postgresql:// URL. By default, SQLite in HOME.")] = ""
    job_seconds: Annotated[float, Meta(ge=0, description="Fail a build that runs longer. 0 sets no limit.")] = 0
    job_memory_bytes: Annotated[
        int, Meta(ge=0, description="Fail a build that takes more memory, mapped files aside. 0 sets no limit.")
    ] = 0
    job_retries: Annotated[
        int, Meta(ge=0, description="How often a build tries again when the store, hub or queue is out of reach.")
    ] = 3
    takeover_seconds: Annotated[
        float, Meta(ge=1, description="Take over the build of a worker that has been silent for this long.")
    ] = 30

    @property
    def queue_url(self) -> str:
        return self.queue or URL.create("sqlite", database=str(self.home / "queue.sqlite")).render_as_string()

    @property
    def work_folder(self) -> Path:
        return self.home / "work"


class BuilderSettings(WorkerSettings, frozen=True, kw_only=True):
    """Turns checkpoints into verified, published artifacts."""

    worker: Annotated[bool, Meta(description="Run builds too, besides accepting them.")] = True
    max_upload_bytes: Annotated[int, Meta(ge=1, description="The size of the largest upload.")] = 1 << 40
    keep_builds_seconds: Annotated[
        float, Meta(ge=0, description="Remove a build and its events this long after it ends. 0 keeps them all.")
    ] = 0

"""What one attempt at a build leaves in the queue for the next."""

import msgspec

from builder_service.queue.builds import Publication
from builder_service.queue.database import Database
from builder_service.queue.versions import read_leniently


class Attempts:
    """Every call blocks. Attempts count from 1."""

    def __init__(self, database: Database, build_id: str) -> None:
        self._database = database
        self._id = build_id

    def note_restart(self, attempt: int) -> None:
        """Its worker is stopping as it was asked to, which is no fault of the build."""
        self._database.claim(f"restart/{self._id}/{attempt}", self._id)

    def deaths_before(self, attempt: int) -> int:
        restarts = self._database.subjects(self._id) if attempt > 1 else []
        return sum(f"restart/{self._id}/{earlier}" not in restarts for earlier in range(1, attempt))

    def note_publication(self, publication: Publication | None) -> None:
        self._database.remove_claims([f"publication/{self._id}"])
        if publication:
            self._database.claim(f"publication/{self._id}", msgspec.json.encode(publication).decode())

    def publication(self) -> Publication | None:
        text = self._database.holder(f"publication/{self._id}")
        return read_leniently(msgspec.json.decode(text), Publication) if text else None

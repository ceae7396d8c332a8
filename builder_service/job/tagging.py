"""A build's last step, which the worker takes itself: a build has succeeded if, and only if, this returns."""

import asyncio
import logging

from builder_service.queue.builds import Publication
from service_core.errors import ServiceError, Unavailable
from service_core.store.artifacts import Artifacts
from service_core.store.references import Tag

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


async def move_tag(artifacts: Artifacts, publication: Publication) -> None:
    """Safe to repeat, however late. If another writer has moved the tag since, that counts as coming after this."""
    tag, digest = publication.tag, publication.result.artifact.digest
    try:
        await asyncio.to_thread(artifacts.tag, tag, digest, publication.previous)
    except ServiceError:
        # A write that failed may have been applied.
        if await _target(artifacts, tag) == publication.previous:
            raise


async def _target(artifacts: Artifacts, tag: Tag) -> str:
    while True:
        try:
            return await asyncio.to_thread(artifacts.target, tag)
        except Unavailable as error:
            log.warning("Cannot tell whether %s has moved: %s", tag, error)
            await asyncio.sleep(_RETRY_SECONDS)

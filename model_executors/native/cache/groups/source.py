"""Cross-attention: pages for the encoder's source, which all sequences of a job read and none writes."""

from functools import cached_property

from model_executors.native.cache.groups.base import CacheGroup
from model_executors.native.cache.prefix_keys import source_keys
from model_executors.native.scheduling.job import Job
from model_executors.native.scheduling.step import SOURCE_LENS, PageRun, Step


class SourceGroup(CacheGroup):
    holds_source = True

    @cached_property
    def _holdings(self) -> dict[Job, list[int]]:
        return {}

    def most_blocks(self, job: Job, length: int, found: list[int]) -> int:
        return (self._pages_for(job.source_len) - self._held_by_others(found)) * self.page_blocks

    def find(self, job: Job, tokens: int) -> list[int]:
        """All of the source or nothing, since an encoder cannot go on from a part."""
        count = self._pages_for(job.source_len)
        pages = self._pool.find(self._tagged(source_keys(job, count)))
        return pages if len(pages) == count else []

    def admit(self, job: Job, found: list[int], step: Step) -> None:
        pages = found
        if not found:
            step.encoded.append(job)
            pages = [self._pool.take(self.page_blocks) for _ in range(self._pages_for(job.source_len))]
            if self._reuse:
                self._pool.publish(pages, self._tagged(source_keys(job, len(pages))))
        self._holdings[job] = pages
        for row in job.rows:
            self._map(row, 0, pages, step)
            step.page_runs.append(PageRun(SOURCE_LENS, row, 0, [job.source_len]))

    def vacate(self, job: Job) -> None:
        self._pool.release(self._holdings.pop(job, []), self.page_blocks)

"""The blocks of the cache that are set aside for running jobs, so that admission seldom leads to a preemption."""

from model_executors.native.cache.cache_map import CacheMap, Hit
from model_executors.native.scheduling.job import Job

# Pages are set aside for a sequence's output, but never more than one part in this many of the cache: `max_tokens` is
# often far above what is generated.
_LARGEST_RESERVE_PARTS = 256
# A chunk holds pages beyond its sequence's window for one step. Admission leaves room for a chunk that keeps the
# device busy, but never more than one part in this many of the cache. Longer chunks use whatever is free.
_SLACK_TOKENS = 512
_LARGEST_SLACK_PARTS = 16


class Claims:
    def __init__(self, cache: CacheMap, step_tokens: int) -> None:
        self._cache = cache
        self._slack_tokens = min(step_tokens, _SLACK_TOKENS)
        self._reserve_tokens = cache.tokens_in(cache.pool.total) // _LARGEST_RESERVE_PARTS
        # Blocks that no running job has claimed, and that are not the slack of the latest step's chunks.
        self._unclaimed = cache.pool.total
        self._borrowed: list[tuple[Job, int]] = []

    def wanted(self, job: Job, hit: Hit) -> int:
        length = min(_length(job) + self._reserve_tokens, job.max_len - 1)
        return max(0, self._cache.most_blocks(job, length, hit))

    def available(self, job: Job, hit: Hit, *, alone: bool) -> int | None:
        """The blocks to set aside for the job, or None if the cache has no room for it."""
        cache, length = self._cache, _length(job)
        if cache.most_blocks(job, length, hit) > cache.pool.free:
            return None
        claim = self.wanted(job, hit)
        chunk = min(length - hit.tokens, self._slack_tokens)
        slack = 0 if alone else cache.slack(length - chunk, length)
        return claim if claim + min(slack, cache.pool.total // _LARGEST_SLACK_PARTS) <= self._unclaimed else None

    def grant(self, job: Job, blocks: int) -> None:
        job.claimed_blocks = blocks
        self._unclaimed -= blocks

    def release(self, job: Job) -> None:
        self._unclaimed += job.claimed_blocks
        job.claimed_blocks = 0

    def borrow(self, job: Job, slack: int) -> bool:
        """From what none has claimed, for one step."""
        if slack > self._unclaimed:
            return False
        self._unclaimed -= max(slack, 0)
        self._borrowed.append((job, max(slack, 0)))
        return True

    def take_back_slack(self) -> None:
        for job, blocks in self._borrowed:
            self._unclaimed += blocks
            for sequence in job.sequences:
                self._cache.trim(sequence)
        self._borrowed.clear()


def _length(job: Job) -> int:
    return max(len(sequence.tokens) for sequence in job.sequences)

"""Layers that read a text both ways, in one step. They keep nothing, but attention must know where the text ends."""

from model_executors.native.cache.groups.base import SequenceGroup
from model_executors.native.scheduling.job import Job, Sequence
from model_executors.native.scheduling.step import SOURCE_LENS, PageRun, Step


class WholeTextGroup(SequenceGroup):
    def admit(self, job: Job, found: list[int], step: Step) -> None:
        step.page_runs.append(PageRun(SOURCE_LENS, job.rows[0], 0, [job.prompt_len]))

    def longest_hit(self, job: Job, tokens: int) -> int:
        return 0

    def find(self, job: Job, tokens: int) -> list[int]:
        return []

    def most_blocks(self, job: Job, length: int, found: list[int]) -> int:
        return 0

    def sequence_blocks(self, length: int) -> int:
        return 0

    def missing(self, sequence: Sequence, tokens: int) -> int:
        return 0

    def grow(self, sequence: Sequence, tokens: int, step: Step) -> None:
        pass

    def publish(self, sequence: Sequence, tokens: int) -> None:
        pass

    def fork(self, parent: Sequence, child: Sequence) -> None:
        pass

    def release(self, sequence: Sequence) -> None:
        pass

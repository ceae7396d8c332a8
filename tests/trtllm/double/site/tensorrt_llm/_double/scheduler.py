"""The library's KV cache pools, its GUARANTEED_NO_EVICT capacity scheduler, and its chunking of prompts."""

import math
from collections import Counter

from tensorrt_llm._double.surface import check

CROSS = "cross"


class Scheduler:
    def __init__(self, pools, page_size, step_tokens, chunk_unit):
        """`pools` has the pages for each window size, and for CROSS. Without `chunk_unit`, prompts are read whole."""
        self.pools, self.page_size = pools, page_size
        self._step_tokens, self._chunk_unit = step_tokens, chunk_unit

    def schedule(self, active):
        """For each sequence of the step, the tokens of its prompt that the step reads."""
        fitting = self._fitting(active)
        step = {sequence: 0 for sequence in fitting if not sequence.unread}
        room = self._step_tokens - sum(sequence.width for sequence in step)
        for sequence in (sequence for sequence in fitting if sequence.unread):
            size = sequence.unread
            if size > room and not self._chunk_unit:
                break
            if size := (size if size <= room else room // self._chunk_unit * self._chunk_unit):
                step[sequence], room = size, room - size
        return step

    def free(self, active):
        free = Counter(self.pools)
        for sequence in active:
            free.subtract({pool: self._held(sequence, pool) for pool in self.pools})
        return free

    def check_allocation(self, active):
        check(min(self.free(active).values(), default=0) >= 0, "No free block found. This shouldn't happen!")

    def _fitting(self, active):
        """A half-read prompt holds its pages, yet waits in line, and the first that does not fit stops the line."""
        available, fitting = self.free(active), []
        for sequence in sorted(active, key=lambda sequence: sequence.unread > 0):
            needed = {pool: max(self._reserved(sequence, pool) - self._held(sequence, pool), 0) for pool in self.pools}
            if sequence.unread and any(needed[pool] > available[pool] for pool in self.pools):
                break
            available.subtract(needed)
            fitting.append(sequence)
        return fitting

    def _reserved(self, sequence, pool):
        """All that it may ever hold, however soon it will end."""
        if pool == CROSS:
            return math.ceil(len(sequence.request.encoder_input_token_ids) / self.page_size)
        prompt, most = len(sequence.request.input_token_ids), pool + (self._step_tokens if self._chunk_unit else 0)
        return self.pages_for(min(prompt, most), min(prompt + sequence.request.max_tokens, most), sequence.width)

    def _held(self, sequence, pool):
        prompt = len(sequence.request.input_token_ids)
        if sequence.unread == prompt:
            return 0
        if pool == CROSS:
            return self._reserved(sequence, pool)
        # The first chunk takes the pages of the whole prompt. Those behind a window go once decoding has begun.
        length = min(prompt + sequence.steps - 1, pool) if sequence.steps > 1 else prompt
        return self.pages_for(min(prompt, length), length, sequence.width if sequence.steps > 1 else 1)

    def pages_for(self, prompt, length, beams):
        shared = prompt // self.page_size
        return shared + beams * (math.ceil(length / self.page_size) - shared)

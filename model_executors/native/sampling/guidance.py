"""Fits the grammar processes into the step loop, which waits for them only briefly.

Masks are computed while the device runs the forward pass. A job whose mask is late keeps that pass's hidden states,
skips the following steps, and draws from those states once the mask has come.
"""

import time
from dataclasses import replace

import torch
from torch import Tensor

from model_executors.guides.guide import Guide
from model_executors.guides.pool import Guides
from model_executors.native.kernels.transfer import upload
from model_executors.native.runner.model_runner import Forward
from model_executors.native.sampling.recorder import Recorder
from model_executors.native.scheduling.job import Job, Sequence

# How long a step waits for masks even if that leaves the device idle, and how much longer for each.
_PATIENCE_SECONDS = 0.002
_PATIENCE_SECONDS_PER_MASK = 20e-6
_LOOK_SECONDS = 0.001


class Guidance:
    def __init__(self, guides: Guides, recorder: Recorder, device: torch.device) -> None:
        self._guides = guides
        self._recorder = recorder
        self._device = device
        # Sequences whose guides have not answered for their last token.
        self._unanswered: list[tuple[Sequence, Guide]] = []
        self._held: dict[Job, list[tuple[Sequence, Tensor]]] = {}

    def settle(self) -> None:
        """Pass newly recorded tokens to their guides, and end the sequences whose guides are complete."""
        asked = []
        for sequence in self._recorder.guided:
            job, guide = sequence.job, sequence.guide
            # With drafts, a sequence is listed once for each of its new tokens.
            if guide and not sequence.ended and (new := sequence.tokens[job.prompt_len + len(guide.tokens) :]):
                self._guides.accept(guide, *new, drafts=job.drafting.tokens if job.drafting else ())
                self._unanswered.append((sequence, guide))
                asked.append(guide)
        self._recorder.guided.clear()
        self._guides.exchange()
        if asked:
            self._wait([guide for guide in asked if not guide.lagging])
        waiting, self._unanswered = self._unanswered, []
        for sequence, guide in waiting:
            if sequence.ended:
                self._guides.release(guide)
            elif not guide.ready:
                self._unanswered.append((sequence, guide))
            elif guide.error or guide.mask is None or len(sequence.tokens) >= sequence.job.max_len:
                self._recorder.conclude(sequence, guide)

    def drawable(self, forward: Forward | None) -> Forward | None:
        """The step's draws, less those whose masks are late, and with earlier ones whose masks have come."""
        if not (self._unanswered or self._held):
            return forward
        late = {sequence.job for sequence, _ in self._unanswered if not sequence.ended}
        resumed = self._resume(late)
        if forward is not None and (held := [draw for draw in forward.draws if draw[0].job in late]):
            states = forward.hidden.index_select(0, upload([place for _, place in held], self._device))
            for (sequence, _), state in zip(held, states, strict=True):
                self._held.setdefault(sequence.job, []).append((sequence, state))
                sequence.job.pause()
            forward = replace(forward, draws=[draw for draw in forward.draws if draw[0].job not in late])
        if not resumed:
            return forward
        states = torch.stack([state for _, state in resumed])
        forward = forward or Forward(states[:0], [], [])
        draws = [(sequence, place) for place, (sequence, _) in enumerate(resumed, len(forward.hidden))]
        return replace(forward, hidden=torch.cat([forward.hidden, states]), draws=forward.draws + draws)

    def _resume(self, late: set[Job]) -> list[tuple[Sequence, Tensor]]:
        resumed = []
        for job, held in list(self._held.items()):
            going_on = [draw for draw in held if not draw[0].ended]
            if not (job.rows and going_on):
                # After a preemption, the draw is scheduled again.
                for sequence, _ in self._held.pop(job):
                    sequence.unread -= 1
                job.awaits_host = False
            elif job not in late:
                resumed += going_on
                del self._held[job]
        return resumed

    def _wait(self, guides: list[Guide]) -> None:
        until = time.monotonic() + _PATIENCE_SECONDS + _PATIENCE_SECONDS_PER_MASK * len(guides)
        idle = torch.cuda.current_stream(self._device).record_event() if self._device.type == "cuda" else None
        while guides:
            if guides[-1].ready:
                guides.pop()
            elif time.monotonic() < until or (idle is not None and not idle.query()):
                self._guides.exchange(_LOOK_SECONDS)
            else:
                return

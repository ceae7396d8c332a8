"""The step loop. With overlap, one turn goes:

host:    schedule N+1, launch forward N+1 | read draws N | launch draws N+1 | hand out N's outputs
device:  ... forward N, draws N           | forward N+1 ...
"""

import functools
import heapq
import itertools
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from model_executors.commands import Command, CommitWeights, Outcome, Sleep, Wake, WeightCommand
from model_executors.native.cache.cache_map import CacheMap
from model_executors.native.capabilities import capabilities_of
from model_executors.native.intake import Intake
from model_executors.native.pooling.pooler import Pooler
from model_executors.native.prefixes import forget_prefixes, offload_prefixes
from model_executors.native.rank import Rank
from model_executors.native.runner.model_runner import Forward
from model_executors.native.runner.stopwatch import Stopwatch
from model_executors.native.runner.warm_up import warm_up
from model_executors.native.sampling.beams import BeamSearch
from model_executors.native.sampling.guidance import Guidance
from model_executors.native.sampling.prompt_scores import score_prompt
from model_executors.native.sampling.recorder import Recorder
from model_executors.native.sampling.sampler import LaunchedDraws, Sampler
from model_executors.native.scheduling.job import Job
from model_executors.native.scheduling.pacing import Work, pacer_for
from model_executors.native.scheduling.scheduler import Scheduler, StepLimits
from model_executors.native.speculation.speculator import Speculator
from model_executors.native.speculation.tuner import DOUBLING_TOKENS, Tuner
from model_executors.native.speech.timestamps import speech_processors
from model_executors.processors import installed_processors
from model_executors.protocol import Output, Request, Stats
from model_formats.spec.feed_forward import Experts
from service_core.errors import InvalidArgument, ServiceError
from service_core.failure import Failure
from service_core.logs import load_phase
from service_core.options.load import LoadOptions

# How often to look again while every request waits for its adapter or grammar.
_RECHECK_SECONDS = 0.001


class NativeExecutor:
    """Schedules and samples for `rank`, which runs alone or leads others."""

    def __init__(self, folder: Path, rank: Rank, options: LoadOptions) -> None:
        self._rank, self._lora, self._runner = rank, rank.lora, rank.runner
        self._model = model = rank.model
        sizes, on_gpu = rank.sizes, rank.placement.on_gpu
        processors = installed_processors() | speech_processors(folder, model.spec)
        if on_gpu:
            with load_phase("kernels and graphs"), rank.active():
                if rank.drafter:
                    rank.drafter.warm_up()
                warm_up(self._runner, sizes)
        self.capabilities = capabilities_of(model, rank.placement, sizes, options, frozenset(processors), rank.drafter)
        self.capabilities = replace(self.capabilities, footprint=rank.footprint)
        self._overlap = on_gpu if options.overlap is None else options.overlap
        self._speculator = None
        if drafter := rank.drafter:
            tuner = Tuner(
                drafter.most_tokens, drafter.cost, DOUBLING_TOKENS[model.device.type], sizes.limits.max_batch_size
            )
            self._speculator = Speculator(drafter, self._runner, tuner if options.speculation == "auto" else None)

        self._intake = Intake(folder, model, self._lora, rank.tower)
        self._cache = CacheMap(
            sizes.layout, sizes.pages, reuse=options.prefix_reuse is not False, host=self._runner.host_tier
        )
        step_limits = StepLimits(
            sizes.limits.max_batch_size,
            sizes.limits.max_num_tokens or sizes.step_tokens,
            chunked_prefill=options.chunked_prefill is not False,
        )
        self._pacer = pacer_for(options, on_gpu, experts=bool(model.spec.decoder.blocks(Experts)))
        self._scheduler = Scheduler(self._cache, step_limits, self._intake.ready, self._speculator, self._pacer)
        self._new_sampler = functools.partial(Sampler, self._runner, processors, sizes.limits.max_batch_size)
        self._sampler = self._new_sampler()
        self._recorder = Recorder(self._scheduler, self._forget)
        self._guidance = Guidance(self._intake.guides, self._recorder, model.device)
        self._pooler = None
        if model.spec.decoder.pooler:
            with rank.active():
                self._pooler = Pooler(folder / "checkpoint", model.device, self._recorder, self._overlap)
        self._jobs: dict[int, Job] = {}
        self._arrivals = itertools.count()
        self._deadlines: list[tuple[float, tuple[int, int], int]] = []
        self._unread: LaunchedDraws | None = None
        self._timing: tuple[Work, Stopwatch] | None = None
        self._steps = 0
        self._asleep = False

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if request.pictures and self._rank.tower:
                request = self._rank.tower.restate(request)
            self._jobs[request.id] = job = Job(request, next(self._arrivals), self._model.vocab_size)
            self._scheduler.add(job)
            if job.beams:
                self._recorder.searches[job] = BeamSearch(job)
            if (seconds := request.decoding.deadline_seconds) is not None:
                heapq.heappush(self._deadlines, (time.monotonic() + seconds, job.order, request.id))
            with self._recorder.failing_alone(job):
                self._intake.begin(job)
                self._check_fit(job)

    def cancel(self, request_id: int, index: int | None = None) -> None:
        if job := self._jobs.get(request_id):
            with self._rank.active():
                self._recorder.interrupt(job, "cancelled", index)

    def poll(self, timeout: float) -> list[Output]:
        with self._rank.active():
            self._expire()
            # Not even an empty step may touch memory that has been given back.
            ran = not self._asleep and self._step()
        outputs, self._recorder.outputs = self._recorder.outputs, []
        if not ran and not outputs:
            time.sleep(min(timeout, _RECHECK_SECONDS) if self._jobs else timeout)
        return outputs

    def perform(self, command: Command) -> Outcome:
        with self._rank.active():
            if command.needs_idle:
                # Overlap may have left a step of requests that have ended.
                self._read()
            if isinstance(command, CommitWeights):
                forget_prefixes(self._cache, self._rank)
            if isinstance(command, WeightCommand):
                return self._rank.change_weights(command)
            try:
                match command:
                    case Sleep():
                        self._sleep()
                    case Wake():
                        self._rank.memory.wake()
                        self._asleep = False
            except ServiceError as error:
                return Outcome(failure=Failure.of(error))
            return Outcome()

    def stats(self) -> Stats:
        scheduler, cache = self._scheduler, self._cache
        on_device, on_host = self._lora.resident() if self._lora else ((), ())
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            total_pages=cache.pool.total // cache.page_blocks,
            free_pages=cache.pool.free // cache.page_blocks,
            page_size=cache.page_size,
            **cache.host_stats()._asdict(),
            steps=self._steps,
            awaited_masks=self._intake.guides.unanswered,
            preemptions=scheduler.preemptions,
            cached_tokens=scheduler.cached_tokens,
            drafted_tokens=scheduler.drafted_tokens + (self._speculator.drafted_tokens if self._speculator else 0),
            accepted_tokens=self._recorder.accepted_tokens,
            peak_memory_bytes=self._rank.peak_memory_bytes,
            lora_slots=self._lora.count if self._lora else 0,
            device_adapters=on_device,
            host_adapters=on_host,
        )

    def close(self) -> None:
        self._intake.close()
        self._rank.close()

    def _sleep(self) -> None:
        offload_prefixes(self._cache, self._rank)
        if self._lora:
            self._lora.vacate()
        if self._rank.tower:
            self._rank.tower.drop_rows()
        # Frees the sampler's table of token counts, which may be large.
        self._sampler = self._new_sampler()
        self._rank.memory.sleep()
        self._asleep = True

    def _step(self) -> bool:
        """One turn of the loop. False if it neither launched nor read anything."""
        reading = self._unread is not None
        self._guidance.settle()
        step = self._scheduler.schedule()
        work = self._pacer.work(step) if self._pacer else None
        watch = Stopwatch(self._model.device) if work else None
        if self._rank.tower:
            self._fail_pictures(self._rank.tower.supply(step))
        self._runner.prepare(step)
        self._intake.release_sounds()
        forward = self._runner.launch(step) if step else None
        while self._intake.failed:
            self._recorder.fail(*self._intake.failed.popitem())
        # The step before is read while this one's forward pass runs. This one's draws may depend on its tokens.
        self._read()
        if forward is not None:
            self._steps += 1
            self._score_prompts(forward)
            if self._speculator:
                forward = self._speculator.with_guesses(step, forward, self._scheduler.load)
        if self._pooler:
            return self._pooler.take(forward)
        if (forward := self._guidance.drawable(forward)) is None:
            return reading
        self._unread = self._sampler.launch(forward)
        if self._speculator:
            self._speculator.launch(step, forward, self._unread, self._scheduler.load)
        if work and watch:
            watch.stop()
            self._timing = work, watch
        if not self._overlap:
            self._read()
        return True

    def _read(self) -> None:
        """Wait for the draws that were last launched, and add their tokens to the sequences."""
        if self._unread is not None:
            draws, self._unread = self._unread.wait(), None
            if self._pacer and self._timing:
                (work, watch), self._timing = self._timing, None
                self._pacer.timed(work, watch.seconds())
            self._recorder.record(draws)
            if self._speculator:
                self._speculator.read()
            self._guidance.settle()

    def _fail_pictures(self, failed: dict[str, ServiceError]) -> None:
        """Waiting requests with such a picture fail too, or they would reuse pages that were computed without it."""
        for job in self._jobs.values() if failed else ():
            for picture in job.request.pictures:
                if error := failed.get(picture.file.digest):
                    self._intake.failed[job] = error

    def _score_prompts(self, forward: Forward) -> None:
        for chunk, first in forward.chunks:
            job = chunk.sequence.job
            if job.scores_prompt and job.sequences:
                index = job.sequences[0].index
                with self._recorder.failing_alone(job):
                    for details in score_prompt(self._model, chunk, forward.hidden[first:]):
                        self._recorder.outputs.append(Output(job.request.id, index, [], details=details))

    def _check_fit(self, job: Job) -> None:
        rows, cache = self.capabilities.limits.max_batch_size, self._cache
        if job.width > rows:
            field = "beam_width" if job.beams else "n"
            raise InvalidArgument("LIMIT_EXCEEDED", f"{field} is {job.width}, but the batch holds {rows} sequences.")
        if (blocks := cache.most_blocks(job, job.max_len - 1)) > cache.pool.total:
            raise InvalidArgument(
                "LIMIT_EXCEEDED",
                f"The request can grow to {cache.tokens_in(blocks)} tokens, but the KV cache holds "
                f"{cache.tokens_in(cache.pool.total)}. Lower max_tokens, n or beam_width, or load a larger cache.",
            )

    def _expire(self) -> None:
        while self._deadlines and self._deadlines[0][0] <= time.monotonic():
            _, order, request_id = heapq.heappop(self._deadlines)
            if (job := self._jobs.get(request_id)) and job.order == order:
                self._recorder.interrupt(job, "deadline")

    def _forget(self, job: Job) -> None:
        del self._jobs[job.request.id]
        self._intake.end(job)
        # Entries of ended requests would otherwise stay until their time, however far off.
        if len(self._deadlines) > 2 * len(self._jobs) + 64:
            self._deadlines = sorted(entry for entry in self._deadlines if entry[2] in self._jobs)

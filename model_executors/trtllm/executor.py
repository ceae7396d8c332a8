"""The `Executor` protocol over TensorRT-LLM's executor, which steps on a thread of its own."""

import heapq
import itertools
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from model_executors.commands import Command, Outcome
from model_executors.guides.guide import Guide
from model_executors.processors import installed_processors
from model_executors.protocol import Capabilities, Details, FinishReason, Output, Request, Stats
from model_executors.trtllm import support
from model_executors.trtllm.admission import Admission, Run
from model_executors.trtllm.guiding import Follower, SharedGuides
from model_executors.trtllm.lora import cache_sizes
from model_executors.trtllm.memory import Pools, cache_budget
from model_executors.trtllm.pieces import Piece, piece_sizes
from model_executors.trtllm.plan import plan_load
from model_executors.trtllm.requests import library_request
from model_executors.trtllm.residency import Residency
from model_executors.trtllm.results import Beams, Stream
from model_executors.trtllm.settings import library_message, start_executor
from model_executors.trtllm.shaping import Shape, Shaper
from model_formats.trtllm.engine_config import read_engines
from service_core.errors import InvalidArgument, ServiceError, Unimplemented
from service_core.failure import Failure
from service_core.options.build import Limits
from service_core.options.load import LoadOptions

# What leaves the library beyond use. The second is a change of beam width after a failed step, which fails for good.
_FATAL_ERRORS = ("CUDA", "mInflightReqIds")


class TrtllmExecutor:
    """Cancels and deadlines take effect here at once, since the library heeds them only in running requests."""

    def __init__(self, folder: Path, limits: Limits, options: LoadOptions) -> None:
        self._engines = engines = read_engines(folder / "engine")
        self._plan = plan = plan_load(engines, limits, options)
        self._vocab_size = engines.decoder.model.vocab_size
        self._processors = installed_processors()
        self._guides = SharedGuides(folder, self._vocab_size)
        # By request. Its runs join the queue once its grammar has compiled.
        self._compiling: dict[int, Guide] = {}
        self._shaper = Shaper(self._vocab_size)
        lora_sizes = cache_sizes(engines.decoder, plan.limits, options)
        self._lora_slots = lora_sizes.device if plan.limits.max_lora_rank else 0
        self._adapters = Residency(lora_sizes.host)
        places = plan.limits.max_batch_size * engines.decoder.model.mapping.pp_size
        self._admission = Admission(plan, places, self._adapters)
        self._keys = itertools.count(1)
        self._runs: dict[int, Run] = {}
        # The runs of each request that have not ended.
        self._open: dict[int, list[Run]] = {}
        self._deadlines: list[tuple[float, int]] = []
        self._outputs: list[Output] = []
        self._last_step: Any = None
        self._steps = self._peak_memory = 0
        budget = cache_budget(folder / "engine", engines, plan, options)
        self._library = start_executor(folder / "engine", engines, plan, options, budget.fraction, self._shaper)
        self.capabilities = Capabilities(
            device=f"cuda:{options.device_ids[0] if options.device_ids else 0}",
            limits=plan.limits,
            fields=support.supported_fields(engines, plan),
            max_top_logprobs=min(support.MAX_TOP_LOGPROBS, self._vocab_size),
            logits_processors=frozenset(self._processors),
            unapplied_options=plan.unapplied,
            crowded=budget.crowded,
        )

    @property
    def is_leader(self) -> bool:
        """Of several ranks, only the leader may be given requests."""
        return bool(self._library.can_enqueue_requests())

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._open[request.id] = []
            try:
                self._accept(request)
            except ServiceError as error:
                self._fail(request.id, Failure.of(error))
        self._admit()

    def cancel(self, request_id: int, index: int | None = None) -> None:
        for run in list(self._open.get(request_id, ())):
            if index is None or (index == run.index and isinstance(run.reader, Stream)):
                self._interrupt(run, "cancelled")

    def poll(self, timeout: float) -> list[Output]:
        if self._outputs:
            timeout = 0
        elif self._deadlines:
            timeout = max(0, min(timeout, self._deadlines[0][0] - time.monotonic()))
        for response in self._library.await_responses(timeout=timedelta(seconds=timeout)):
            self._receive(response)
        while self._deadlines and self._deadlines[0][0] <= time.monotonic():
            if run := self._runs.get(heapq.heappop(self._deadlines)[1]):
                self._interrupt(run, "deadline")
        self._admit()
        outputs, self._outputs = self._outputs, []
        return outputs

    def perform(self, command: Command) -> Outcome:
        why = "The trtllm backend can neither sleep nor change its weights. Load the model with backend=native."
        return Outcome(failure=Failure.of(Unimplemented("OPTION_UNSUPPORTED", why)))

    def stats(self) -> Stats:
        # Ended runs count until the library lets go of them, so that a library that is stuck never looks idle.
        step, runs = self._read_steps(), len(self._runs)
        cache = step and step.kv_cache_stats
        running = min(runs, step.num_active_requests if step else 0)
        return Stats(
            running=running,
            waiting=runs - running,
            total_pages=cache.max_num_blocks if cache else 0,
            free_pages=cache.free_num_blocks if cache else 0,
            page_size=self._engines.decoder.plugins.tokens_per_block,
            steps=self._steps,
            awaited_masks=len(self._compiling),
            cached_tokens=cache.reused_blocks * cache.tokens_per_block if cache else 0,
            peak_memory_bytes=self._peak_memory,
            lora_slots=self._lora_slots,
            device_adapters=self._adapters.busy,
            host_adapters=tuple(self._adapters.sent),
        )

    def close(self) -> None:
        """The library finishes its running requests first. On another rank this waits for the leader to close."""
        for request_id in list(self._open):
            self.cancel(request_id)
        self._library.shutdown()
        self._guides.close()

    def _read_steps(self) -> Any:
        """The last step's statistics. Reading empties the library's buffer, to which an idle executor adds nothing."""
        for step in self._library.get_latest_iteration_stats():
            self._last_step = step
            self._peak_memory = max(self._peak_memory, step.gpu_mem_usage)
            # Its own counter also rises while it can schedule nothing.
            self._steps += bool(step.inflight_batching_stats and step.inflight_batching_stats.num_scheduled_requests)
        return self._last_step

    def _pools(self) -> Pools | None:
        """The library tells the size of its caches only after a step, which is one use of a worker's trial request."""
        if self._admission.pools is None and (step := self._read_steps()):
            self._admission.pools = Pools(self._plan, step)
        return self._admission.pools

    def _accept(self, request: Request) -> None:
        decoding, pools = request.decoding, self._pools()
        sizes = piece_sizes(request, self._plan, self._vocab_size)
        # A window lets a sequence outgrow the cache, but as a prompt it would need all of its pages at once.
        if self._plan.windows and not (pools and pools.hold(pools.claim(request, sum(sizes[:-1]), sizes[-1]))):
            sizes = [decoding.max_tokens]
        support.check_request(request, self._engines, self._plan, max(sizes))
        if pools:
            pools.check(request)
        opening = None
        if decoding.guided:
            with self._guides.lock:
                self._compiling[request.id] = opening = self._guides.open(decoding)
        for index in range(1 if decoding.beam_width > 1 else decoding.n):
            key = next(self._keys)
            guide = Follower(self._guides, opening) if opening else None
            self._shaper.shapes[key] = Shape(request, self._processors, guide)
            reader: Stream | Beams = Beams(request, self._vocab_size)
            if decoding.beam_width == 1:
                reader = Stream(request, index, self._vocab_size, guide)
            self._runs[key] = run = Run(request, index, key, reader, iter(sizes[1:]), Piece((), sizes[0]))
            self._open[request.id].append(run)
            if decoding.deadline_seconds is not None:
                heapq.heappush(self._deadlines, (time.monotonic() + decoding.deadline_seconds, key))
            if opening is None:
                self._admission.add(run)

    def _queue_compiled(self) -> None:
        with self._guides.lock:
            self._guides.exchange()
            done = {key: guide for key, guide in self._compiling.items() if guide.ready or key not in self._open}
            for key in done:
                self._guides.release(self._compiling.pop(key))
        for request_id, guide in done.items():
            if guide.error and request_id in self._open:
                self._fail(request_id, Failure.of(guide.error))
            for run in self._open.get(request_id, ()):
                self._admission.add(run)

    def _admit(self) -> None:
        self._queue_compiled()
        self._pools()
        for run in self._admission.admitted():
            lora = run.request.lora
            self._enqueue(run, send_lora=lora is not None and lora.digest not in self._adapters.sent)

    def _enqueue(self, run: Run, *, send_lora: bool) -> None:
        """Hand the run's piece to the library, or else fail its request."""
        request = run.request
        try:
            translated = library_request(run, self._engines.decoder, send_lora=send_lora)
            run.library_id, run.sent_lora = self._library.enqueue_request(translated), send_lora
        except ServiceError as error:
            self._fail(request.id, Failure.of(error))
        except (RuntimeError, TypeError, OSError) as error:
            if not self.is_leader:
                raise
            message = f"TensorRT-LLM did not take the request: {library_message(str(error))}"
            self._fail(request.id, Failure.of(InvalidArgument("INVALID_REQUEST", message)))
        if run.library_id is None:
            self._admission.leave(run)
        elif request.lora:
            self._adapters.note_sent(request.lora.digest)

    def _receive(self, response: Any) -> None:
        run = self._runs[response.client_id]
        if response.has_error():
            self._receive_error(run, library_message(response.error_msg))
            return
        result = response.result
        self._admission.note_started(run)
        if result.is_final:
            self._take_back(run)
        if run.ended:
            return
        try:
            if failure := self._shaper.shapes[run.key].failure:
                raise failure.error()
            self._emit(run, run.reader.take(result, run.piece))
        except ServiceError as error:
            self._fail(run.request.id, Failure.of(error))
        if result.is_final and not run.ended and isinstance(run.reader, Stream):
            run.piece = Piece(tuple(run.reader.received), next(run.later))
            self._admission.add(run)

    def _receive_error(self, run: Run, message: str) -> None:
        run.library_id = None
        if any(sign in message for sign in _FATAL_ERRORS):
            raise ServiceError("ENGINE_FAULT", f"TensorRT-LLM cannot go on: {message}")
        if "not found in cache" in message and not (run.sent_lora or run.ended):
            self._enqueue(run, send_lora=True)
            return
        self._take_back(run)
        if not run.ended:
            self._fail(run.request.id, Failure.of(ServiceError("ENGINE_ERROR", f"TensorRT-LLM failed: {message}")))

    def _take_back(self, run: Run) -> None:
        run.library_id = None
        self._admission.leave(run)
        if run.ended:
            self._forget(run)

    def _interrupt(self, run: Run, reason: FinishReason) -> None:
        try:
            self._emit(run, [] if run.ended else run.reader.end(reason))
        except ServiceError as error:
            self._fail(run.request.id, Failure.of(error))

    def _emit(self, run: Run, outputs: list[Output]) -> None:
        if outputs and run.start_time:
            details = outputs[0].details = outputs[0].details or Details()
            details.start_time, run.start_time = run.start_time, 0.0
        self._outputs += outputs
        if outputs and outputs[-1].finish_reason:
            self._abandon(run)
            siblings = self._open[run.request.id]
            siblings.remove(run)
            if not siblings:
                del self._open[run.request.id]
                outputs[-1].final = True

    def _fail(self, request_id: int, failure: Failure) -> None:
        for run in self._open.pop(request_id):
            self._abandon(run)
        self._outputs.append(Output(request_id, 0, [], final=True, details=Details(failure=failure)))

    def _abandon(self, run: Run) -> None:
        run.ended = True
        if run.library_id is None:
            self._forget(run)
        else:
            self._library.cancel_request(run.library_id)

    def _forget(self, run: Run) -> None:
        del self._runs[run.key]
        if guide := self._shaper.shapes.pop(run.key).guide:
            guide.close()
        if len(self._deadlines) > 2 * len(self._runs):
            self._deadlines = sorted(entry for entry in self._deadlines if entry[1] in self._runs)

"""The executor's queues and its thread."""

import itertools
import json
import os
import threading
import time
from datetime import timedelta
from pathlib import Path

from tensorrt_llm._double.engine import Engine
from tensorrt_llm._double.scheduler import CROSS
from tensorrt_llm._double.sequence import Sequence
from tensorrt_llm._double.surface import check, made


class Executor:
    def __init__(self, model_type, executor_config, model_path=None, encoder_model_path=None, decoder_model_path=None):
        check(model_type.name == ("DECODER_ONLY" if model_path else "ENCODER_DECODER"), "wrong model type")
        self.config = executor_config
        self._leader = os.environ.get("OMPI_COMM_WORLD_RANK", "0") == "0"
        folders = {"": model_path} if model_path else {"encoder": encoder_model_path, "decoder": decoder_model_path}
        configs = {name: json.loads(Path(folder, "config.json").read_text()) for name, folder in folders.items()}
        self.engine = Engine(folders, configs, executor_config)
        self._changed = threading.Condition()
        self._ids = itertools.count(1)
        self._queued, self._active, self._responses, self._stats = [], [], [], []
        self._cancelled = set()
        self._closing = False
        self._steps = 0
        self._scheduled = {}
        self._width = executor_config.max_beam_width
        # Whether a CUDA graph has been captured, and whether a failed step has left its requests marked in flight.
        self._captured = self._in_flight = False
        # For tests: every request enqueued, an error for the next step, and a gate that holds the steps back.
        self.requests = []
        self.next_error = None
        # Also for tests: the most requests in one step, and the steps that a beam search takes past its limit.
        self.largest_batch = 0
        self.beam_overrun = 0
        self.running = threading.Event()
        self.running.set()
        self._thread = threading.Thread(target=self._run if self._leader else self._follow, daemon=True)
        self._thread.start()

    def can_enqueue_requests(self):
        return self._leader and not self._closing

    def enqueue_request(self, request):
        self._check_open()
        name, processors = request.logits_post_processor_name, self.config.logits_post_processor_config
        check(name is None or name in processors.processor_map, f"LogitsPostProcessor {name} not found")
        check((request.sampling_config.num_return_sequences or 1) == 1 or _width(request._inner) > 1, "no children")
        with self._changed:
            self.requests.append(request._inner)
            self._queued.append((request_id := next(self._ids), request._inner))
            self._queued.sort(key=lambda entry: -entry[1].priority)
            self._changed.notify_all()
        return request_id

    def cancel_request(self, id):
        self._check_open()
        self._cancelled.add(id)

    def await_responses(self, timeout):
        self._check_open()
        with self._changed:
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            self._changed.wait_for(lambda: self._responses, seconds)
            responses, self._responses = self._responses, []
        return responses

    def get_latest_iteration_stats(self):
        self._check_open()
        with self._changed:
            stats, self._stats = self._stats[-1000:], []
        return stats

    def shutdown(self):
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()

    def _check_open(self):
        check(self._leader, "Only the leader rank may be called")
        check(not self._closing, "Shutdown called")

    def _follow(self):
        while not Path(os.environ["DOUBLE_SESSION"], "over").exists():
            time.sleep(0.1)

    def _run(self):
        while not self._closing or self._active:
            with self._changed:
                self._changed.wait_for(lambda: self._queued or self._active or self._closing)
            self.running.wait()
            responses = [] if self._closing else self._activate()
            responses += self._step()
            with self._changed:
                self._stats.append(self._statistics())
                self._responses += responses
                self._changed.notify_all()
            if not self._scheduled:
                # The real one would spin for ever, in `shutdown` too.
                if self._closing:
                    break
                time.sleep(0.001)
        self.engine.close()
        if session := os.environ.get("DOUBLE_SESSION"):
            Path(session, "over").touch()

    def _activate(self):
        refusals = []
        while self._queued and len(self._active) < self.engine.max_batch_size:
            with self._changed:
                if self._active and _width(self._active[0].request) != _width(self._queued[0][1]):
                    break
                request_id, request = self._queued.pop(0)
            try:
                logits_of = self.engine.admit(request, [sequence.request for sequence in self._active])
                request.max_tokens += self.beam_overrun if _width(request) > 1 else 0
                self._active.append(Sequence(request_id, request, logits_of, self.config, self.engine.padding))
                self._active.sort(key=lambda sequence: -sequence.request.priority)
            except RuntimeError as error:
                refusals.append(_response(request_id, request, error_msg=str(error)))
        return refusals

    def _step(self):
        """It counts as a step even if nothing is scheduled."""
        self._steps += 1
        sequences, responses, self._scheduled = self._active, [], {}
        try:
            self._follow_width()
            self._scheduled = self.engine.scheduler.schedule(sequences)
            self.largest_batch = max(self.largest_batch, len(self._scheduled))
            for sequence, tokens in self._scheduled.items():
                sequence.unread -= tokens
            self.engine.scheduler.check_allocation(sequences)
            error, self.next_error = self.next_error, None
            check(error is None, error)
            responses = [response for sequence in self._scheduled if (response := self._advance(sequence))]
        except Exception as error:
            self._active, self._in_flight = [], self._in_flight or bool(self._scheduled)
            message = f"Encountered an error in forwardAsync function: {error}"
            return [_response(sequence.id, sequence.request, error_msg=message) for sequence in sequences]
        self._active = [sequence for sequence in sequences if not sequence.done]
        return responses

    def _follow_width(self):
        """Another beam width has other buffers."""
        if self._active and self._active[0].width != self._width:
            check(not self._in_flight, "mInflightReqIds.empty()")
            check(not self._captured, "a graph would replay the buffers of another beam width")
            self._width = self._active[0].width
        self._captured |= bool(self._active and self.config.extended_runtime_perf_knob_config.cuda_graph_mode)

    def _advance(self, sequence):
        """A cancel reaches only a request that is scheduled."""
        if sequence.id in self._cancelled:
            result = sequence.finish("CANCELLED")
        else:
            result = None if sequence.unread else sequence.step([other.request for other in self._scheduled])
        return result and _response(sequence.id, sequence.request, result=result)

    def _statistics(self):
        scheduler = self.engine.scheduler
        free = scheduler.free(self._active)

        def cache(pools):
            """The pools of all window sizes are summed."""
            total, left = (sum(pages[pool] for pool in pools) for pages in (scheduler.pools, free))
            blocks = {"max_num_blocks": total, "free_num_blocks": left, "reused_blocks": 0}
            return made("KvCacheStats", tokens_per_block=scheduler.page_size, **blocks) if pools else None

        return made(
            "IterationStats",
            iter=self._steps,
            num_active_requests=len(self._active),
            num_queued_requests=len(self._queued),
            gpu_mem_usage=1 << 20,
            kv_cache_stats=cache(scheduler.pools.keys() - {CROSS}),
            cross_kv_cache_stats=cache(scheduler.pools.keys() & {CROSS}),
            inflight_batching_stats=made("InflightBatchingStats", num_scheduled_requests=len(self._scheduled)),
        )


def _width(request):
    return request.sampling_config.beam_width


def _response(request_id, request, **content):
    return made("Response", request_id=request_id, client_id=request.client_id, **content)

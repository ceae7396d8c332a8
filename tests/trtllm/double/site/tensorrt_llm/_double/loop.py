"""The executor's queues and its thread."""

import itertools
import json
import os
import threading
import time
from datetime import timedelta
from pathlib import Path

from tensorrt_llm._double.engine import Engine
from tensorrt_llm._double.sequence import Sequence
from tensorrt_llm._double.surface import check, made


class Executor:
    def __init__(self, model_type, executor_config, model_path=None, encoder_model_path=None, decoder_model_path=None):
        check(model_type.name == ("DECODER_ONLY" if model_path else "ENCODER_DECODER"), "wrong model type")
        self.config = executor_config
        self._leader = os.environ.get("OMPI_COMM_WORLD_RANK", "0") == "0"
        folders = {"": model_path} if model_path else {"encoder": encoder_model_path, "decoder": decoder_model_path}
        configs = {name: json.loads(Path(folder, "config.json").read_text()) for name, folder in folders.items()}
        self.engine = Engine(folders, configs, executor_config, load=self._leader)
        self._changed = threading.Condition()
        self._ids = itertools.count(1)
        self._queued, self._active, self._responses, self._stats = [], [], [], []
        self._cancelled = set()
        self._closing = False
        self._steps = 0
        # For tests: every request enqueued, an error for the next step, and a gate that holds the steps back.
        self.requests = []
        self.next_error = None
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
                self._active.append(Sequence(request_id, request, logits_of, self.config, self.engine.padding))
            except RuntimeError as error:
                refusals.append(_response(request_id, request, error_msg=str(error)))
        return refusals

    def _step(self):
        self._steps += 1
        sequences, responses = self._active, []
        try:
            error, self.next_error = self.next_error, None
            check(error is None, error)
            batch = [sequence.request for sequence in sequences]
            for sequence in sequences:
                result = sequence.finish("CANCELLED") if sequence.id in self._cancelled else sequence.step(batch)
                responses += [_response(sequence.id, sequence.request, result=result)] if result else []
        except Exception as error:
            self._active = []
            message = f"Encountered an error in forwardAsync function: {error}"
            return [_response(sequence.id, sequence.request, error_msg=message) for sequence in sequences]
        self._active = [sequence for sequence in sequences if not sequence.done]
        return responses

    def _statistics(self):
        def cache(total):
            blocks = {"max_num_blocks": total, "free_num_blocks": total - len(self._active), "reused_blocks": 0}
            return made("KvCacheStats", tokens_per_block=self.engine.page_size, **blocks) if total else None

        return made(
            "IterationStats",
            iter=self._steps,
            num_active_requests=len(self._active),
            num_queued_requests=len(self._queued),
            gpu_mem_usage=1 << 20,
            kv_cache_stats=cache(self.engine.pages),
            cross_kv_cache_stats=cache(self.engine.source_pages),
        )


def _width(request):
    return request.sampling_config.beam_width


def _response(request_id, request, **content):
    return made("Response", request_id=request_id, client_id=request.client_id, **content)

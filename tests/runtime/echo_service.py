"""The runtime with an executor that repeats its prompt, a token every 5 ms. It needs no torch and no weights.

Files in the folder that ENGINEHOUSE_TEST_FAULTS names make it misbehave.
"""

import fcntl
import os
import runpy
import time
from pathlib import Path

from msgspec.structs import replace

import model_executors as executors
from model_executors.commands import Outcome, Sleep, Wake
from model_executors.protocol import Capabilities, Footprint, Output, Stats
from service_core.errors import ResourceExhausted, Unimplemented
from service_core.failure import Failure

STEP_SECONDS = 0.005


class EchoExecutor:
    def __init__(self, backend, folder, limits, options):
        self.faults = Path(os.environ["ENGINEHOUSE_TEST_FAULTS"])
        if not self.take_memory("room-for-one"):
            raise RuntimeError("CUDA out of memory")
        if crowded := not self.take_memory("room-for-one-cache"):
            limits = replace(limits, max_seq_len=100)
        lowered = {"kv_cache_tokens": "only 5000 fit"} if (options.kv_cache_tokens or 0) > 5000 else {}
        if (self.faults / f"broken-{limits.max_seq_len}").exists():
            raise RuntimeError("this model is broken")
        self.wait_out("endless-load")
        fields = frozenset({"end_ids", "n", "priority", "deadline_seconds", "reply", "tenant"})
        self.capabilities = Capabilities(
            device="cpu", limits=limits, fields=fields, max_top_logprobs=0, unapplied_options=lowered, crowded=crowded
        )
        if share := options.memory_fraction:
            # A device of 100 bytes. Without this option it is like trtllm, which cannot tell its size.
            context = 5 * (self.faults / "contexts").exists()
            footprint = Footprint(capacity=100, awake=round(100 * share), asleep=context, host=10)
            self.capabilities = replace(self.capabilities, footprint=footprint)
        self.asleep = False
        self.running = {}
        self.cancelled = []
        self.steps = 0
        self.next_step = 0.0

    def take_memory(self, fault):
        """With that fault, only one worker at a time gets it."""
        if (self.faults / fault).exists():
            self.memory = (self.faults / fault).open()
            try:
                fcntl.flock(self.memory, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def wait_out(self, fault):
        while (self.faults / fault).exists():
            (self.faults / f"in-{fault}").touch()
            time.sleep(0.05)

    def perform(self, command):
        if not isinstance(command, Sleep | Wake):
            assert not self.asleep
            if (self.faults / "takes-weights").exists():
                return Outcome(written=["weight"])
            return Outcome(failure=Failure.of(Unimplemented("OPTION_UNSUPPORTED", "An echo has no weights.")))
        assert self.asleep == isinstance(command, Wake)
        assert not self.running
        if isinstance(command, Sleep):
            self.wait_out("endless-sleep")
            self.memory, has_room = None, not (self.faults / "full-host").exists()
        else:
            self.wait_out("endless-wake")
            has_room = self.take_memory("room-for-one")
        if not has_room:
            return Outcome(failure=Failure.of(ResourceExhausted("OUT_OF_MEMORY", "There is no memory.")))
        self.asleep = not self.asleep
        return Outcome()

    def submit(self, requests):
        assert not self.asleep
        for request in requests:
            self.running[request.id] = request, dict.fromkeys(range(request.decoding.n), 0)
            if request.decoding.priority == -13:
                raise RuntimeError("an illegal memory access was encountered")

    def cancel(self, request_id, index=None):
        if request_id in self.running:
            positions = self.running[request_id][1]
            for each in [each for each in positions if index in (None, each)]:
                self.cancelled.append(self.end(request_id, each, [], "cancelled"))

    def poll(self, timeout):
        outputs, self.cancelled = self.cancelled, []
        if not self.running or any(request.decoding.priority == -7 for request, _ in self.running.values()):
            time.sleep(timeout)
            return outputs
        time.sleep(max(self.next_step - time.monotonic(), 0))
        self.next_step = time.monotonic() + STEP_SECONDS
        self.steps += 1
        for request, positions in list(self.running.values()):
            for index, position in list(positions.items()):
                # Each further sequence starts one token later.
                tokens = [request.prompt[(position + index) % len(request.prompt)]]
                positions[index] += 1
                if position + 1 == request.decoding.max_tokens:
                    outputs.append(self.end(request.id, index, tokens, "length"))
                else:
                    outputs.append(Output(request.id, index, tokens))
        return outputs

    def end(self, request_id, index, tokens, reason):
        positions = self.running[request_id][1]
        del positions[index]
        if not positions:
            del self.running[request_id]
        return Output(request_id, index, tokens, reason, final=not positions)

    def stats(self):
        return Stats(running=len(self.running), steps=self.steps)

    def close(self):
        pass


executors.open_executor = EchoExecutor

if __name__ == "__main__":
    from runtime_service import service

    service.PRELOAD[:] = ["tests.runtime.echo_service", "runtime_service.worker.loop"]
    runpy.run_module("runtime_service", run_name="__main__")

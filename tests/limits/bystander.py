"""Another caller, who streams tokens and checks health while a test does its worst."""

import contextlib
import time

import psutil

from tests.runtime.support import cpu_seconds, healthy, steady_load

# The process that compiles a grammar may take half of this.
MEMORY_CAP = 2 << 30


@contextlib.contextmanager
def bystander(client, model, longest_stall=2.0):
    """Fails if a request of its own does, if memory grows past the cap, or if a health check has to wait.

    The wait is measured in the front's own CPU seconds, which other load on the machine does not change.
    """
    servers = {client.runtime_address: client.runtime.process.pid, client.builder_address: client.builder.process.pid}

    def memory():
        total = 0
        for root in map(psutil.Process, servers.values()):
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    total += (used := process.memory_info()).rss - used.shared
        return total

    def watch():
        stalls = []
        for address, pid in servers.items():
            began = cpu_seconds(pid)
            assert healthy(address)
            stalls.append(cpu_seconds(pid) - began)
        time.sleep(0.2)
        return max(stalls), memory()

    def generate():
        time.sleep(0.2)
        return client.generate(model, "Hello", max_tokens=2, temperature=0).token_ids

    expected, before, steps = generate(), memory(), client.get_model(model).stats.steps
    with steady_load(watch, threads=1) as watched, steady_load(generate, threads=1) as answers:
        yield
    stall, peak = map(max, zip(*watched, strict=True))
    print(f"longest stall {stall:.2f} s, memory grew by {(peak - before) >> 20} MiB, {len(answers)} answers")
    assert answers and all(answer == expected for answer in answers)
    assert stall < longest_stall
    assert peak - before < MEMORY_CAP
    # A worker that was replaced would have begun to count again.
    assert client.get_model(model).stats.steps >= steps + len(answers)

"""Runs one call of an untrusted program, such as a chat template, in a fork whose time and memory are limited."""

import os
import signal
import warnings
from collections.abc import Callable
from typing import TypeVar

import msgspec

from service_core.processes.limits import cpu_limit, limit_memory

T = TypeVar("T")

_MORE_BYTES = 1 << 30
# The limit is on CPU time, so that a busy machine ends nothing. This one is for a fork that waits on a lock.
_WAITING_SECONDS = 120


def call_bounded(function: Callable[[], T], result: type[T], cpu_seconds: int) -> T | None:
    """None if the call raised, crashed or passed a limit. It must need no other thread of this process."""
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if not pid:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_WAITING_SECONDS)
            limit_memory(_MORE_BYTES)
            with cpu_limit(cpu_seconds), os.fdopen(writing, "wb") as pipe:
                pipe.write(msgspec.json.encode(function()))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        answer = pipe.read()
    return None if os.waitpid(pid, 0)[1] else msgspec.json.decode(answer, type=result)

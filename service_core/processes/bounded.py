"""Runs one call of an untrusted program, such as a chat template, in a fork whose time and memory are limited."""

import os
import resource
import signal
import warnings
from collections.abc import Callable
from typing import TypeVar

import msgspec
import psutil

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
            _limit(cpu_seconds)
            with os.fdopen(writing, "wb") as pipe:
                pipe.write(msgspec.json.encode(function()))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        answer = pipe.read()
    return None if os.waitpid(pid, 0)[1] else msgspec.json.decode(answer, type=result)


def _limit(cpu_seconds: int) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_WAITING_SECONDS)
    for kind, most in (
        (resource.RLIMIT_CPU, cpu_seconds),
        (resource.RLIMIT_AS, psutil.Process().memory_info().vms + _MORE_BYTES),
    ):
        given = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if given == resource.RLIM_INFINITY else min(most, given),) * 2)

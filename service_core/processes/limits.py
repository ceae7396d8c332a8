"""Limits that a child puts on itself before it runs a program that came with a request or a checkpoint."""

import contextlib
import resource
import signal
from collections.abc import Iterator
from typing import NoReturn

import psutil


class OutOfTime(BaseException):
    """No `Exception`, which the interrupted library might catch."""


def limit_memory(further_bytes: int) -> None:
    """Beyond this, Python raises `MemoryError` and Rust aborts. A crash leaves no core file."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    most = psutil.Process().memory_info().vms + further_bytes
    with contextlib.suppress(ValueError):  # A lower limit holds already.
        resource.setrlimit(resource.RLIMIT_AS, (most, most))


@contextlib.contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """Raises `OutOfTime`. If Python does not get to do that, the kernel ends the process with SIGPROF.

    Only the process's own time counts, so that a busy machine refuses nothing.
    """
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.setitimer(signal.ITIMER_PROF, 1.2 * seconds + 0.2)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _interrupt(*_: object) -> NoReturn:
    raise OutOfTime

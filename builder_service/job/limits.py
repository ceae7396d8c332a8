"""A build's limits on time and memory."""

import time
from contextlib import suppress

import psutil

from builder_service.settings import WorkerSettings
from service_core.errors import ResourceExhausted


def check_limits(settings: WorkerSettings, started: float, pid: int) -> None:
    if settings.job_seconds and time.monotonic() - started > settings.job_seconds:
        raise ResourceExhausted(
            "TIME_LIMIT", f"The build ran for over {settings.job_seconds:g} s, the worker's --job-seconds."
        )
    if settings.job_memory_bytes and (used := _private_bytes(pid)) > settings.job_memory_bytes:
        raise ResourceExhausted(
            "MEMORY_LIMIT",
            f"The build took {used} bytes of memory, over the worker's --job-memory-bytes of "
            f"{settings.job_memory_bytes}. Verification needs the most; verify=false skips it.",
        )


def _private_bytes(pid: int) -> int:
    """Of a process and all that it started. Mapped files do not count, since the kernel can drop them."""
    total = 0
    with suppress(psutil.Error):
        leader = psutil.Process(pid)
        for process in [leader, *leader.children(recursive=True)]:
            with suppress(psutil.Error):
                memory = process.memory_info()
                total += memory.rss - getattr(memory, "shared", 0)
    return total

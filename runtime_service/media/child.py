"""What the process of every decoder does: it takes one order, and answers under limits of time and memory."""

import os
from collections.abc import Callable
from typing import TypeVar

from service_core.errors import InvalidArgument, ServiceError
from service_core.failure import Failure
from service_core.processes.channel import Channel
from service_core.processes.limits import OutOfTime, cpu_limit, limit_memory

Order = TypeVar("Order")

MAX_MEMORY_BYTES = 2 << 30
_NICENESS = 5


def answer(channel: Channel, kind: type[Order], work: Callable[[Order], object], seconds: int, advice: str) -> None:
    """`advice` is for a file that passes a limit."""
    order = channel.receive(kind)
    # Running requests need their cores more.
    os.nice(_NICENESS)
    limit_memory(MAX_MEMORY_BYTES)
    try:
        with cpu_limit(seconds):
            channel.send((work(order), None))
    except ServiceError as error:
        channel.send((None, Failure.of(error)))
    except (OutOfTime, MemoryError):
        message = f"Decoding it takes over {seconds} s of CPU or {MAX_MEMORY_BYTES >> 30} GiB. {advice}"
        channel.send((None, Failure.of(InvalidArgument("LIMIT_EXCEEDED", message))))

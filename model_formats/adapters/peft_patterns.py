"""The regular expressions of a PEFT config, which can backtrack without end."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager

from model_formats.adapters.files import PEFT_CONFIG
from service_core.errors import InvalidArgument
from service_core.processes.limits import OutOfTime, cpu_limit

MOST_SECONDS = 30.0


# `re` keeps only 512, and an adapter can have one for each of its modules.
@functools.cache
def path_pattern(key: str) -> re.Pattern[str]:
    """What a key of `rank_pattern` or `alpha_pattern` stands for."""
    return re.compile(rf"(.*\.)?({key})$")


@contextmanager
def matching() -> Iterator[None]:
    """Compile and match inside this, on the main thread."""
    try:
        with cpu_limit(MOST_SECONDS):
            yield
    except re.error as error:
        problem = f"{error.pattern!r} is not a regular expression ({error})"
    except (OverflowError, RecursionError):
        problem = "one of its regular expressions is too large to compile"
    except OutOfTime:
        problem = f"its regular expressions need over {MOST_SECONDS:g} s. List the modules by name"
    else:
        return
    raise InvalidArgument("INVALID_ADAPTER", f"{PEFT_CONFIG}: {problem}")

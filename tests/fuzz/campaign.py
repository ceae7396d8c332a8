"""Feeds our parsers damaged samples. Each must give a result or a named error, in bounded time and memory."""

import argparse
import collections
import faulthandler
import resource
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from random import Random

import psutil

from service_core.errors import ServiceError
from service_core.failure import Failure
from tests.fuzz.mutations import mutate
from tests.fuzz.targets import TARGETS

CPU_SECONDS = 10
MEMORY_BYTES = 300 << 20


class TooSlow(BaseException):
    """No parser's `except Exception` catches it."""


def _interrupt(*_):
    raise TooSlow


def outcome(read):
    """The reason of a named error, or `read`. Anything else is raised."""
    # Linux then counts the peak afresh.
    Path("/proc/self/clear_refs").write_text("5")
    before, handler = _peak_bytes(), signal.signal(signal.SIGPROF, _interrupt)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        read()
        reason = "read"
    except ServiceError as error:
        reason = error.reason
        assert error.code != "INTERNAL" and len(Failure.of(error).message) < 1 << 20
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
    assert _peak_bytes() - before < MEMORY_BYTES, "too much memory"
    return reason


def _peak_bytes():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def fuzz(target, folder, cases):
    """Returns how often each outcome came, and a report for each place where a fault was raised."""
    patterns, read = target(folder)
    groups = [sorted(folder.glob(pattern)) for pattern in patterns]
    read()
    outcomes, faults = collections.Counter(), {}
    for case in cases:
        random = Random(case)
        path = random.choice(random.choice(groups))
        sample = path.read_bytes()
        _replace(path, mutate(path.name, sample, random))
        try:
            outcomes[outcome(read)] += 1
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A panic in a Rust library is no Exception.
            report = f"{target.__name__}, case {case}, {path.name}:\n{_summary(error)}"
            faults.setdefault((type(error), *traceback.extract_tb(error.__traceback__)[-1][:2]), report)
        _replace(path, sample)
    return outcomes, list(faults.values())


def _summary(error):
    places = [f"  {frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)[-4:]]
    return "\n".join([*places, f"  {error!r:.200}"])


def _replace(path, data):
    """A reader may still have the old file mapped."""
    path.unlink()
    path.write_bytes(data)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="by default, all")
    parser.add_argument("--times", type=int, default=30, help="how many times the cases of the quick run")
    parser.add_argument("--first", type=int, default=0, help="the first case, each of which is a seed")
    arguments, found = parser.parse_args(), 0
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (3 << 30),) * 2)
    for target, rounds in TARGETS.items():
        if target.__name__ in (arguments.targets or [target.__name__]):
            with tempfile.TemporaryDirectory() as folder:
                cases = range(arguments.first, arguments.first + rounds * arguments.times)
                outcomes, faults = fuzz(target, Path(folder), cases)
            print(f"{target.__name__}: {len(cases)} cases, {dict(outcomes)}", *faults, sep="\n", flush=True)
            found += len(faults)
    sys.exit(bool(found))


if __name__ == "__main__":
    main()

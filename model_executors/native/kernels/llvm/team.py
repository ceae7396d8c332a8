"""How a kernel's threads divide its loops.

Each loop has a part for every thread, and begins when the one before is done. A thread takes its own part, and then any
that is still unclaimed. So unlike a barrier, nothing waits for a thread whose core the front or a client is using,
unless it has begun a part.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from model_executors.native.kernels.llvm.language import (
    CACHE_LINE,
    I32,
    I64,
    POINTER,
    VOID,
    Pointer,
    Program,
    Value,
    Variable,
)

MOST_THREADS = 512
# Counters have a cache line each: first the parts done, and then for each part the last loop in which it was claimed.
_LINE = CACHE_LINE // 8
# What a thread keeps: the counters' address, its number, the number of threads, and the loops that it has passed.
_COUNTERS, _THREAD, _THREADS, _LOOPS = range(4)
# After this many looks, the awaited thread may be in need of this very core.
_SPINS = 256


def new_counters(program: Program, threads: Value) -> Pointer:
    counters = program.array(I64, (1 + MOST_THREADS) * _LINE)
    with program.loop(0, threads + 1) as line:
        (counters + line * _LINE).store(program.index(0))
    return counters


def new_member(program: Program, counters: Value, thread: Value | int, threads: Value | int) -> Pointer:
    member = program.array(I64, 4)
    for place, value in {_THREAD: thread, _THREADS: threads, _LOOPS: 0}.items():
        (member + place).store(program.index(value))
    (member + _COUNTERS).store(counters)
    return member


class TeamProgram(Program):
    """Its function's second argument is from `new_member`. Tensors may be touched only within `share`."""

    @property
    def member(self) -> Pointer:
        return Pointer(self, self.builder.function.args[1], I64)

    @contextmanager
    def share(self, count: Value | int) -> Iterator[Value]:
        """A loop over `range(count)`, which all threads must come to."""
        member = self.member
        done = Pointer(self, member.view(POINTER)[_COUNTERS].code, I64)
        thread, threads, passed = member[_THREAD], member[_THREADS], member[_LOOPS]
        (member + _LOOPS).store(passed + 1)
        self._wait(done, passed * threads)
        with self.loop(thread, thread + threads) as turn:
            part = turn % threads
            claim = done + (part + 1) * _LINE
            with (
                self.when(self._read(claim) < passed + 1),
                self.when(self._change("max", claim, passed + 1) < passed + 1),
            ):
                with self.loop(part * count // threads, (part + 1) * count // threads) as index:
                    yield index
                self._change("add", done, self.index(1))

    def _wait(self, counter: Pointer, least: Value) -> None:
        looks = Variable(self.index(0))
        with self.repeat(lambda: self._read(counter) < least):
            self.call("llvm.x86.sse2.pause", VOID)
            looks.value += 1
            with self.when(looks.value > _SPINS):
                self.call("sched_yield", I32)

    def _read(self, counter: Pointer) -> Value:
        return Value(self, self.builder.load_atomic(counter.code, "acquire", 8, typ=I64))

    def _change(self, operation: str, counter: Pointer, operand: Value) -> Value:
        """Gives the value before."""
        return self.emit("atomic_rmw", operation, counter.code, operand.code, "acq_rel")

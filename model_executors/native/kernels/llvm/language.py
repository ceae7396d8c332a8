"""A small vector language, in which a Python function writes a kernel's LLVM code as it runs.

Python's own loops and conditions are thus unrolled and decided beforehand; those of `Program` happen in the kernel.
Nothing checks an address.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

F16, F32 = ir.HalfType(), ir.FloatType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
POINTER, VOID = ir.PointerType(), ir.VoidType()
CACHE_LINE = 64


def vector(element: Any, lanes: int) -> Any:
    """One lane is a scalar."""
    return element if lanes == 1 else ir.VectorType(element, lanes)


@dataclass(frozen=True, slots=True)
class Value:
    """A number or a vector. Integers are signed, and a scalar on the right of an operator is broadcast."""

    program: Program
    code: Any

    @property
    def lanes(self) -> int:
        return getattr(self.code.type, "count", 1)

    @property
    def element(self) -> Any:
        return getattr(self.code.type, "element", self.code.type)

    def __add__(self, other: Operand) -> Value:
        return self._apply("fadd", "add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._apply("fsub", "sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._apply("fmul", "mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._apply("fdiv", "", other)

    def __floordiv__(self, other: Operand) -> Value:
        """Of integers that are not negative, as is `%`."""
        return self._apply("", "udiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self._apply("", "urem", other)

    def __and__(self, other: Operand) -> Value:
        return self._apply("", "and_", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._apply("", "shl", other)

    def __lt__(self, other: Operand) -> Value:
        return self._apply("fcmp_ordered", "icmp_signed", other, "<")

    def __gt__(self, other: Operand) -> Value:
        return self._apply("fcmp_ordered", "icmp_signed", other, ">")

    def __getitem__(self, lanes: Sequence[int]) -> Value:
        return self.shuffled(self, lanes)

    def like(self, other: Operand) -> Value:
        """`other` in this one's type."""
        if not isinstance(other, Value):
            return self.program.constant(other, self.element, self.lanes)
        return other if other.lanes == self.lanes else other.broadcast(self.lanes)

    def at_least(self, least: Operand) -> Value:
        """NaN stays, as in `at_most`."""
        return self.replaced(self < least, least)

    def at_most(self, most: Operand) -> Value:
        return self.replaced(self > most, most)

    def replaced(self, where: Value, other: Operand) -> Value:
        return self.program.emit("select", where.code, self.like(other).code, self.code)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        return self.intrinsic("fma", factor, addend)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """One of LLVM's whose operands and result all have this type."""
        return self.program.call(f"llvm.{name}.{self.suffix}", self.code.type, self, *map(self.like, others))

    def to(self, element: Any) -> Value:
        """The same numbers in another type."""
        whole, to_whole = (isinstance(each, ir.IntType) for each in (self.element, element))
        if whole and to_whole:
            cast = "sext" if element.width > self.element.width else "trunc"
        else:
            cast = "sitofp" if whole else "fptosi" if to_whole else "fpext"
        return self.program.emit(cast, self.code, vector(element, self.lanes))

    def view(self, element: Any, lanes: int | None = None) -> Value:
        """The same bits in another type."""
        return self.program.emit("bitcast", self.code, vector(element, lanes or self.lanes))

    def broadcast(self, lanes: int) -> Value:
        first = ir.Constant(ir.VectorType(self.element, 1), None)
        return self.program.emit("insert_element", first, self.code, I32(0))[[0] * lanes]

    def shuffled(self, other: Value, lanes: Sequence[int]) -> Value:
        """Those lanes of this vector followed by `other`."""
        return self.program.emit("shuffle_vector", self.code, other.code, ir.VectorType(I32, len(lanes))(list(lanes)))

    def sum(self) -> Value:
        return self._reduced(Value.__add__)

    def max(self) -> Value:
        return self._reduced(Value.at_least)

    @property
    def suffix(self) -> str:
        return f"v{self.lanes}" * (self.lanes > 1) + str(self.element.intrinsic_name)

    def _reduced(self, combine: Any) -> Value:
        value = self
        while half := value.lanes // 2:
            value = combine(value[range(half)], value[range(half, 2 * half)])
        return self.program.emit("extract_element", value.code, I32(0))

    def _apply(self, for_floats: str, for_integers: str, other: Operand, *relation: str) -> Value:
        instruction = for_integers if isinstance(self.element, ir.IntType) else for_floats
        return self.program.emit(instruction, *relation, self.code, self.like(other).code)


Operand = Value | float


@dataclass(frozen=True, slots=True)
class Pointer:
    """Offsets count elements."""

    program: Program
    code: Any
    element: Any

    def __add__(self, offset: Value | int) -> Pointer:
        index = self.program.index(offset).code
        return Pointer(
            self.program, self.program.builder.gep(self.code, [index], source_etype=self.element), self.element
        )

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load(1)

    def view(self, element: Any) -> Pointer:
        return Pointer(self.program, self.code, element)

    def load(self, lanes: int, mask: Value | None = None) -> Value:
        """Lanes outside `mask` are not read, and are 0."""
        if mask is None:
            return Value(self.program, self.program.builder.load(self.code, typ=vector(self.element, lanes), align=1))
        zeros = self.program.constant(0, self.element, lanes)
        name = f"llvm.masked.load.{zeros.suffix}.p0"
        return self.program.call(name, zeros.code.type, self, self.program.constant(1, I32), mask, zeros)

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.program.builder.store(value.code, self.code, align=1)
        else:
            name = f"llvm.masked.store.{value.suffix}.p0"
            self.program.call(name, VOID, value, self, self.program.constant(1, I32), mask)

    def prefetch(self, size: int) -> None:
        """Start to bring that many bytes into the second-level cache. Any address will do."""
        reading, locality, data = (self.program.constant(flag, I32) for flag in (0, 2, 1))
        for offset in range(0, size, CACHE_LINE):
            self.program.call("llvm.prefetch.p0", VOID, self.view(I8) + offset, reading, locality, data)


class Variable:
    """A value that a loop changes. The compiler keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._place, self._lanes = initial.program.array(initial.element, initial.lanes, initial.lanes), initial.lanes
        self.value = initial

    @property
    def value(self) -> Value:
        return self._place.load(self._lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._place.store(value)


class Program:
    """The function that each of a kernel's threads runs."""

    def __init__(self, function: Any) -> None:
        self.builder = ir.IRBuilder(function.append_basic_block())

    def emit(self, instruction: str, *operands: Any) -> Value:
        return Value(self, getattr(self.builder, instruction)(*operands))

    def call(self, name: str, result: Any, *arguments: Value | Pointer) -> Value:
        module, codes = self.builder.module, [argument.code for argument in arguments]
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [code.type for code in codes]), name)
        return self.emit("call", module.globals[name], codes)

    def call_address(self, address: Value, *arguments: Pointer) -> None:
        function = self.builder.inttoptr(address.code, ir.FunctionType(VOID, [POINTER] * len(arguments)).as_pointer())
        self.builder.call(function, [argument.code for argument in arguments])

    def constant(self, number: float, element: Any = F32, lanes: int = 1) -> Value:
        scalar = element(number if isinstance(element, ir.IntType) else float(number))
        return Value(self, scalar if lanes == 1 else ir.VectorType(element, lanes)([scalar] * lanes))

    def index(self, number: Value | int) -> Value:
        return number.to(I64) if isinstance(number, Value) else self.constant(number, I64)

    def arange(self, lanes: int) -> Value:
        return Value(self, ir.VectorType(I32, lanes)(list(range(lanes))))

    def joined(self, scalars: Sequence[Value]) -> Value:
        result = self.constant(0, scalars[0].element, len(scalars))
        for lane, scalar in enumerate(scalars):
            result = self.emit("insert_element", result.code, scalar.code, I32(lane))
        return result

    def array(self, element: Any, size: int, lanes: int = 1) -> Pointer:
        """On the thread's stack."""
        start = ir.IRBuilder()
        start.position_at_start(self.builder.function.entry_basic_block)
        place = start.alloca(vector(element, lanes), size // lanes)
        place.type, place.align = POINTER, CACHE_LINE
        self.builder.position_at_end(self.builder.block)
        return Pointer(self, place, element)

    def when(self, condition: Value) -> AbstractContextManager[Any]:
        branch: AbstractContextManager[Any] = self.builder.if_then(condition.code)
        return branch

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        builder = self.builder
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(condition().code, body, after)
        builder.position_at_end(body)
        yield
        builder.branch(test)
        builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        counter = Variable(self.index(start))
        with self.repeat(lambda: counter.value < self.index(stop)):
            yield counter.value
            counter.value += step

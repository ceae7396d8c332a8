"""Intel's AMX: eight registers that each hold a small matrix, and products of signed by unsigned bytes among them."""

from collections.abc import Iterator
from contextlib import contextmanager

from model_executors.native.kernels.llvm.language import CACHE_LINE, I8, I16, VOID, Pointer, Program, Value

ROWS = 16
# The registers' numbers. `SUMS[i][j]` is of `INPUTS[i]` and `WEIGHTS[j]`.
SUMS, INPUTS, WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)
# Where the processor looks for each register's bytes in a row, and for its rows.
_WIDTHS_AT, _ROWS_AT = 16, 48


@contextmanager
def configured(program: Program, needed: Value, columns: int) -> Iterator[None]:
    """For products over that many columns. A row of `WEIGHTS` has four of them, for each of 16 outputs."""
    shapes = dict.fromkeys(SUMS[0] + SUMS[1], (ROWS, CACHE_LINE)) | dict.fromkeys(INPUTS, (ROWS, columns))
    shapes |= dict.fromkeys(WEIGHTS, (columns // 4, CACHE_LINE))
    with program.when(needed):
        config = program.array(I8, CACHE_LINE)
        config.store(program.constant(0, I8, CACHE_LINE))
        config.store(program.constant(1, I8))
        for register, (rows, width) in shapes.items():
            ((config + _WIDTHS_AT).view(I16) + register).store(program.constant(width, I16))
            (config + _ROWS_AT + register).store(program.constant(rows, I8))
        program.call("llvm.x86.ldtilecfg", VOID, config)
    yield
    with program.when(needed):
        program.call("llvm.x86.tilerelease", VOID)


def zero(program: Program, register: int) -> None:
    program.call("llvm.x86.tilezero", VOID, program.constant(register, I8))


def load(register: int, start: Pointer, row_bytes: Value | int) -> None:
    program = start.program
    program.call("llvm.x86.tileloadd64", VOID, program.constant(register, I8), start, program.index(row_bytes))


def store(register: int, start: Pointer, row_bytes: int) -> None:
    program = start.program
    program.call("llvm.x86.tilestored64", VOID, program.constant(register, I8), start, program.index(row_bytes))


def multiply_add(program: Program, sums: int, inputs: int, weights: int) -> None:
    program.call("llvm.x86.tdpbsud", VOID, *(program.constant(register, I8) for register in (sums, inputs, weights)))

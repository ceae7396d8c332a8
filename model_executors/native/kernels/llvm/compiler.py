"""Compiles a kernel for this processor, to run on torch's own OpenMP threads."""

import ctypes
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from llvmlite import binding, ir
from torch import Tensor

from model_executors.native.kernels.llvm.language import I32, I64, POINTER, VOID, Pointer, Program, Value
from model_executors.native.kernels.llvm.team import MOST_THREADS, TeamProgram, new_counters, new_member
from model_executors.native.kernels.weight import Weight

Argument = Tensor | int | None

_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
# Fewer elements than this are done before a second thread has joined in.
_SHARED_WORK = 2**15


class Target(NamedTuple):
    """`cpu` is LLVM's name for a set of instructions."""

    cpu: str
    lanes: int  # floats in a register
    vnni: bool = False
    amx: bool = False


AVX2 = Target("x86-64-v3", 8)
AVX512 = Target("x86-64-v4", 16)
VNNI = Target("x86-64-v4", 16, vnni=True)
AMX = Target("x86-64-v4", 16, vnni=True, amx=True)


class Kernel:
    def __init__(self, engine: Any, parameters: int) -> None:
        # It owns the machine code.
        self._engine = engine
        # What each thread runs, given the addresses of the arguments and of its place in the team.
        self.body: int = engine.get_function_address("body")
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (1 + parameters))
        self._launch = signature(engine.get_function_address("launch"))

    def __call__(self, threads: int, *arguments: Argument, weight: Weight | None = None) -> None:
        """`weight` is the one whose tensors are among the arguments."""
        if (launches := recorded.get()) is not None:
            launches.append(Launch(self, arguments, weight))
        self._launch(threads, *words_of(arguments))


class Launch(NamedTuple):
    kernel: Kernel
    arguments: Sequence[Argument]
    weight: Weight | None


# Gets every launch, while `recording.record` runs.
recorded: ContextVar[list[Launch] | None] = ContextVar("recorded", default=None)


def words_of(arguments: Sequence[Argument]) -> list[int]:
    return [0 if each is None else each if isinstance(each, int) else each.data_ptr() for each in arguments]


@cache
def host() -> Target:
    """torch's choice is followed, so `ATEN_CPU_CAPABILITY=avx2` holds here too."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return AVX2
    features = binding.get_host_cpu_features()
    if not features["avx512vnni"]:
        return AVX512
    # A process must ask Linux for AMX.
    return AMX if features["amx-int8"] and torch.cpu._init_amx() else VNNI


def threads_for(elements: int) -> int:
    return 1 if elements < _SHARED_WORK else torch.get_num_threads()


def compile_kernel(target: Target, parameters: Sequence[Any], write: Callable[..., None]) -> Kernel:
    """`write` gets a `TeamProgram` and the arguments. A parameter is `int`, or the type of what an address holds."""
    module = ir.Module()
    body = ir.Function(module, ir.FunctionType(VOID, [POINTER, POINTER]), "body")
    program = TeamProgram(body)
    words = Pointer(program, body.args[0], I64)
    arguments = [
        words[place] if kind is int else Pointer(program, words.view(POINTER)[place].code, kind)
        for place, kind in enumerate(parameters)
    ]
    write(program, *arguments)
    program.builder.ret_void()
    _write_launch(module, len(parameters))

    features = ",".join(["+avx512vnni"] * target.vnni + ["+amx-tile", "+amx-int8"] * target.amx)
    machine = _x86().create_target_machine(cpu=target.cpu, features=features, opt=2, jit=True)
    parsed = binding.parse_assembly(str(module), binding.create_context())
    parsed.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    engine = binding.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    return Kernel(engine, len(parameters))


def _write_launch(module: Any, count: int) -> None:
    """Threads get one address: that of the team's counters, followed by the arguments."""
    join = ir.Function(module, ir.FunctionType(VOID, [POINTER]), "join")
    program = Program(join)
    words = Pointer(program, join.args[0], I64)
    place = (program.call(name, I32) for name in ("omp_get_thread_num", "omp_get_num_threads"))
    program.call("body", VOID, words + 1, new_member(program, words[0], *place))
    program.builder.ret_void()

    launch = ir.Function(module, ir.FunctionType(VOID, [I64] * (1 + count)), "launch")
    program = Program(launch)
    wanted, *arguments = (Value(program, argument) for argument in launch.args)
    threads, words = wanted.at_most(MOST_THREADS), program.array(I64, 1 + count)
    counters = program.emit("ptrtoint", new_counters(program, threads).code, I64)
    for index, word in enumerate([counters, *arguments]):
        (words + index).store(word)
    with program.builder.if_else((threads > 1).code) as (several, alone):
        with several:
            program.call("GOMP_parallel", VOID, Value(program, join), words, threads.to(I32), program.constant(0, I32))
        with alone:
            program.call("body", VOID, words + 1, new_member(program, counters, 0, 1))
    program.builder.ret_void()


@cache
def _x86() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # A library's handle also finds the symbols of what it depends on.
    library = ctypes.CDLL(torch._C.__file__)
    for name in _OPENMP:
        binding.add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)
    return binding.Target.from_triple(binding.get_process_triple())

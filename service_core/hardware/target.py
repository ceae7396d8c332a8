"""Which backend builds or serves an artifact, and why."""

from collections.abc import Sequence

import msgspec

from service_core.errors import FailedPrecondition, InvalidArgument, refuse_all
from service_core.hardware.machine import Machine
from service_core.options.build import Backend, BuildOptions
from service_core.options.load import LoadOptions


class Target(msgspec.Struct, frozen=True, kw_only=True):
    """The only environment in which an engine loads. The card's name is for people; it need not match."""

    gpu: str
    gpu_name: str = ""
    trtllm_version: str
    tensorrt_version: str

    def __str__(self) -> str:
        card = f"{self.gpu} ({self.gpu_name})" if self.gpu_name else self.gpu
        return f"{card} with TensorRT-LLM {self.trtllm_version} and TensorRT {self.tensorrt_version}"

    def accepts(self, engine: "Target") -> bool:
        return msgspec.structs.replace(engine, gpu_name=self.gpu_name) == self


class Choice(msgspec.Struct, frozen=True):
    backend: Backend
    reason: str
    # For a `trtllm` build, what the engine is compiled for.
    target: Target | None = None


def target_of(machine: Machine, device: int = 0) -> Target | None:
    """What engines are compiled for on this GPU of the machine; None if it can compile none."""
    if machine.problem:
        return None
    return Target(
        gpu=machine.gpus[device].capability,
        gpu_name=machine.gpus[device].name,
        trtllm_version=machine.trtllm_version,
        tensorrt_version=machine.tensorrt_version,
    )


def choose_build_backend(options: BuildOptions, obstacles: Sequence[str], machine: Machine) -> Choice:
    """`obstacles` are what TensorRT-LLM cannot do for this build."""
    if options.backend == "native":
        return Choice("native", "backend=native was asked for")
    demanded = options.backend == "trtllm" or options.engine.gpu is not None
    target = target_of(machine)
    if target is None:
        if demanded:
            raise FailedPrecondition("TRTLLM_UNAVAILABLE", f"No engine can be built here: {machine.diagnosis}")
        return Choice("native", str(machine.problem))
    if options.engine.gpu not in (None, target.gpu):
        raise FailedPrecondition("WRONG_GPU", f"engine.gpu is {options.engine.gpu}, but this worker has {target}")
    if demanded:
        refuse_all("TRTLLM_UNSUPPORTED", "TensorRT-LLM cannot build this (backend=native can)", obstacles)
    if obstacles:
        return Choice("native", "TensorRT-LLM cannot build this: " + "; ".join(obstacles))
    return Choice("trtllm", f"this machine has {target}", target)


def choose_load_backend(
    options: LoadOptions, engine: Target | None, machine: Machine, *, ranks: int, native_can_serve: bool
) -> Choice:
    """`engine` is the artifact's target, None if it has no engine; `ranks` is its tp x pp."""
    hindrance = (
        "backend=native was asked for"
        if options.backend == "native"
        else _engine_hindrance(options, engine, machine, ranks)
    )
    if hindrance is None:
        return Choice("trtllm", f"the engine was compiled for this machine: {engine}")
    explained = machine.diagnosis if hindrance == machine.problem else hindrance
    if options.backend == "trtllm":
        reason = "TRTLLM_UNAVAILABLE" if machine.problem else "ENGINE_MISMATCH"
        raise FailedPrecondition(reason, f"backend=trtllm cannot serve this artifact: {explained}")
    if not native_can_serve:
        refusal = InvalidArgument if options.backend == "native" else FailedPrecondition
        raise refusal("ENGINE_ONLY", f"Only this artifact's engine can serve it, but {explained}")
    return Choice("native", hindrance)


def _engine_hindrance(options: LoadOptions, engine: Target | None, machine: Machine, ranks: int) -> str | None:
    if options.device == "cpu":
        return "device=cpu was asked for, and engines need a GPU"
    if machine.problem:
        return machine.problem
    if engine is None:
        return "the artifact has no engine (to get one, build it with backend=trtllm)"
    if options.sink_tokens:
        return "sink_tokens was asked for, and TensorRT-LLM 1.2 has no attention sinks"
    if options.ranks not in (None, ranks):
        return f"ranks={options.ranks} was asked for, and the engine has {ranks}"
    devices = options.device_ids or tuple(range(ranks))
    if len(devices) != ranks or len(set(devices)) != ranks:
        return f"the engine has {ranks} rank(s), so device_ids must name as many different GPUs"
    if max(devices) >= len(machine.gpus):
        return f"the engine needs GPU(s) {list(devices)}, and this machine has {len(machine.gpus)}"
    if ranks > 1 and not machine.mpirun:
        return f"the engine has {ranks} ranks, and mpirun is not on PATH (install Open MPI)"
    for device in devices:
        here = target_of(machine, device)
        if here and not here.accepts(engine):
            return f"the engine was compiled for {engine}, and this machine has {here} (build it again here)"
    return None

"""What this machine offers the `trtllm` backend. Nothing heavy is imported into the calling process."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys

import msgspec
from msgspec.structs import replace

from enginehouse.interpreter import FORGET_CURRENT_FOLDER

INSTALL_COMMAND = "pip install 'tensorrt-llm>=1.2.1,<1.3'"
_SUPPORTED_RELEASE = "1.2"
_PROBE_SECONDS = 300
_VERSIONS_MARK = "versions:"
# The import is the only proof that the library's CUDA and MPI dependencies are in place.
_PRINT_VERSIONS = (
    f"import tensorrt, tensorrt_llm; print('\\n{_VERSIONS_MARK}', tensorrt_llm.__version__, tensorrt.__version__)"
)


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    # The compute capability, such as "sm90".
    capability: str
    memory_bytes: int
    # At the time of the probe.
    free_bytes: int


class Machine(msgspec.Struct, frozen=True, kw_only=True):
    # Those that CUDA_VISIBLE_DEVICES leaves, in its order.
    gpus: tuple[Gpu, ...] = ()
    trtllm_version: str = ""
    tensorrt_version: str = ""
    mpirun: bool = False
    # Why `trtllm` cannot run here; None if it can.
    problem: str | None = None
    remedy: str = ""

    @property
    def diagnosis(self) -> str:
        """For whoever wanted `trtllm`. Those who get `native` by default need hear only the problem."""
        return f"{self.problem} ({self.remedy})" if self.remedy else self.problem or ""


@functools.cache
def this_machine() -> Machine:
    """Instant without TensorRT-LLM. With it, the first call blocks for the seconds that its import takes."""
    machine = Machine(gpus=visible_gpus(), mpirun=shutil.which("mpirun") is not None)
    if importlib.util.find_spec("tensorrt_llm") is None:
        return replace(machine, problem="TensorRT-LLM is not installed", remedy=f"to add it: {INSTALL_COMMAND}")
    if not machine.gpus:
        return replace(machine, problem="no NVIDIA GPU is visible", remedy="see nvidia-smi and CUDA_VISIBLE_DEVICES")
    return _with_library(machine)


def _with_library(machine: Machine) -> Machine:
    succeeded, output = _run(sys.executable, "-c", f"{FORGET_CURRENT_FOLDER}; {_PRINT_VERSIONS}")
    if not succeeded or _VERSIONS_MARK not in output:
        cause = output.strip().rpartition("\n")[2]
        return replace(machine, problem=f"TensorRT-LLM is installed but fails to load: {cause}")
    trtllm, tensorrt = output.rpartition(_VERSIONS_MARK)[2].split()[:2]
    machine = replace(machine, trtllm_version=trtllm, tensorrt_version=tensorrt)
    if trtllm.startswith(f"{_SUPPORTED_RELEASE}."):
        return machine
    problem = f"TensorRT-LLM {trtllm} is installed, but engines need {_SUPPORTED_RELEASE}.x"
    return replace(machine, problem=problem, remedy=f"to get it: {INSTALL_COMMAND}")


def visible_gpus() -> tuple[Gpu, ...]:
    succeeded, output = _run(
        "nvidia-smi", "--query-gpu=uuid,compute_cap,memory.total,memory.free,name", "--format=csv,noheader,nounits"
    )
    rows = [line.split(", ", 4) for line in output.splitlines() if succeeded and line.count(", ") >= 4]
    by_uuid = {
        uuid: Gpu(
            name=name.strip(),
            capability="sm" + capability.replace(".", ""),
            memory_bytes=_bytes(total),
            free_bytes=_bytes(free),
        )
        for uuid, capability, total, free, name in rows
    }
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    return tuple(by_uuid.values()) if selection is None else _selected(by_uuid, selection)


def _bytes(mebibytes: str) -> int:
    """Boards that share the host's memory report "[N/A]"."""
    return int(mebibytes) << 20 if mebibytes.isdigit() else 0


def _selected(by_uuid: dict[str, Gpu], selection: str) -> tuple[Gpu, ...]:
    """As in CUDA, an entry is an index or the start of a UUID, and the first bad one ends the list."""
    chosen = []
    for entry in (part.strip() for part in selection.split(",")):
        matches = [
            gpu
            for index, (uuid, gpu) in enumerate(by_uuid.items())
            # A MIG instance's id does not name its card, so the first card stands for it.
            if entry == str(index) or entry.startswith("MIG-") or (entry and uuid.startswith(entry))
        ]
        if not matches:
            break
        chosen.append(matches[0])
    return tuple(chosen)


def _run(*command: str) -> tuple[bool, str]:
    """Whether it succeeded, with its output if so and its error text if not."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    if done.returncode:
        return False, done.stderr or f"exit status {done.returncode}"
    return True, done.stdout

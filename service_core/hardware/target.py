"""What an engine is compiled for."""

import msgspec

from service_core.hardware.machine import Machine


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

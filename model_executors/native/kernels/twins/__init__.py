"""Each kernel in plain PyTorch: the CPU path, and the oracle that the Triton kernels are tested against."""

from model_executors.native.kernels.twins.attend import TwinAttention
from model_executors.native.kernels.twins.pointwise import activate, add_norm
from model_executors.native.kernels.twins.products import prepare, project, project_activated, project_experts

__all__ = ["activate", "add_norm", "attention", "prepare", "project", "project_activated", "project_experts"]

attention = TwinAttention

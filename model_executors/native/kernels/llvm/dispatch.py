"""The `Kernels` of an x86 processor: compiled ones for what a dense step spends its time on, and reference ones."""

from typing import Any

from torch import Tensor

from model_executors.native.kernels import reference
from model_executors.native.kernels.inputs import Cast
from model_executors.native.kernels.llvm import matmul, pointwise
from model_executors.native.kernels.llvm.attention import LlvmAttention
from model_executors.native.kernels.weight import Weight
from model_formats.spec.feed_forward import Activation

attention = LlvmAttention
add_norm, activate = pointwise.add_norm, pointwise.activate
prepare, project = matmul.prepare, matmul.project


def __getattr__(name: str) -> Any:
    return getattr(reference, name)


def project_activated(x: Tensor, weight: Weight, activation: Activation, gated: bool, cast: Cast = None) -> Tensor:
    return activate(project(x, weight), activation, gated, cast)

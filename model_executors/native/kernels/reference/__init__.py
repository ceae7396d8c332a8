"""Each kernel in plain PyTorch: the oracle of the others, and the CPU path where `llvm` has no kernel."""

from model_executors.native.kernels.reference.attention import ReferenceAttention
from model_executors.native.kernels.reference.blocks import copy_blocks
from model_executors.native.kernels.reference.draw import draw
from model_executors.native.kernels.reference.experts import experts_down, experts_up, given_routes, route
from model_executors.native.kernels.reference.logits import mask_logits, penalize, summarize_blocks
from model_executors.native.kernels.reference.lora import add_lora
from model_executors.native.kernels.reference.matmul import prepare, project, project_activated
from model_executors.native.kernels.reference.pointwise import activate, add_norm
from model_executors.native.kernels.reference.recurrence import ReferenceRecurrence, gated_norm

__all__ = [
    "activate",
    "add_lora",
    "add_norm",
    "attention",
    "copy_blocks",
    "draw",
    "experts_down",
    "experts_up",
    "gated_norm",
    "given_routes",
    "mask_logits",
    "penalize",
    "prepare",
    "project",
    "project_activated",
    "recurrence",
    "route",
    "summarize_blocks",
]

attention = ReferenceAttention
recurrence = ReferenceRecurrence

"""How much of its device's memory a model's cache may take."""

import math
from typing import Literal, NamedTuple

import torch

from model_executors.native.model import Transformer
from model_executors.native.runner.cuda_graphs import longest_graph
from model_formats.spec.block import Block
from model_formats.spec.feed_forward import Experts, FeedForward
from model_formats.spec.hf_modules import HfLayer
from model_formats.spec.tensors import stack_tensors
from service_core.hardware.memory import host_memory
from service_core.options.load import LoadOptions

GIB = 2**30
# Rows that get their logits at once, and fewer for those that need float32 copies.
HEAD_ROWS = 2048
COPIED_ROWS = 256
# Two models at this share fit side by side, so a swap needs no pause.
_MEMORY_FRACTION = 0.45
# Where the weights alone come near that share, the cache still gets this part of the rest.
_LEAST_FRACTION = 0.25
# And this part where no second model of the same size could load beside it.
_SOLE_FRACTION = 0.9
# For workspaces and the allocator's slack.
_CUDA_SLACK = 2 * GIB
# Above what CUDA's context takes, or the interpreter and its libraries.
PROCESS_BYTES = GIB


class DeviceMemory(NamedTuple):
    total: int
    # The model's weights and a step's working memory.
    needed: int
    # What those and other processes leave.
    free: int

    @property
    def alone(self) -> "DeviceMemory":
        """As it would be without other processes."""
        return self._replace(free=max(self.free, self.total - self.needed - PROCESS_BYTES))


def reserved_bytes(device: torch.device, kind: Literal["current", "peak"] = "current") -> int:
    """torch's own functions for this leave a cycle of some hundred objects to the garbage collector on each call."""
    return int(torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"][kind])


def measure(model: Transformer, working: int, ranks: int) -> DeviceMemory:
    """`ranks` share the device, and see the same memory free before any of them takes it."""
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(model.device)
        working += _CUDA_SLACK
        return DeviceMemory(total, reserved_bytes(model.device) + working, free // ranks - working)
    total, available = host_memory()
    shapes = (info.shape for stack in model.spec.stacks.values() for info in stack_tensors(stack).values())
    held = sum(map(math.prod, shapes)) * model.dtype.itemsize
    # Weights that are mapped from their files count as available.
    return DeviceMemory(total, held + working, min(available // ranks, total // ranks - held) - working)


def cache_bytes(memory: DeviceMemory, options: LoadOptions) -> int:
    budgets: list[float] = [memory.free]
    if options.memory_fraction:
        budgets.append(options.memory_fraction * memory.total - memory.needed)
    if options.kv_cache_fraction:
        budgets.append(options.kv_cache_fraction * memory.free)
    if not (options.memory_fraction or options.kv_cache_fraction or options.kv_cache_tokens):
        budgets.append(_default_bytes(memory))
    return int(min(budgets))


def _default_bytes(memory: DeviceMemory) -> float:
    """It depends on the device's size and not on what else runs there, so a swap gets what a first load does."""
    rest = memory.total - memory.needed
    modest = max(_MEMORY_FRACTION * memory.total - memory.needed, _LEAST_FRACTION * rest)
    room_for_another = rest - modest > memory.needed + PROCESS_BYTES
    return modest if room_for_another else _SOLE_FRACTION * rest


def working_bytes(model: Transformer, rows: int, tokens: int) -> int:
    """A bound on what a step allocates: a layer's activations, and logits with their float32 copies."""
    widest = max(
        stack.hidden_size * 8 + max(map(_inner_width, stack.blocks(Block))) * 4 for stack in model.spec.stacks.values()
    )
    logits = model.vocab_size * (min(rows, HEAD_ROWS) * model.dtype.itemsize + min(rows, COPIED_ROWS) * 16)
    picture_rows = tokens * model.row_width if model.tower else 0
    # Graphs keep their activations in a pool of their own.
    in_graphs = min(tokens, longest_graph(model.spec))
    return ((tokens + in_graphs) * widest + picture_rows) * model.dtype.itemsize + logits


def _inner_width(block: Block) -> int:
    if not isinstance(block, FeedForward):
        return block.inner_width if isinstance(block, HfLayer) else 0
    return block.intermediate_size * (block.top_k if isinstance(block, Experts) else 1)

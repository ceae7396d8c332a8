"""Fits the KV cache and the batch into the model's memory budget."""

import math
import os
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from model_executors.native.cache.cache_map import CacheMap
from model_executors.native.model import Transformer
from model_executors.native.runner.cuda_graphs import LONGEST_GRAPH
from model_formats.spec.feed_forward import Experts, FeedForward
from model_formats.spec.tensors import stack_tensors
from service_core.errors import InvalidArgument, ResourceExhausted
from service_core.options.build import Limits
from service_core.options.load import LoadOptions

# Rows that get their logits at once, and fewer for those that need float32 copies.
HEAD_ROWS = 2048
COPIED_ROWS = 256
_PAGE_SIZE = 16
_STEP_TOKENS = {"cuda": 8192, "cpu": 512}
_CPU_ROWS = 256
# Two models at this share fit side by side, which a swap needs.
_MEMORY_FRACTION = 0.45
# Where the weights alone come near that share, the cache still gets this part of the free memory.
_LEAST_FREE_FRACTION = 0.25
# A CPU cannot keep a larger cache busy.
_CPU_CACHE_TOKENS = 16384
_GIB = 2**30


@dataclass(frozen=True)
class Sizes:
    limits: Limits
    pages: int
    page_size: int
    step_tokens: int


def choose_sizes(model: Transformer, limits: Limits, options: LoadOptions) -> Sizes:
    """Call this once the weights and the LoRA slots are on the device."""
    kind = model.device.type
    step_tokens = options.max_num_tokens or limits.max_num_tokens or _STEP_TOKENS[kind]
    if (options.max_batch_size or 0) > limits.max_batch_size:
        raise InvalidArgument(
            "LIMIT_EXCEEDED",
            f"max_batch_size is above the artifact's {limits.max_batch_size}. Build with a higher one.",
        )
    default_rows = limits.max_batch_size if kind == "cuda" else min(limits.max_batch_size, _CPU_ROWS)
    rows = min(options.max_batch_size or max(default_rows, limits.max_beam_width), step_tokens)
    page_size = limits.tokens_per_block or _PAGE_SIZE
    paging = CacheMap(0, page_size, reuse=False, sinks=options.sink_tokens)

    source_pages = paging.pages_for(limits.max_input_len) if model.spec.decoder.cross_attention else 0
    sequence_pages = paging.pages_for(limits.max_seq_len) + source_pages + 1
    useful = max(rows * sequence_pages, paging.pages_for(_CPU_CACHE_TOKENS))
    if options.kv_cache_tokens:
        useful = paging.pages_for(options.kv_cache_tokens)
    elif kind == "cpu" and not (options.memory_fraction or options.kv_cache_fraction):
        useful = max(limits.max_beam_width * sequence_pages, paging.pages_for(_CPU_CACHE_TOKENS))
    budget = _cache_bytes(model, options, _working_bytes(model, rows, max(step_tokens, source_pages * page_size)))
    pages = model.group.least(min(useful, budget // model.page_bytes(page_size)))
    if pages < 1 + bool(source_pages):
        raise ResourceExhausted(
            "OUT_OF_MEMORY",
            f"No room is left for the KV cache on {model.device} ({max(budget, 0) / _GIB:.2f} GiB after the weights "
            "and a step's working memory). Raise memory_fraction or kv_cache_tokens, lower max_num_tokens or "
            "max_batch_size, or unload a model.",
        )

    window = options.attention_window
    decoder_pages = pages - bool(source_pages)
    held = (
        limits.max_seq_len if window and paging.windowed_pages(window) <= decoder_pages else decoder_pages * page_size
    )
    max_seq_len = min(limits.max_seq_len, held)
    lowered = replace(
        limits,
        max_batch_size=rows,
        max_beam_width=min(limits.max_beam_width, rows),
        max_seq_len=max_seq_len,
        max_input_len=min(limits.max_input_len, decoder_pages * page_size if source_pages else max_seq_len - 1),
        max_output_len=min(limits.max_output_len, max_seq_len - 1),
        max_num_tokens=step_tokens,
        tokens_per_block=page_size,
    )
    return Sizes(lowered, pages, page_size, step_tokens)


def _working_bytes(model: Transformer, rows: int, tokens: int) -> int:
    """A bound on what a step allocates: a layer's activations, and logits with their float32 copies."""
    widest = max(
        stack.hidden_size * 8 + max(map(_inner_width, stack.blocks(FeedForward)), default=0) * 4
        for stack in model.spec.stacks.values()
    )
    logits = model.vocab_size * (min(rows, HEAD_ROWS) * model.dtype.itemsize + min(rows, COPIED_ROWS) * 16)
    # Graphs keep their activations in a pool of their own.
    return (tokens + min(tokens, LONGEST_GRAPH)) * widest * model.dtype.itemsize + logits


def _inner_width(block: FeedForward) -> int:
    return block.intermediate_size * (block.top_k if isinstance(block, Experts) else 1)


def _cache_bytes(model: Transformer, options: LoadOptions, working: int) -> int:
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(model.device)
        held = torch.cuda.memory_reserved(model.device)
        # Page tables, workspaces and the allocator's slack.
        working += 2 * _GIB
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        shapes = (info.shape for stack in model.spec.stacks.values() for info in stack_tensors(stack).values())
        held = sum(map(math.prod, shapes)) * model.dtype.itemsize
        free = total - held
    free -= working
    budgets = []
    if options.memory_fraction:
        budgets.append(options.memory_fraction * total - held - working)
    if options.kv_cache_fraction:
        budgets.append(options.kv_cache_fraction * free)
    if not budgets and not options.kv_cache_tokens:
        budgets.append(max(_MEMORY_FRACTION * total - held - working, _LEAST_FREE_FRACTION * free))
    return int(min([free, *budgets]))

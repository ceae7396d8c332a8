"""The size of the library's KV cache: what to ask for, and what a request takes of it. Needs no TensorRT-LLM."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from model_executors.protocol import Request
from model_executors.trtllm.lora import cache_sizes
from model_executors.trtllm.pieces import prompt_length
from model_executors.trtllm.plan import Plan
from model_formats.trtllm.engine_config import Engines
from service_core.errors import ResourceExhausted, refuse_all
from service_core.hardware.machine import visible_gpus
from service_core.options.load import LoadOptions

# Of the memory that the weights leave. The library's own 0.9 leaves no room for another model.
_USUAL_FRACTION = 0.4
_MOST_FRACTION = 0.95
# Of the GPU. A model that stays within this can be swapped without a pause.
_SWAP_SHARE = 0.48
# An allowance for activations and the decoder's buffers, which the library takes before it sizes the cache.
_WORKING_BYTES = 4 << 30
# For where that allowance falls short, since a cache a page too small does not load.
_MARGIN = 1.1
CROSS_FRACTION = 0.5


class Budget(NamedTuple):
    # The library takes a share, below 1, of what is free once all else is loaded.
    fraction: float
    # Whether the cache is smaller than it would be on an empty GPU.
    crowded: bool = False


def cache_budget(folder: Path, engines: Engines, plan: Plan, options: LoadOptions) -> Budget:
    """`folder` holds the engines."""
    gpu = visible_gpus()[options.device_ids[0] if options.device_ids else 0]
    if not gpu.memory_bytes:
        return Budget(min(options.kv_cache_fraction or _USUAL_FRACTION, _MOST_FRACTION))
    lora = cache_sizes(engines.decoder, plan.limits, options)
    loaded = sum(file.stat().st_size for file in folder.rglob("rank0[._]*")) + lora.device * lora.adapter_bytes
    taken = loaded + _WORKING_BYTES + engines.score_bytes
    free = max(gpu.free_bytes - taken, 1)
    ceilings = [options.kv_cache_fraction] if options.kv_cache_fraction else []
    if options.memory_fraction:
        budget = options.memory_fraction * gpu.memory_bytes - loaded
        if budget <= 0:
            raise ResourceExhausted(
                "OUT_OF_MEMORY",
                f"The engine and its adapter slots take {loaded / gpu.memory_bytes:.1%} of the GPU, and "
                f"memory_fraction is {options.memory_fraction}. Raise it.",
            )
        ceilings.append(budget / max(gpu.free_bytes - loaded, 1))
    needs = ceilings[:]
    if options.kv_cache_tokens:
        needs.append(_cache_bytes(dict.fromkeys(plan.pools, options.kv_cache_tokens), engines, plan, options) / free)
        # With one window size the library applies the token limit itself. With several it ignores it.
        ceilings.append(needs[-1] if len(plan.pools) > 1 else _MOST_FRACTION)
    if not needs:
        needs = ceilings = [_usual_bytes(gpu.memory_bytes, taken, engines, plan, options) / free]
    shared = gpu.free_bytes < _MOST_FRACTION * gpu.memory_bytes
    return Budget(min(_MOST_FRACTION, *ceilings), crowded=shared and min(needs) > _MOST_FRACTION)


def _usual_bytes(memory: int, taken: int, engines: Engines, plan: Plan, options: LoadOptions) -> float:
    """By the whole GPU and not by what is free, or each swap would shrink the cache."""
    spare = 2 * plan.limits.max_beam_width * engines.decoder.plugins.tokens_per_block
    sequence = _MARGIN * _cache_bytes({window: window + spare for window in plan.pools}, engines, plan, options)
    usual, beside_another = _USUAL_FRACTION * (memory - taken), _SWAP_SHARE * memory - taken
    return max(sequence, min(usual, beside_another) if beside_another >= sequence else usual, 1)


def _cache_bytes(tokens: dict[int, int], engines: Engines, plan: Plan, options: LoadOptions) -> float:
    """For that many tokens in the pool of each window size. The library gives all pools equal bytes."""
    largest = max((tokens[window] * layers for window, layers in plan.pools.items()), default=0)
    share = 1 - (options.cross_kv_cache_fraction or CROSS_FRACTION) if engines.encoder else 1
    return len(plan.pools) * largest * engines.decoder.model.kv_bytes / share


class Pools:
    """The pages that the library made: a pool for each window size, and last, the one for sources."""

    def __init__(self, plan: Plan, step: Any) -> None:
        """`step` is any step's statistics, which give the sum over the window sizes."""
        self._plan, self._page_size = plan, plan.limits.tokens_per_block or 1
        total, sources = (
            cache.max_num_blocks if cache else 0 for cache in (step.kv_cache_stats, step.cross_kv_cache_stats)
        )
        # With equal bytes, a pool of fewer layers has more pages. Each was rounded up.
        unit = (total - len(plan.pools) + 1) / (sum(1 / layers for layers in plan.pools.values()) or 1)
        self._windows = list(plan.pools) if total else []
        self.sizes = [*(round(unit / plan.pools[window]) for window in self._windows), sources]

    def claim(self, request: Request, done: int, new_tokens: int) -> list[int]:
        """The pages of each pool that the library sets aside for `new_tokens` more, after `done` generated ones."""
        length, page = prompt_length(request) + done, self._page_size
        shared, step_tokens = length // page, self._plan.limits.max_num_tokens or new_tokens
        # A prompt has all of its pages at once, and a window has a step's worth to spare.
        held = (min(length + new_tokens, max(length, window) + step_tokens) for window in self._windows)
        pages = [shared + request.decoding.beam_width * (math.ceil(tokens / page) - shared) for tokens in held]
        return [*pages, math.ceil(len(request.source or ()) / page)]

    def hold(self, pages: list[int]) -> bool:
        return all(needed <= size for needed, size in zip(pages, self.sizes, strict=True))

    def check(self, request: Request) -> None:
        """The library neither schedules nor cancels what its pools cannot hold, and all later requests wait."""
        *pages, source_pages = self.claim(request, 0, request.decoding.max_tokens)
        page = self._page_size
        complaints = [
            f"it can grow to {needed * page} tokens, but the KV cache holds {size * page} "
            "(lower max_tokens or beam_width, or load a larger cache)"
            for needed, size in zip(pages, self.sizes, strict=False)
            if needed > size
        ][:1]
        if source_pages > self.sizes[-1]:
            complaints.append(
                f"its source has {len(request.source or ())} tokens, but their cache holds {self.sizes[-1] * page} "
                "(load a larger cache, or raise cross_kv_cache_fraction)"
            )
        refuse_all("LIMIT_EXCEEDED", "The request does not fit", complaints)

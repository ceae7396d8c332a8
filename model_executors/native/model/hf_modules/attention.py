"""Our paged attention, as the library's attention function."""

from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from model_executors.native.cache.needs import CacheNeed, earlier_tokens
from model_executors.native.kernels.protocol import Heads
from model_executors.native.kernels.weight import FP8
from model_executors.native.model.context import ForwardContext
from model_executors.native.model.hf_modules.operator import Inserted
from model_executors.native.model.parameters import BlockParameters
from model_formats.spec.hf_modules import AttentionCall, HfLayer

# The library makes no masks for a name that it has no mask function for.
ATTENTION = "enginehouse"


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, s_aux: Any = None, **__: Any) -> Any:
    return module.paged_attention(q, k, v, s_aux), None


transformers.AttentionInterface.register(ATTENTION, _attention)


class PagedAttention(Inserted):
    """All calls of one module. Each has a cache of its own, with keys and values padded to one size."""

    def __init__(self, layer: HfLayer, path: str, parameters: BlockParameters) -> None:
        super().__init__(parameters.stack.reader.dtype)
        self.cache_needs: dict[str, CacheNeed] = {}
        self.calls: list[tuple[AttentionCall, Heads, CacheNeed, float]] = []
        for index, call in enumerate(layer.calls):
            if call.path != path:
                continue
            window, sinks = parameters.stack.positions.window(call.window or call.chunk)
            size, chunk = max(call.key_size, call.value_size), call.chunk if window else None
            heads = Heads(call.num_heads, call.num_kv_heads, size, call.scale, call.soft_cap, window, sinks, chunk)
            need = CacheNeed(earlier_tokens(window, sinks), 2 * heads.keys, size, FP8 if layer.kv_cache else self.dtype)
            self.cache_needs[f"{parameters.name}.attention_{index}"] = need
            self.calls.append((call, heads, need, parameters.scale(f"attention_{index}.kv_scale")))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, null_logits: Tensor | None) -> Tensor:
        """From [1, heads, tokens, size] to [1, tokens, heads, size]."""
        heads, size = q.shape[1], max(q.shape[3], v.shape[3])
        parts = [x if x.shape[3] == size else functional.pad(x, (0, size - x.shape[3])) for x in (q, k, v)]
        qkv = torch.cat([x[0].transpose(0, 1).to(self.dtype) for x in parts], 1).flatten(1)
        result = self.run([qkv] if null_logits is None else [qkv, null_logits.float()], heads * size)
        return result.unflatten(1, (heads, size))[None, :, :, : v.shape[3]].contiguous()  # type: ignore[no-any-return]

    def compute(self, inputs: list[Tensor], context: ForwardContext, earlier_calls: int) -> Tensor:
        call, heads, need, scale = self.calls[earlier_calls]
        if call.null_logits:
            null_logits = inputs[1].view(-1, heads.queries)[context.group.rank if call.split else 0]
            heads = replace(heads, null_logits=null_logits)
        # The kernels write every layer's result to one buffer.
        return context.attention.causal(inputs[0], heads, context.cache.pages(need, scale)).clone()

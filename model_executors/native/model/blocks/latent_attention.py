"""MLA, with only the latent in the cache: `kv_b_proj` is applied to the queries and the results instead."""

from dataclasses import replace

import torch
from torch import Tensor

from model_executors.native.cache.needs import CacheNeed, earlier_tokens
from model_executors.native.kernels.batch import Projection
from model_executors.native.kernels.inputs import Cast
from model_executors.native.kernels.protocol import Heads
from model_executors.native.kernels.weight import FP8
from model_executors.native.model.context import ForwardContext
from model_executors.native.model.parameters import BlockParameters
from model_formats.spec import latent_attention as specs


class LatentAttention:
    def __init__(self, spec: specs.LatentAttention, parameters: BlockParameters) -> None:
        self._layer = parameters.layer
        self._q_a = None
        if spec.q_rank is None:
            self._q_proj = parameters.linear("qkv_proj", "q_proj")
        else:
            q_norm = replace(parameters.norm("q_norm"), epsilon=spec.norm_epsilon)
            self._q_a = parameters.linear("q_a_proj", "q_a_proj"), q_norm
            self._q_proj = parameters.linear("q_b_proj", "q_b_proj")
        self._kv_a_proj = parameters.linear("kv_a_proj", "kv_a_proj")
        self._kv_norm = replace(parameters.norm("kv_norm"), epsilon=spec.norm_epsilon)
        kv_b_proj = parameters.tensor("kv_b_proj.weight").unflatten(0, (spec.num_heads, -1))
        self._to_keys, self._to_values = kv_b_proj.tensor_split([spec.plain_size], 1)
        self._o_proj = parameters.linear("o_proj", "o_proj")
        self._kv_scale = parameters.scale("kv_scale")
        positions = parameters.stack.positions
        window, sinks = positions.window(None)
        self.heads = Heads(
            spec.num_heads,
            1,
            spec.latent_size,
            spec.scale,
            window=window,
            sinks=sinks,
            rotary=positions.rotary(spec.rope),
        )
        dtype = FP8 if spec.kv_cache == "fp8" else parameters.stack.reader.dtype
        self._need = CacheNeed(earlier_tokens(window, sinks), 1, spec.latent_size, dtype)
        self.cache_needs = {parameters.name: self._need}

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        kv = self._kv_a_proj(x, context)
        if self._q_a is not None:
            q_a_proj, q_norm = self._q_a
            x, _ = context.kernels.add_norm(q_a_proj(x, context), None, q_norm, self._q_proj.input_cast(context))
        q = self._q_proj(x, context).unflatten(1, (self.heads.queries, -1))
        plain, rotary = q.tensor_split([self._to_keys.shape[1]], 2)
        pages = context.cache.pages(self._need, self._kv_scale)
        queries = self._by_head(plain, self._to_keys, "k_b_proj", context)
        latents = context.attention.latent(queries, rotary, kv, self._kv_norm, self.heads, pages)
        return self._o_proj(self._by_head(latents, self._to_values.mT, "v_b_proj", context).flatten(1), context)

    def input_cast(self, context: ForwardContext) -> Cast:
        return None  # two products read the input, each with its own scale

    def _by_head(self, x: Tensor, matrices: Tensor, projection: Projection, context: ForwardContext) -> Tensor:
        """[tokens, heads, in] times [heads, in, out]."""
        y = torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
        if context.lora is not None and context.lora.targets("decoder", projection):
            y, lora = y.contiguous(), context.lora.by_head(len(matrices))
            lora.add("decoder", self._layer, projection, x.flatten(0, 1), y.flatten(0, 1), None)
        return y

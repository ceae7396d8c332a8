"""Self-attention and cross-attention, with GQA."""

from dataclasses import replace

import torch
from torch import Tensor

from model_executors.native.cache.groups.base import Retention
from model_executors.native.cache.groups.whole_text import WholeTextGroup
from model_executors.native.cache.needs import WHOLE_SOURCE, CacheNeed, earlier_tokens
from model_executors.native.kernels.inputs import Cast
from model_executors.native.kernels.protocol import Heads, Pages
from model_executors.native.kernels.weight import FP8
from model_executors.native.model.context import ForwardContext
from model_executors.native.model.parameters import BlockParameters
from model_formats.spec import attention as specs

# All of an encoder's layers share it. Nothing is stored there.
_WHOLE_TEXT = CacheNeed(Retention(WholeTextGroup), 1, 1, torch.float32)


class SelfAttention:
    def __init__(self, spec: specs.Attention, parameters: BlockParameters) -> None:
        self._causal = parameters.stack.spec.causal
        self._qkv_proj = parameters.linear("qkv_proj", *spec.inputs)
        self._o_proj = parameters.linear("o_proj", "o_proj")
        self._gate = parameters.linear("output_gate", "output_gate") if spec.output_gate else None
        shared_kv = spec.kv_layer is not None
        self._copied = spec.kv_size if spec.values_from_keys and not shared_kv else 0
        k_norm = "q_norm" if shared_kv else "k_norm"
        positions = parameters.stack.positions
        window, sinks = positions.window(spec.window)
        self.heads = replace(
            _heads(spec),
            window=window,
            sinks=sinks,
            slopes=None if spec.alibi_scale is None else positions.alibi_slopes(spec.num_heads, spec.alibi_scale),
            relative_bias=positions.relative_bias,
            rotary=positions.rotary(spec.rope) if spec.rope else None,
            qk_norms=(parameters.norm("q_norm"), parameters.norm(k_norm)) if spec.qk_norm else None,
            v_norm=spec.v_norm,
            null_logits=parameters.tensor("null_logits.weight") if spec.null_logits else None,
            shared_kv=shared_kv,
            sees_ahead=parameters.layer in positions.bidirectional_layers,
        )
        own = _keys_and_values(spec, parameters, earlier_tokens(window, sinks)), parameters.scale("kv_scale")
        self._need, self._kv_scale = own if spec.kv_layer is None else parameters.stack.kept[spec.kv_layer]
        parameters.stack.kept[parameters.layer] = self._need, self._kv_scale
        # The cache has one scale, so values with another enter it multiplied by this.
        self._value_gain = self._kv_scale / parameters.scale("v_scale") if spec.value_scale else 1.0
        self.cache_needs = {} if shared_kv else {parameters.name: self._need}
        if not self._causal:
            self.cache_needs = {parameters.name: _WHOLE_TEXT}

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        qkv, fp8_scale = self._qkv_proj(x, context), self._o_proj.fp8_scale(context)
        if self._copied:
            qkv = torch.cat([qkv, qkv[:, -self._copied :]], 1)
        if not self._causal:
            return self._o_proj(context.attention.bidirectional(qkv, self.heads, fp8_scale), context)
        if self._gate is not None:
            gate = self._gate(x, context).sigmoid_()
            return self._o_proj(gate.mul_(self._attend(qkv, None, context)), context)
        return self._o_proj(self._attend(qkv, fp8_scale, context), context)

    def _attend(self, qkv: Tensor, fp8_scale: float | None, context: ForwardContext) -> Tensor:
        pages, gain = context.cache.pages(self._need, self._kv_scale), self._value_gain
        if gain == 1:
            return context.attention.causal(qkv, self.heads, pages, fp8_scale)
        qkv[:, -self.heads.keys * self.heads.size :] *= gain
        if fp8_scale is not None:
            return context.attention.causal(qkv, self.heads, pages, fp8_scale * gain)
        return context.attention.causal(qkv, self.heads, pages) / gain

    def input_cast(self, context: ForwardContext) -> Cast:
        qkv_proj = self._qkv_proj
        return qkv_proj.shared_input_cast(self._gate, context) if self._gate else qkv_proj.input_cast(context)


class CrossAttention:
    def __init__(self, spec: specs.CrossAttention, parameters: BlockParameters) -> None:
        self._q_proj = parameters.linear("cross_q_proj", "q_proj")
        self._kv_proj = parameters.linear("cross_kv_proj", "k_proj", "v_proj")
        self._o_proj = parameters.linear("cross_o_proj", "o_proj")
        self._kv_scale = parameters.scale("kv_scale")
        self.heads = _heads(spec)
        self._need = _keys_and_values(spec, parameters, WHOLE_SOURCE)
        self.cache_needs = {parameters.name: self._need}

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        q, fp8_scale = self._q_proj(x, context), self._o_proj.fp8_scale(context)
        return self._o_proj(context.attention.cross(q, self.heads, self._pages(context), fp8_scale), context)

    def input_cast(self, context: ForwardContext) -> Cast:
        return self._q_proj.input_cast(context)

    def store(self, source: Tensor, context: ForwardContext) -> None:
        context.attention.store_source(self._kv_proj(source, context), self.heads, self._pages(context))

    def _pages(self, context: ForwardContext) -> Pages:
        return context.cache.pages(self._need, self._kv_scale)


def _heads(spec: specs.AttentionBlock) -> Heads:
    return Heads(spec.num_heads, spec.num_kv_heads, spec.head_size, spec.scale, spec.soft_cap)


def _keys_and_values(spec: specs.AttentionBlock, parameters: BlockParameters, retention: Retention) -> CacheNeed:
    dtype = FP8 if spec.kv_cache == "fp8" else parameters.stack.reader.dtype
    return CacheNeed(retention, 2 * spec.num_kv_heads, spec.head_size, dtype)

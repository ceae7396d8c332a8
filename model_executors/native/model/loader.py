"""Assembles a `Transformer` from a checkpoint."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from model_executors.native.kernels import kernels_for
from model_executors.native.kernels.batch import Projection
from model_executors.native.kernels.protocol import Heads
from model_executors.native.kernels.weight import dense_weight
from model_executors.native.model import positions
from model_executors.native.model.blocks import Block, CrossAttention, Experts, Linear, Mlp, SelfAttention
from model_executors.native.model.group import ALONE, Group
from model_executors.native.model.parameters import Parameters
from model_executors.native.model.shard import Shard
from model_executors.native.model.stack import LayerStack, Sublayer
from model_executors.native.model.transformer import Transformer
from model_formats.spec.stack import StackSpec
from model_formats.trtllm.config import read_spec


def load_transformer(
    checkpoint_folder: Path,
    device: torch.device,
    *,
    max_positions: int,
    attention_window: int | None = None,
    sink_tokens: int = 0,
    group: Group = ALONE,
) -> Transformer:
    """With `attention_window`, a decoder token sees that many tokens, itself included, and the first `sink_tokens`."""
    spec = read_spec(checkpoint_folder)
    kernels = kernels_for(device)
    *sources, target = (
        Parameters(checkpoint_folder / name, Shard(stack, group), device, kernels)
        for name, stack in spec.stacks.items()
    )
    encoder = _StackBuilder(sources[0], max_positions).build() if sources else None
    decoder = _StackBuilder(target, max_positions, attention_window, sink_tokens).build()
    head = None
    if group.leads:
        matrix = decoder.embedding if spec.decoder.tied_head else target.tensor("head.weight")
        head = kernels.prepare(dense_weight(matrix, target.optional("head.bias")))
    return Transformer(kernels, encoder, decoder, head, group)


def _plain_heads(spec: StackSpec) -> Heads:
    return Heads(spec.num_heads, spec.num_kv_heads, spec.head_size, spec.attention_scale, spec.attention_soft_cap)


class _StackBuilder:
    def __init__(self, parameters: Parameters, max_positions: int, window: int | None = None, sinks: int = 0) -> None:
        self._parameters, self._spec, self._window, self._sinks = parameters, parameters.spec, window, sinks
        self._max_positions = max_positions
        self._heads = self._positioned_heads()

    def build(self) -> LayerStack:
        parameters = self._parameters
        return LayerStack(
            self._spec,
            parameters.tensor("embedding.weight"),
            parameters.optional("position_embedding.weight"),
            parameters.optional_norm("embedding_norm"),
            tuple(sublayer for layer in range(self._spec.num_layers) for sublayer in self._sublayers(layer)),
            parameters.optional_norm("final_norm"),
        )

    def _positioned_heads(self) -> Heads:
        spec, device, heads = self._spec, self._parameters.device, _plain_heads(self._spec)
        if spec.rope:
            return replace(heads, rotary=positions.rotary(spec.rope, self._max_positions, device))
        if spec.relative:
            table = self._parameters.tensor("relative_bias.weight")
            return replace(heads, relative_bias=positions.relative_bias(table, spec.relative, spec.causal))
        if spec.alibi_scale is not None:
            shard = self._parameters.shard
            slopes = positions.alibi_slopes(shard.whole.num_heads, spec.alibi_scale, device)
            return replace(heads, slopes=slopes.chunk(shard.group.size)[shard.group.rank].clone())
        return heads

    def _sublayers(self, layer: int) -> Iterator[Sublayer]:
        parameters = self._parameters

        def sublayer(name: str, block: Block) -> Sublayer:
            prefix = f"layers.{layer}.{name}"
            return Sublayer(block, parameters.norm(f"{prefix}_norm"), parameters.optional_norm(f"{prefix}_output_norm"))

        attention = sublayer("attention", self._self_attention(layer))
        if self._spec.parallel_residual:
            yield replace(
                attention, beside=self._mlp(layer), beside_norm=parameters.optional_norm(f"layers.{layer}.mlp_norm")
            )
            return
        yield attention
        if self._spec.cross_attention:
            yield sublayer("cross_attention", self._cross_attention(layer))
        yield sublayer("mlp", self._mlp(layer))

    def _linear(self, layer: int, projection: Projection, *maps: str) -> Linear:
        maps = tuple(f"layers.{layer}.{name}" for name in maps)
        weight, margin = self._parameters.weight(*maps), self._parameters.margin(maps[0])
        return Linear(weight, "decoder" if self._spec.causal else "encoder", layer, projection, maps, margin)

    def _self_attention(self, layer: int) -> SelfAttention:
        parameters, prefix = self._parameters, f"layers.{layer}.attention"
        heads, own_window = self._heads, self._spec.window(layer)
        if self._window is not None and (own_window is None or self._window < own_window):
            heads = replace(heads, window=self._window, sinks=self._sinks)
        elif own_window is not None and own_window < self._max_positions:
            heads = replace(heads, window=own_window)
        if self._spec.qk_norm:
            heads = replace(heads, qk_norms=(parameters.norm(f"{prefix}.q_norm"), parameters.norm(f"{prefix}.k_norm")))
        return SelfAttention(
            self._linear(layer, "qkv", "attention.q", "attention.k", "attention.v"),
            self._linear(layer, "dense", "attention.dense"),
            heads,
            parameters.scale(f"{prefix}.kv_scale"),
        )

    def _cross_attention(self, layer: int) -> CrossAttention:
        return CrossAttention(
            self._linear(layer, "cross_q", "cross_attention.q"),
            self._linear(layer, "cross_kv", "cross_attention.k", "cross_attention.v"),
            self._linear(layer, "cross_dense", "cross_attention.dense"),
            _plain_heads(self._spec),
            self._parameters.scale(f"layers.{layer}.cross_attention.kv_scale"),
        )

    def _mlp(self, layer: int) -> Block:
        spec = self._spec
        up = self._linear(layer, "mlp_in", *(("mlp.fc", "mlp.gate") if spec.gated else ("mlp.fc",)))
        down = self._linear(layer, "mlp_out", "mlp.proj")
        if spec.moe is None:
            return Mlp(up, down, spec.activation, spec.gated)
        router = self._parameters.tensor(f"layers.{layer}.mlp.router.weight")
        return Experts(router, up, down, spec.activation, spec.gated, spec.moe)

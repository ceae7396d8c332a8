"""Mamba-2 and Gated DeltaNet."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from model_executors.native.cache.needs import StateNeed
from model_executors.native.kernels.inputs import Cast
from model_executors.native.kernels.recurrence import Recurrence
from model_executors.native.model.context import ForwardContext
from model_executors.native.model.parameters import BlockParameters
from model_formats.spec import recurrent as specs


class Recurrent:
    def __init__(self, spec: specs.Recurrent, parameters: BlockParameters) -> None:
        self._mamba = isinstance(spec, specs.Mamba2)
        self._vqk_proj = parameters.linear("recurrent_vqk_proj", *specs.CONVOLVED)
        gates = [name for name in spec.outputs if name not in specs.CONVOLVED]
        self._zab_proj = parameters.linear("recurrent_zab_proj", *gates)
        self._o_proj = parameters.linear("recurrent_o_proj", "o_proj")

        def convolutions(suffix: str) -> Tensor:
            return torch.cat([parameters.tensor(f"{name[0]}_conv.{suffix}") for name in specs.CONVOLVED])

        self._layer = layer = Recurrence(
            spec.num_heads,
            spec.num_groups,
            spec.key_size,
            spec.value_size,
            taps=convolutions("weight").T.contiguous(),
            conv_bias=convolutions("bias") if spec.conv_bias else None,
            rate=-parameters.tensor("A_log").exp(),
            dt_bias=parameters.tensor("dt_bias"),
            skip=parameters.tensor("D") if self._mamba else None,
        )
        self.state_need = StateNeed(layer.state_vectors, layer.key_size)

        norm, shard = parameters.norm("norm"), parameters.stack.reader.shard
        self._norm = norm if self._mamba else replace(norm, weight=norm.weight.repeat(layer.heads))
        self._norm_size = layer.values // layer.groups if self._mamba else layer.value_size
        whole = shard.whole.layers[parameters.layer].mixer
        assert isinstance(whole, specs.Recurrent)
        # How many ranks have a part of what is normed together.
        self._norm_ranks = max(1, shard.group.size // whole.num_groups) if self._mamba else 1

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        layer, zab = self._layer, self._zab_proj(x, context)
        z, gates = zab[:, : layer.values], zab[:, layer.values :]
        y = context.recurrence.scan(self._vqk_proj(x, context), gates, layer, context.cache.states(self.state_need))
        if self._norm_ranks > 1:
            return self._o_proj(self._normed_across_ranks(y, z, context), context)
        fp8_scale = self._o_proj.fp8_scale(context)
        return self._o_proj(
            context.kernels.gated_norm(y, z, self._norm, self._norm_size, self._mamba, fp8_scale), context
        )

    def input_cast(self, context: ForwardContext) -> Cast:
        return self._vqk_proj.shared_input_cast(self._zab_proj, context)

    def _normed_across_ranks(self, y: Tensor, z: Tensor, context: ForwardContext) -> Tensor:
        group, gated = context.group, y * functional.silu(z.float())
        own = group.rank // self._norm_ranks
        squares = gated.new_zeros(len(y), group.size // self._norm_ranks)
        squares[:, own] = gated.square().mean(1) / self._norm_ranks
        return (gated * (group.sum(squares)[:, own, None] + self._norm.epsilon).rsqrt() * self._norm.weight).to(y.dtype)

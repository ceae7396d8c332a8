"""Our products, in place of the library's linear maps: quantized, adapted and split as any others."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from model_executors.native.kernels import batch
from model_executors.native.kernels.protocol import Kernels
from model_executors.native.kernels.weight import Weight
from model_executors.native.model.context import ForwardContext
from model_executors.native.model.hf_modules.operator import Inserted
from model_executors.native.model.linear import Linear
from model_executors.native.model.parameters import BlockParameters
from model_formats.spec.hf_modules import Projection


def joined_linear(projections: Sequence[Projection], parameters: BlockParameters) -> Linear:
    return parameters.linear(cast(batch.Projection, projections[0].path), *(one.path for one in projections))


class Product(Inserted):
    """Maps that read the same input. The first to be called computes them all."""

    def __init__(self, projections: Sequence[Projection], parameters: BlockParameters) -> None:
        super().__init__(parameters.stack.reader.dtype)
        ranks = parameters.stack.reader.shard.group.size
        self._linear = joined_linear(projections, parameters)
        self._style = projections[0].style if ranks > 1 else None
        self._own_widths = [one.outputs for one in projections]
        self._widths = [width * (ranks if self._style == "colwise_gather_output" else 1) for width in self._own_widths]
        self._result: Tensor | None = None

    def forward(self, x: Tensor, index: int) -> Tensor:
        result = self._result if index else self.run([x.reshape(-1, x.shape[-1]).to(self.dtype)], sum(self._widths))
        assert result is not None
        if len(self._widths) > 1:
            self._result = result if index + 1 < len(self._widths) else None
            result = result.narrow(1, sum(self._widths[:index]), self._widths[index]).contiguous()
        return result.view(*x.shape[:-1], result.shape[1])

    def compute(self, inputs: list[Tensor], context: ForwardContext, earlier_calls: int) -> Tensor:
        x, group = inputs[0], context.group
        if self._style == "rowwise_split_input":
            x = x.chunk(group.size, 1)[group.rank].contiguous()
        y = self._linear(x, context)
        if self._style == "colwise_gather_output":
            # Each rank adds zeros to the others' parts.
            before, after = group.rank, group.size - 1 - group.rank
            parts = y.split(self._own_widths, 1)
            y = torch.cat([functional.pad(one, (before * one.shape[1], after * one.shape[1])) for one in parts], 1)
        return y if self._style in (None, "colwise") else group.sum(y)


class _InPlaceOfLinear(nn.Module):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        # Some modules look up its type or its device.
        self.weight = torch.empty(0, dtype=dtype, device=device)


class Member(_InPlaceOfLinear):
    def __init__(self, product: Product, index: int, device: torch.device) -> None:
        super().__init__(product.dtype, device)
        self._product, self._index = product, index

    def forward(self, x: Tensor) -> Tensor:
        return self._product.forward(x, self._index)


class Head(_InPlaceOfLinear):
    def __init__(self, kernels: Kernels, weight: Weight, device: torch.device) -> None:
        super().__init__(weight.dtype, device)
        self._kernels, self._weight = kernels, weight

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.project(x[0].to(self._weight.dtype).contiguous(), self._weight)[None]

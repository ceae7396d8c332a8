"""An encoder or a decoder: embeddings, then blocks joined by norms and the residual."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.protocol import Kernels, Norm
from model_executors.native.model.context import Block, ForwardContext
from model_formats.spec.stack import StackSpec


@dataclass(frozen=True, slots=True)
class Sublayer:
    block: Block
    norm: Norm | None  # None for a block that reads the residual itself
    output_norm: Norm | None = None
    # No token's result depends on another's.
    per_token: bool = False
    # A block that runs side by side with the first, and its norm if it does not share the first one's.
    beside: Block | None = None
    beside_norm: Norm | None = None
    # Multiplies the residual, once this block has joined it.
    gain: float = 1.0
    # Gets a copy of the residual before this block, for a draft head.
    tap: Tensor | None = None
    # Which of the context's `deepstack` rows join the residual after this block.
    deepstack: int | None = None


@dataclass(frozen=True, slots=True)
class LayerStack:
    spec: StackSpec
    embedding: Tensor
    position_embedding: Tensor | None
    embedding_norm: Norm | None
    sublayers: tuple[Sublayer, ...]
    final_norm: Norm | None
    token_type_embedding: Tensor | None = None
    # Gets a copy of the residual after the last block, for a draft head.
    final_tap: Tensor | None = None

    def __call__(self, batch: Batch, context: ForwardContext) -> Tensor:
        *inner, last = self.sublayers
        x = self.embed(batch, context.kernels)
        if self.spec.layers[0].embedding:
            context = replace(context, tokens=(self._read_ids(batch), x.clone()))
        if batch.virtual is not None and batch.virtual.shape[1] > x.shape[1]:
            context = replace(context, deepstack=self._deepstack_rows(batch.token_ids, batch.virtual))
        x, residual = self._through(inner, x, None, context)
        if batch.wanted is None or not last.per_token or self.final_tap is not None:
            return self._finish(last, x, residual, context)
        # No later token attends to the last block's result.
        hidden, wanted = torch.zeros_like(x), batch.wanted
        few = self._finish(last, x[wanted], None if residual is None else residual[wanted], context)
        return hidden.index_copy_(0, wanted, few)

    def resume(self, x: Tensor, residual: Tensor | None, context: ForwardContext, skipped: int) -> Tensor:
        """For a caller that has done the embeddings and the first `skipped` blocks."""
        *inner, last = self.sublayers[skipped:]
        return self._finish(last, *self._through(inner, x, residual, context), context)

    def with_taps(self, taps: dict[int, Tensor]) -> "LayerStack":
        sublayers, first = list(self.sublayers), 0
        for index, layer in enumerate(self.spec.layers):
            if index in taps:
                sublayers[first] = replace(sublayers[first], tap=taps[index], per_token=False)
            first += 1 if sublayers[first].beside else len(layer.blocks)
        return replace(self, sublayers=tuple(sublayers), final_tap=taps.get(self.spec.num_layers))

    def with_deepstack(self, layers: int) -> "LayerStack":
        sublayers, last = list(self.sublayers), -1
        for index, layer in enumerate(self.spec.layers[:layers]):
            last += len(layer.blocks)
            sublayers[last] = replace(sublayers[last], deepstack=index, per_token=False)
        return replace(self, sublayers=tuple(sublayers))

    def _read_ids(self, batch: Batch) -> Tensor:
        ids = batch.token_ids
        for token, other in self.spec.read_as:
            ids = ids.masked_fill(ids == token, other)
        return ids

    def _deepstack_rows(self, ids: Tensor, virtual: Tensor) -> Tensor:
        vocab_size, hidden = self.spec.vocab_size, self.spec.hidden_size
        rows = virtual[:, hidden:].index_select(0, (ids - vocab_size).clamp_(min=0))
        return rows.masked_fill_((ids < vocab_size)[:, None], 0).view(len(ids), -1, hidden)

    def _through(
        self, sublayers: list[Sublayer], x: Tensor, residual: Tensor | None, context: ForwardContext
    ) -> tuple[Tensor, Tensor | None]:
        # A block's output `x` joins `residual` in the kernel of the next norm.
        for sublayer in sublayers:
            _copy_residual(x, residual, sublayer.tap)
            if self.spec.norm_position == "post":
                assert sublayer.norm
                x, _ = context.kernels.add_norm(
                    self._scaled(context.group.sum(sublayer.block(x, context))), x, sublayer.norm
                )
            else:
                x, residual = _after_norm(sublayer, x, residual, context)
                x = self._scaled(x)
                if sublayer.deepstack is not None and context.deepstack is not None:
                    x += context.deepstack[:, sublayer.deepstack]
                if sublayer.gain != 1:
                    x, residual = residual.add_(x).mul_(sublayer.gain), None
        return x, residual

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self.spec.residual_scale == 1 else x.mul_(self.spec.residual_scale)

    def _finish(self, last: Sublayer, x: Tensor, residual: Tensor | None, context: ForwardContext) -> Tensor:
        x, residual = self._through([last], x, residual, context)
        _copy_residual(x, residual, self.final_tap)
        if self.final_norm is not None:
            return context.kernels.add_norm(x, residual, self.final_norm)[0]
        return x if residual is None else x + residual

    def embed(self, batch: Batch, kernels: Kernels) -> Tensor:
        ids, vocab_size = self._read_ids(batch), self.spec.vocab_size
        if self.token_type_embedding is not None:
            x = self.embedding.index_select(0, ids % vocab_size)
            x += self.token_type_embedding.index_select(0, ids // vocab_size)
        else:
            x = self.embedding.index_select(0, ids if batch.virtual is None else ids.clamp(max=len(self.embedding) - 1))
        scale = self.spec.embedding_scale
        if scale != 1:
            x *= scale
        if batch.virtual is not None and len(batch.virtual):
            virtual = batch.virtual[:, : x.shape[1]].index_select(0, (ids - vocab_size).clamp_(min=0))
            x = torch.where(
                (ids >= vocab_size)[:, None],
                (virtual * scale if self.spec.scales_prompt_rows else virtual).to(x.dtype),
                x,
            )
        if self.position_embedding is not None:
            x += self.position_embedding.index_select(0, batch.positions)
        return x if self.embedding_norm is None else kernels.add_norm(x, None, self.embedding_norm)[0]


def _copy_residual(x: Tensor, residual: Tensor | None, tap: Tensor | None) -> None:
    if tap is not None:
        torch.add(x, 0 if residual is None else residual, out=tap[: len(x)])


def _after_norm(
    sublayer: Sublayer, x: Tensor, residual: Tensor | None, context: ForwardContext
) -> tuple[Tensor, Tensor]:
    add_norm, block, beside = context.kernels.add_norm, sublayer.block, sublayer.beside
    shared = beside is not None and sublayer.beside_norm is None
    if sublayer.norm is None:
        normed = residual = x if residual is None else residual.add_(x)
    else:
        normed, residual = add_norm(x, residual, sublayer.norm, None if shared else block.input_cast(context))
    x = block(normed, context)
    if beside is not None:
        if sublayer.beside_norm is not None:
            normed, _ = add_norm(residual, None, sublayer.beside_norm, beside.input_cast(context))
        x += beside(normed, context)
    x = context.group.sum(x)
    if sublayer.output_norm is not None:
        x, _ = add_norm(x, None, sublayer.output_norm)
    return x, residual

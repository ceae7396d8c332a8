"""Per-layer embeddings: a gate on the residual lets in what this layer knows of the token itself."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from model_executors.native.kernels.inputs import Cast
from model_executors.native.kernels.weight import dense_weight
from model_executors.native.model.context import ForwardContext
from model_executors.native.model.parameters import BlockParameters
from model_formats.spec import layer_embedding as specs


class LayerEmbedding:
    def __init__(self, spec: specs.LayerEmbedding, parameters: BlockParameters) -> None:
        stack, norm = parameters.stack, parameters.norm("norm")
        self._spec, self._known_ids = spec, min(spec.vocab_size, stack.spec.vocab_size)
        self._table, self._table_scale = parameters.tensor("table.weight"), math.sqrt(len(norm.weight) / 2)
        # A norm undoes any factor before it, but for its epsilon.
        self._norm = replace(norm, weight=norm.weight / math.sqrt(2), epsilon=norm.epsilon * stack.spec.hidden_size)
        self._token_proj, self._gate_proj, self._o_proj = (
            stack.kernels.prepare(dense_weight(parameters.tensor(f"{name}.weight")))
            for name in ("token_proj", "gate_proj", "o_proj")
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.tokens
        kernels, spec, (ids, embeddings) = context.kernels, self._spec, context.tokens
        projected, _ = kernels.add_norm(kernels.project(embeddings, self._token_proj), None, self._norm)
        rows = self._table.index_select(0, ids.masked_fill(ids >= self._known_ids, spec.virtual_id))
        own = torch.add(projected.narrow(1, context.group.rank * spec.size, spec.size), rows, alpha=self._table_scale)
        gate = kernels.project_activated(x, self._gate_proj, spec.activation, False)
        return kernels.project(gate.mul_(own), self._o_proj)

    def input_cast(self, context: ForwardContext) -> Cast:
        return None

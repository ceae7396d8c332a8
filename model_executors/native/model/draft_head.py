"""EAGLE-3 heads and MTP layers. `model_formats/spec/draft_head.py` has the formulas."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from model_executors.native.cache.kv_cache import KvCache
from model_executors.native.kernels import kernels_for
from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.protocol import Norm
from model_executors.native.kernels.weight import dense_weight, int8_weight
from model_executors.native.model.group import ALONE
from model_executors.native.model.loader import load_sublayers
from model_executors.native.model.parameters import StackParameters
from model_executors.native.model.positions import Positions
from model_executors.native.model.shard import Shard, ShardReader
from model_executors.native.model.stack import LayerStack
from model_executors.native.model.transformer import Transformer
from model_formats.checkpoint.spec_file import read_stack_spec
from model_formats.spec.weight_formats import Int8


class DraftHead(Transformer):
    """It runs whole on the leading rank, which has all of the target's residual. Its logits are in the target's ids."""

    def __init__(self, folder: Path, target: Transformer, max_positions: int) -> None:
        spec, kernels = read_stack_spec(folder), kernels_for(target.device, target.hidden_size)
        assert spec.draft_head
        self.form = form = spec.draft_head
        # A draft's time is that of reading the weights. Rounding them can change a draft, but never the result.
        rounded = form.kind == "eagle3" and target.device.type == "cuda" and spec.dtype != "float32"
        spec, pack = (spec.with_floats_as(Int8()), int8_weight) if rounded else (spec, dense_weight)
        reader = ShardReader(folder, Shard(spec, ALONE), target.device)
        parameters = StackParameters(reader, Positions(reader, max_positions), kernels)
        embedding = reader.tensor("embedding.weight") if form.own_embedding else target.embedding
        final_norm = parameters.norm("final_norm")
        stack = LayerStack(
            spec, embedding, None, None, load_sublayers(parameters), final_norm if form.norm_output else None
        )
        head = kernels.prepare(pack(reader.tensor("head.weight"))) if form.draft_vocab_size else None
        super().__init__(kernels, None, stack, head, ALONE)
        self._target = target
        self._norm_before_head = None if form.norm_output else final_norm
        self._target_ids = reader.tensor("head.target_ids").long() if form.draft_vocab_size else None
        self._fc = kernels.prepare(pack(reader.tensor("fc.weight"))) if form.residuals or form.kind == "mtp" else None
        self._hidden_norm = parameters.norm("hidden_norm")
        self._token_norm = parameters.optional_norm("token_norm") or stack.sublayers[0].norm
        self._input_norms = []
        if norm := parameters.optional_norm("input_norm"):
            parts = norm.weight.chunk(form.residuals if form.input_norm == "each" else 1)
            self._input_norms = [replace(norm, weight=weight.clone()) for weight in parts]

    def read(self, features: Tensor) -> Tensor:
        """The target's states, as `draft` takes them."""
        if self._fc is None or self.form.kind == "mtp":
            return features
        if norms := self._input_norms:
            parts = zip(features.chunk(len(norms), 1), norms, strict=True)
            features = torch.cat([self._normed(part.contiguous(), norm) for part, norm in parts], 1)
        return self._kernels.project(features, self._fc)

    def draft(self, batch: Batch, cache: KvCache, states: Tensor) -> Tensor:
        """What `logits` takes, which is also the next draft's `states`. These may be overwritten."""
        context, stack = self._context(batch, cache), self._decoder
        assert self._token_norm
        normed = self._normed(states, self._hidden_norm)
        both = torch.cat([self._normed(stack.embedding.index_select(0, batch.token_ids), self._token_norm), normed], 1)
        if self.form.kind == "mtp":
            assert self._fc is not None
            return stack.resume(self._kernels.project(both, self._fc), None, context, skipped=0)
        attended = stack.sublayers[0].block(both, context)
        return stack.resume(attended, normed if self.form.norm_before_residual else states, context, skipped=1)

    def logits(self, hidden: Tensor) -> Tensor:
        if self._norm_before_head:
            hidden = self._normed(hidden, self._norm_before_head)
        if self._target_ids is None:
            return self._target.logits(hidden)
        own = super().logits(hidden)
        return own.new_full((len(own), self._target.vocab_size), -torch.inf).index_copy_(1, self._target_ids, own)

    def _normed(self, x: Tensor, norm: Norm) -> Tensor:
        return self._kernels.add_norm(x, None, norm)[0]

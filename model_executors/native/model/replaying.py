"""A transformer on the `llvm` kernels, whose small decoding steps replay a recording of its layers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from model_executors.native.cache.kv_cache import KvCache
from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.llvm.recording import Recording, record
from model_executors.native.model.transformer import Transformer

# With more tokens, the launches are a small part of a step.
_MOST_TOKENS = 32


class _Recorded(NamedTuple):
    # Where the recording finds the embeddings, the positions and the rows.
    inputs: Sequence[Tensor]
    recording: Recording | None


class ReplayingTransformer(Transformer):
    @cached_property
    def _steps(self) -> WeakKeyDictionary[KvCache, dict[int, _Recorded]]:
        """By their number of tokens."""
        return WeakKeyDictionary()

    def tap(self, taps: dict[int, Tensor]) -> None:
        super().tap(taps)
        self._steps.clear()

    def decode(self, batch: Batch, cache: KvCache) -> Tensor:
        tokens, steps = len(batch.rows), self._steps.setdefault(cache, {})
        step = steps.get(tokens)
        if tokens > _MOST_TOKENS or not self._is_plain(batch) or (step and step.recording is None):
            return super().decode(batch, cache)
        given = self._decoder.embed(batch, self._kernels), batch.positions, batch.rows
        if step and step.recording and step.recording.is_current:
            for held, tensor in zip(step.inputs, given, strict=True):
                held.copy_(tensor)
            return step.recording.replay()
        x, positions, rows = inputs = [tensor.clone() for tensor in given]
        context = self._context(replace(batch, positions=positions, rows=rows), cache)
        hidden, recording = record(lambda: self._decoder.resume(x, None, context, 0))
        steps[tokens] = _Recorded(inputs, recording)
        return hidden

    def _is_plain(self, batch: Batch) -> bool:
        """Whether the layers read nothing of the step but its `inputs` and the cache."""
        extras = self.observer or self.tower or batch.lora or self.spec.decoder.layers[0].embedding
        return not extras and self.group.size == 1 and len(batch.decode_lens) == len(batch.rows)

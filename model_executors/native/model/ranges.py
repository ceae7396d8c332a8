"""How large a model's activations get on sample prompts, which is what FP8 scales are made from."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.protocol import TILE_SIZE
from model_executors.native.model.transformer import Transformer


class RangeMeter:
    """`peaks` has the largest magnitude so far, by stack and by the name of the scale that has to cover it."""

    def __init__(self, model: Transformer, max_tokens: int) -> None:
        self._model = model
        self._cache = model.reserved_cache(1, max_tokens, max_tokens)
        zero = torch.zeros((), device=model.device)
        self.peaks: dict[tuple[str, str], Tensor] = defaultdict(lambda: zero)
        model.observer = self._see_input

    @torch.inference_mode()
    def run(self, prompt: Sequence[int], source: Sequence[int] = (), new_tokens: int = 0) -> None:
        """Read the source and the prompt, and go on greedily."""
        model = self._model
        self._cache.source_lens[1] = len(source or prompt)
        if source:
            model.encode(self._batch(source, 0), self._cache)
        hidden = model.decode(self._batch(prompt, 0), self._cache)
        for position in range(len(prompt), len(prompt) + new_tokens):
            token = int(model.logits(hidden[-1:]).argmax())
            hidden = model.decode(self._batch([token], position), self._cache)
        for name, need in model.cache_needs.items():
            pages = self._cache.pages(need)
            self._see("decoder", f"{name}.kv_scale", pages.data[:, pages.table[1]])

    def _see_input(self, stack: str, matrices: Sequence[str], x: Tensor) -> None:
        for name in matrices:
            self._see(stack, f"{name}.input_scale", x)

    def _see(self, stack: str, name: str, values: Tensor) -> None:
        self.peaks[stack, name] = torch.maximum(self.peaks[stack, name], values.float().abs().max())

    def _batch(self, ids: Sequence[int], start: int) -> Batch:
        return run_batch(ids, start, self._cache.source_lens)


def run_batch(ids: Sequence[int], start: int, source_lens: Tensor) -> Batch:
    """Consecutive tokens of the sequence in row 1."""

    def ints(values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=source_lens.device)

    return Batch(
        token_ids=ints(ids),
        positions=ints(range(start, start + len(ids))),
        rows=ints([1] * len(ids)),
        source_lens=source_lens,
        decode_lens=ints([]),
        tiles=ints([(first, min(TILE_SIZE, len(ids) - first)) for first in range(0, len(ids), TILE_SIZE)]),
    )

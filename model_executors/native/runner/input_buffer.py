"""One device buffer for all of a forward pass's integers: a step costs one copy, and graphs find them in place."""

from itertools import accumulate, pairwise

import numpy as np
import torch

from model_executors.native.adapters import LoraSlots
from model_executors.native.kernels.batch import OFFSET_COLUMNS, Batch
from model_executors.native.kernels.transfer import staged
from model_executors.native.model import Transformer
from model_executors.native.runner.inputs import Inputs, Shape

# Sections begin on 16 bytes, since Triton compiles a kernel again for any other alignment.
_ALIGNMENT = 4


class InputBuffer:
    def __init__(
        self, model: Transformer, source_lens: torch.Tensor, lora: LoraSlots | None, most_tokens: int, virtual: bool
    ) -> None:
        self._source_lens = source_lens
        self._lora = lora
        self._offset_columns = OFFSET_COLUMNS * model.reads_offsets
        words = self._sections(Shape(most_tokens, most_tokens, most_tokens), lora is not None)[-1].stop
        self._words = torch.zeros(words + 7 * _ALIGNMENT, dtype=torch.int32, device=model.device)
        self._virtual, self._has_tables = None, virtual
        if virtual or (model.tower and model.tower.entry == "tokens"):
            self._virtual = torch.zeros(most_tokens, model.row_width, dtype=model.dtype, device=model.device)

    def fill(self, inputs: Inputs, shape: Shape) -> None:
        """Copy the inputs to the device, padded to `shape`."""
        sections = self._sections(shape, inputs.lora_slots is not None)
        words = np.zeros(sections[-1].stop, dtype=np.int32)
        token_ids, positions, rows, decode_lens, tiles, offsets, plan = (words[section] for section in sections)
        count = len(inputs.token_ids)
        token_ids[:count], positions[:count], rows[:count] = inputs.token_ids, inputs.positions, inputs.rows
        decode_lens[: inputs.decodes] = inputs.positions[: inputs.decodes] + 1
        if inputs.tiles:
            tiles[: 2 * len(inputs.tiles)] = np.ravel(inputs.tiles)
        if inputs.offsets is not None:
            offsets[: inputs.offsets.size] = inputs.offsets.ravel()
        if self._lora is not None and inputs.lora_slots is not None:
            self._lora.plan(inputs.lora_slots, plan)
        self._words[: len(words)].copy_(staged(words, self._words.device, np.int32), non_blocking=True)

        first = 0
        for table_rows in inputs.virtual:
            assert self._virtual is not None
            self._virtual[first : first + len(table_rows)].copy_(table_rows, non_blocking=True)
            first += len(table_rows)

    def batch(self, inputs: Inputs, shape: Shape) -> Batch:
        """Views of what `fill` copied."""
        with_lora = inputs.lora_slots is not None
        token_ids, positions, rows, decode_lens, tiles, offsets, plan = (
            self._words[section] for section in self._sections(shape, with_lora)
        )
        lora = self._lora.deltas(plan, shape.tokens) if self._lora is not None and with_lora else None
        tiles = tiles.view(-1, 2)
        virtual = self._virtual if self._has_tables or shape.tiles else None
        by_token = offsets.view(-1, OFFSET_COLUMNS) if self._offset_columns else None
        return Batch(token_ids, positions, rows, self._source_lens, decode_lens, tiles, virtual, lora, offsets=by_token)

    def _sections(self, shape: Shape, with_lora: bool) -> list[slice]:
        plan = self._lora.plan_size(shape.tokens) if self._lora is not None and with_lora else 0
        offsets = self._offset_columns * shape.tokens
        sizes = [shape.tokens, shape.tokens, shape.tokens, shape.decodes, 2 * shape.tiles, offsets, plan]
        bounds = pairwise(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))
        return [slice(start, start + size) for (start, _), size in zip(bounds, sizes, strict=True)]

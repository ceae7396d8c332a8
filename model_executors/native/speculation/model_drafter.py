"""Drafts with a network that has a cache of its own: a small model, an EAGLE-3 head or an MTP layer.

After the target's draws it catches up on the step's positions, each with the token that follows it. The last valid
one gives the first draft, and each further draft takes a pass of one token for each sequence.
"""

from array import array

import numpy as np
import torch
from torch import Tensor

from model_executors.native.cache.kv_cache import KvCache
from model_executors.native.cache.sizing import Sizes
from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.transfer import upload
from model_executors.native.model import Transformer
from model_executors.native.model.draft_head import DraftHead
from model_executors.native.runner.cuda_graphs import Graphs
from model_executors.native.runner.input_buffer import InputBuffer
from model_executors.native.runner.inputs import Inputs, Shape
from model_executors.native.sampling.settings import draw_tokens, noise_keys
from model_executors.native.sampling.warm_up import warm_up_sampling
from model_executors.native.scheduling.job import Sequence
from model_executors.native.sleep.memory import Memory
from model_executors.native.speculation.drafter import Drafter, Round, Run
from model_executors.native.speculation.pages import DraftPages

# Of a prefix that the target has and the drafter lacks, this much is computed so that the drafter sees it.
_BACKLOG_TOKENS = 256
# Longer passes read prompts, and keep the device busy without a graph.
_LONGEST_GRAPH = 512


class ModelDrafter(Drafter):
    def __init__(
        self, network: Transformer, target: Transformer, sizes: Sizes, positions: int, *, graphs: bool, reuse: bool
    ) -> None:
        assert sizes.drafts.layout
        self._network, self._target, self._positions = network, target, positions
        self._head = head = network if isinstance(network, DraftHead) else None
        self.kind = head.form.kind if head else "model"
        self.most_tokens, self.cost = sizes.drafts.tokens, sizes.drafts.cost
        layout, rows, device = sizes.drafts.layout, sizes.limits.max_batch_size, target.device
        blocks, host_blocks = sizes.draft_pages * layout.page_blocks, sizes.host_pages * layout.page_blocks
        self._cache = KvCache(layout, blocks, rows, layout.table_columns(positions, 0), device, host_blocks)
        host = self._cache.host.tier if self._cache.host else None
        # A model of its own also reads the first token, which follows no state.
        self.pages = DraftPages(layout, sizes.draft_pages, 0 if head else -1, reuse=reuse, host=host)
        self._room = self._most_room = sizes.step_tokens + (0 if head else rows + 8 * _BACKLOG_TOKENS)
        self._buffer = InputBuffer(network, self._cache.source_lens, None, self._room, False)
        longest = min(_LONGEST_GRAPH, self._room)
        self._graphs = Graphs(min(longest, rows * (1 + self.most_tokens)), longest) if graphs else None
        # A head's input. Graphs leave their result here too.
        states = self._room if head else longest
        self._states = torch.zeros(states, network.hidden_size, dtype=network.dtype, device=device)
        self._taps = None
        if head and head.form.residuals:
            layers = head.form.target_layers + (target.spec.decoder.num_layers,) * head.form.final_residual
            self._taps = torch.zeros(sizes.step_tokens, head.form.input_size, dtype=target.dtype, device=device)
            target.tap(dict(zip(layers, self._taps.chunk(len(layers), 1), strict=True)))

    def reusable(self, sequence: Sequence, tokens: int) -> int:
        """A head needs the target's states, and a small model only the tokens."""
        cached = self.pages.cached_tokens(sequence, tokens)
        return cached if self._head and tokens - cached <= _BACKLOG_TOKENS else tokens

    def begin(self, sequence: Sequence, position: int) -> bool:
        backlog = 0 if self._head else _BACKLOG_TOKENS
        origin, length = max(0, position - backlog), len(sequence.tokens) + self.most_tokens
        if not self.pages.has_room(length - position):
            return False
        cached = self.pages.cached_tokens(sequence, position)
        if position - cached <= backlog and length < self._positions and self.pages.has_room(length - cached):
            self.pages.begin_whole(sequence, cached)
            return True
        if fits := length - origin < self._positions and self.pages.has_room(length - origin):
            self.pages.begin_at(sequence, origin)
        return fits

    def reserve(self, run: Run, count: int) -> bool:
        sequence, end = run.sequence, run.end + max(0, count - 1)
        tokens = max(0, run.end - self.pages.settled(sequence))
        if tokens > self._room or end - self.pages.holdings[sequence].origin > self._positions:
            return False
        if grown := self.pages.grow(sequence, end):
            self._room -= tokens
        return grown

    def propose(self, step: Round, count: int) -> Tensor:
        self._room = self._most_room
        self.map_pages()
        hidden, lasts = self._catch_up(step)
        if hidden is None or not (count and step.drawing):
            return step.drawn[:, :0]
        sequences, device = [run.sequence for run in step.drawing], hidden.device
        hidden = hidden.index_select(0, upload(lasts, device) + step.accepted)
        keys = None
        if any(sequence.job.decoding.temperature for sequence in sequences):
            ahead = step.accepted[:, None] + torch.arange(count, device=device)
            possible = upload(noise_keys(sequences, range(1, step.drawn.shape[1] + count)), device)
            keys = possible.gather(1, ahead).T.contiguous()
        drafts = [draw_tokens(self._logits(hidden), sequences, None if keys is None else keys[0])]
        if count == 1:
            return drafts[0][:, None]

        places = [len(each.tokens) - self.pages.holdings[each].origin for each in sequences]
        inputs = _inputs([0] * len(places), places, [each.row for each in sequences], len(places), [])
        shape, batch = self._fill(inputs)
        used = slice(len(sequences))
        for index in range(1, count):
            for lengths in (batch.positions, batch.decode_lens):
                lengths[used] += step.accepted if index == 1 else 1
            batch.token_ids[used] = drafts[-1].clamp(0, self._network.vocab_size - 1)
            if self._head:
                self._states[used] = hidden
            hidden = self._forward(shape, batch)[used]
            # A copy, since Triton compiles a kernel again for a pointer of another alignment.
            drafts.append(draw_tokens(self._logits(hidden), sequences, None if keys is None else keys[index].clone()))
        return torch.stack(drafts, 1)

    def map_pages(self) -> None:
        self._cache.copy_blocks([], self.pages.pool.transfers())
        self._cache.write_tables(self.pages.take_runs())

    def release(self, sequence: Sequence) -> None:
        self.pages.release(sequence)

    def register(self, memory: Memory) -> None:
        memory.dispose_of(self._cache.memory)
        memory.adopt(self._graphs)

    def warm_up(self) -> None:
        longest = Shape(self._most_room, self._most_room, -(-self._most_room // self._network.tile_size))
        for wanted in [*(self._graphs.decoder_shapes if self._graphs else ()), longest, Shape(1, 1, 0)]:
            self._forward(*self._fill(_inputs([], [], [], 0, []), wanted))
        for rows in (1, 2, 16, 32):
            states = self._states.new_zeros(rows, self._network.hidden_size)
            if self._head:
                self._head.read(states.new_zeros(rows, self._head.form.input_size))
            logits = self._logits(states)
        warm_up_sampling(logits)

    def _catch_up(self, step: Round) -> tuple[Tensor | None, list[int]]:
        """The network's states, and the row of each drawing sequence's last known token."""
        numbered = [*enumerate(step.drawing), *((None, run) for run in step.others)]
        parts = [(number, run, range(self.pages.settled(run.sequence), run.end)) for number, run in numbered]
        # As in the target, a round's tokens attend one by one, and come before the tiles.
        parts.sort(key=lambda part: len(part[2]) > 1 + self.most_tokens)
        ids, tile_size = array("i"), self._network.tile_size
        places: list[int] = []
        rows: list[int] = []
        sources: list[int] = []
        tiles: list[tuple[int, int]] = []
        decodes, lasts = 0, [0] * len(step.drawing)
        for number, run, entries in (part for part in parts if part[2]):
            sequence, holding, first = run.sequence, self.pages.holdings[run.sequence], len(ids)
            ids += sequence.tokens[entries.start + 1 : entries.stop + 1]
            unknown = first + len(entries) - len(ids)
            if number is not None:
                lasts[number] = len(ids)
                ids.extend(~(number * step.drawn.shape[1] + column) for column in range(unknown))
            elif unknown:
                # Its draw comes after the target's states are gone. One wrong entry costs less than all of them.
                ids.extend([sequence.tokens[-1]] * unknown)
                holding.published = None
            places += range(entries.start - holding.origin, entries.stop - holding.origin)
            rows += [sequence.row] * len(entries)
            sources += range(run.offset + entries.start, run.offset + entries.stop)
            if len(entries) <= 1 + self.most_tokens:
                decodes = len(ids)
            else:
                tiles += [(tile, min(tile_size, len(ids) - tile)) for tile in range(first, len(ids), tile_size)]
            holding.written = entries.stop
            self.pages.publish(sequence)
        if not ids:
            return None, lasts

        shape, batch = self._fill(_inputs(ids.tolist(), places, rows, decodes, tiles))
        tokens = batch.token_ids
        if step.drawing:
            tokens.copy_(step.drawn.take((~tokens).clamp_(min=0).long()).where(tokens < 0, tokens))
        # The rows of a prompt table have no token, and a vocabulary may be padded further than the drafter's.
        tokens.clamp_(0, self._network.vocab_size - 1)
        if self._head:
            features = step.hidden if self._taps is None else self._taps
            self._states[: len(ids)] = self._head.read(features.index_select(0, upload(sources, features.device)))
        return self._forward(shape, batch), lasts

    def _fill(self, inputs: Inputs, at_least: Shape | None = None) -> tuple[Shape | None, Batch]:
        """The shape of the graph that holds the inputs, if one does, and their place on the device."""
        needed = at_least or inputs.shape
        shape = self._graphs.decoder_shape(needed) if self._graphs else None
        self._buffer.fill(inputs, shape or needed)
        return shape, self._buffer.batch(inputs, shape or needed)

    def _forward(self, shape: Shape | None, batch: Batch) -> Tensor:
        states = self._states[: len(batch.token_ids)]

        def forward() -> Tensor:
            return (
                self._head.draft(batch, self._cache, states) if self._head else self._network.decode(batch, self._cache)
            )

        if self._graphs is None or shape is None:
            return forward()
        self._graphs.run(shape, lambda: states.copy_(forward()))
        return states

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._network.logits(hidden)[:, : self._target.vocab_size].contiguous()


def _inputs(ids: list[int], places: list[int], rows: list[int], decodes: int, tiles: list[tuple[int, int]]) -> Inputs:
    token_ids, positions, own_rows = np.array([ids, places, rows], np.int32)
    return Inputs(token_ids, positions, own_rows, decodes, tiles, [], None)

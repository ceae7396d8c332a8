"""Launches a step's forward passes. Nothing here waits for the device."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from model_executors.native.adapters import LoraSlots
from model_executors.native.cache.kv_cache import KvCache
from model_executors.native.cache.sizing import Sizes
from model_executors.native.kernels.batch import Site, TokenRun
from model_executors.native.kernels.transfer import upload
from model_executors.native.model import Transformer
from model_executors.native.model.group import Followers
from model_executors.native.runner.cuda_graphs import Graphs, longest_graph
from model_executors.native.runner.input_buffer import InputBuffer
from model_executors.native.runner.inputs import (
    LAST_DRAWN,
    Inputs,
    PageChanges,
    Pass,
    Shape,
    decoder_inputs,
    encoder_inputs,
    picture_offsets,
)
from model_executors.native.runner.rounds import Rounds
from model_executors.native.scheduling.job import Job, Sequence
from model_executors.native.scheduling.step import PENDING, Chunk, Step
from model_executors.native.sleep.memory import Memory

_ATTENTION = {"qkv_proj", "o_proj", "cross_q_proj", "cross_kv_proj", "cross_o_proj"}


@dataclass(slots=True)
class Forward:
    """A launched step. `hidden` lasts until the next is launched, and the integers index its rows."""

    hidden: Tensor
    draws: list[tuple[Sequence, int]]
    chunks: list[tuple[Chunk, int]]


class Runner:
    def __init__(
        self,
        model: Transformer,
        lora: LoraSlots | None,
        sizes: Sizes,
        *,
        graphs: bool,
        followers: Followers | None = None,
    ) -> None:
        self.model = model
        self._followers = followers
        self._lora = lora
        limits, layout, rows = sizes.limits, sizes.layout, sizes.limits.max_batch_size
        source_tokens = limits.max_input_len if layout.source_blocks else 0
        columns = layout.table_columns(limits.max_seq_len, source_tokens)
        blocks, host_blocks = sizes.pages * layout.page_blocks, sizes.host_pages * layout.page_blocks
        self._cache = KvCache(layout, blocks, rows, columns, model.device, host_blocks)
        self.host_tier = self._cache.host.tier if self._cache.host else None
        self._last_drawn = torch.zeros(rows + 1, dtype=torch.int32, device=model.device)
        self.rounds = None
        if sizes.drafts.tokens:
            self.rounds = Rounds(rows, sizes.drafts.tokens, self._cache.first_drafts, model.device)
        most_tokens = max(sizes.step_tokens, source_tokens)
        self._buffer = InputBuffer(model, self._cache.source_lens, lora, most_tokens, limits.max_virtual_tokens > 0)
        self.graphs = Graphs(sizes.decodes, sizes.step_tokens, longest_graph(model.spec)) if graphs else None
        longest = self.graphs.decoder_shapes[0].tokens if self.graphs else 0
        self._graph_output = torch.empty(longest, model.hidden_size, dtype=model.dtype, device=model.device)

    def prepare(self, step: Step) -> None:
        """Update the page tables and run the encoder. Called for every step, even one that is not launched."""
        self.map_pages(PageChanges(step.block_copies, step.page_runs, step.transfers))
        if step.encoded:
            self._encode(step.encoded)

    def launch(self, step: Step) -> Forward:
        inputs, chunks = decoder_inputs(step, self.model.tile_size, self.model.vocab_size)
        if self.model.reads_offsets:
            inputs.offsets = picture_offsets(inputs, step, chunks)
        # An adapter's plan is laid out for all tokens, so a last MLP that it may change needs them all.
        if inputs.lora_slots is not None and not all(site[1] in _ATTENTION for site in self._lora_sites):
            inputs.wanted = None
        hidden = self.decode(inputs, inputs.shape)
        draws = list(zip(step.decodes, range(len(step.decodes)), strict=True))
        draws += [(sequence, first + index) for chunk, first in chunks for sequence, index in chunk.draws]
        return Forward(hidden, draws, chunks)

    def register(self, memory: Memory) -> None:
        memory.dispose_of(self._cache.memory)
        memory.adopt(self.graphs)

    def remember(self, rows: Tensor, tokens: Tensor) -> None:
        """Keep drawn tokens as the next step's input. A row whose draw failed goes on with token 0, unread."""
        self._last_drawn.index_copy_(0, rows, tokens.clamp(min=0).int())

    def move_beams(self, moves: Tensor, last_position: int) -> None:
        """`KvCache.move_beams` on every rank, with the leader's `moves`."""
        if self._followers is not None:
            self._followers.move_beams(moves.shape[1], last_position)
        self.model.group.broadcast(moves)
        self._cache.move_beams(moves, last_position)

    def decode(self, inputs: Inputs, at_least: Shape) -> Tensor:
        if self._followers is not None:
            self._followers.run(Pass("decoder", inputs, at_least, self._lora_sites))
        if self.model.group.size > 1 and (inputs.token_ids == LAST_DRAWN).any():
            self.model.group.broadcast(self._last_drawn)
        graph_shape = self.graphs.decoder_shape(at_least) if self.graphs else None
        shape = graph_shape or at_least
        self._buffer.fill(inputs, shape)
        if self.rounds and (inputs.token_ids <= PENDING).any():
            self.rounds.resolve(self._buffer.batch(inputs, shape), self.model.group)

        def forward(runs: tuple[TokenRun, ...] = (), wanted: Tensor | None = None) -> Tensor:
            batch = self._buffer.batch(inputs, shape)
            drawn = self._last_drawn.index_select(0, batch.rows)
            token_ids = torch.where(batch.token_ids == LAST_DRAWN, drawn, batch.token_ids)
            return self.model.decode(replace(batch, token_ids=token_ids, runs=runs, wanted=wanted), self._cache)

        if self.graphs is None or graph_shape is None:
            return forward(inputs.runs, None if inputs.wanted is None else upload(inputs.wanted, self.model.device))
        hidden = self._graph_output[: shape.tokens]
        self.graphs.run(("decode", shape, self._lora_key(inputs)), lambda: hidden.copy_(forward()))
        return hidden

    def encode(self, inputs: Inputs, at_least: Shape, features: Tensor | None = None) -> None:
        if self._followers is not None:
            self._followers.run(Pass("encoder", inputs, at_least, self._lora_sites, features))
        if features is not None:
            features = features.to(self.model.device, non_blocking=True)
        graph_shape = self.graphs.encoder_shape(at_least) if self.graphs and features is None else None
        shape = graph_shape or at_least
        self._buffer.fill(inputs, shape)

        def forward() -> None:
            self.model.encode(self._buffer.batch(inputs, shape), self._cache, features)

        if self.graphs is None or graph_shape is None:
            forward()
        else:
            self.graphs.run(("encode", shape, self._lora_key(inputs)), forward)

    def map_pages(self, changes: PageChanges) -> None:
        if self._followers is not None:
            self._followers.map_pages(changes)
        self._cache.copy_blocks(changes.copies, changes.transfers)
        self._cache.write_tables(changes.runs)

    @property
    def _lora_sites(self) -> frozenset[Site]:
        return self._lora.sites if self._lora else frozenset()

    def _lora_key(self, inputs: Inputs) -> Hashable:
        """A graph that was captured with other sites lacks launches that some adapter needs."""
        return None if inputs.lora_slots is None else self._lora_sites

    def _encode(self, jobs: list[Job]) -> None:
        model = self.model
        if tokenized := [job for job in jobs if job.encoder_output is None]:
            inputs = encoder_inputs(tokenized, model.tile_size, model.vocab_size)
            self.encode(inputs, inputs.shape)
        for job in jobs:
            if job.encoder_output is not None:
                inputs = encoder_inputs([job], model.tile_size, model.vocab_size)
                self.encode(inputs, inputs.shape, job.encoder_output)

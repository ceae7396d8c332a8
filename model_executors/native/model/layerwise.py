"""Takes sample prompts through a stack one layer at a time, so that the device never holds more than that layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from model_executors.native.cache.kv_cache import KvCache
from model_executors.native.kernels import kernels_for
from model_executors.native.kernels.experts import Routes
from model_executors.native.kernels.protocol import Kernels
from model_executors.native.model.blocks.attention import CrossAttention
from model_executors.native.model.context import ForwardContext
from model_executors.native.model.group import ALONE
from model_executors.native.model.loader import layer_sublayers
from model_executors.native.model.parameters import StackParameters
from model_executors.native.model.positions import Positions
from model_executors.native.model.ranges import run_batch
from model_executors.native.model.shard import Shard, ShardReader
from model_executors.native.model.stack import LayerStack
from model_executors.native.model.transformer import Transformer
from model_formats.spec.attention import Attention
from model_formats.spec.stack import StackSpec

# Hears the names of some matrices, the input that they share, and the experts that each token chose last.
InputObserver = Callable[[Sequence[str], Tensor, Tensor | None], None]


class _Routing:
    """The kernels, with a note of the last routes."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self.experts: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def route(self, *arguments: Any) -> Routes:
        routes = self._kernels.route(*arguments)
        self.experts = routes.experts
        return routes


class Layerwise:
    """Holds each prompt's hidden states before the next layer. `sources` are an encoder's results for them."""

    def __init__(
        self,
        folder: Path,
        spec: StackSpec,
        device: torch.device,
        prompts: Sequence[Sequence[int]],
        sources: Sequence[Tensor] = (),
    ) -> None:
        self._spec, self._sources, self._longest = spec, sources, max(map(len, prompts))
        self._reader = reader = ShardReader(folder, Shard(spec, ALONE), device)
        self._parameters = parameters = StackParameters(reader, Positions(reader, self._longest), kernels_for(device))
        embedding, positions = reader.tensor("embedding.weight"), reader.optional("position_embedding.weight")
        norm, types = parameters.optional_norm("embedding_norm"), reader.optional("token_type_embedding.weight")
        self._empty = LayerStack(spec, embedding, positions, norm, (), None, types)
        self._prompts = prompts
        lengths = torch.zeros(2, dtype=torch.int32, device=device)
        self._embedded = [self._empty.embed(run_batch(ids, 0, lengths), parameters.kernels) for ids in prompts]
        self._hidden = self._embedded
        # For a layer whose keys and values later ones read: a cache for each prompt.
        self._shared: dict[int | None, list[KvCache]] = {}

    def observe(self, index: int, observer: InputObserver) -> None:
        """Run the next layer, and stay before it."""
        self._run(index, {}, observer)

    def advance(self, index: int, changed: Mapping[str, Callable[[], Tensor]]) -> None:
        """Pass the next layer, with these tensors in place of the stored ones."""
        self._hidden = self._run(index, changed, None)

    def results(self) -> list[Tensor]:
        """Once all layers are passed."""
        kernels, norm = self._parameters.kernels, self._parameters.optional_norm("final_norm")
        return [x if norm is None else kernels.add_norm(x, None, norm)[0] for x in self._hidden]

    def _run(
        self, index: int, changed: Mapping[str, Callable[[], Tensor]], observer: InputObserver | None
    ) -> list[Tensor]:
        stack, kernels = self._load(index, changed), _Routing(self._parameters.kernels)

        def see(_: str, matrices: Sequence[str], x: Tensor) -> None:
            if observer:
                observer(matrices, x, kernels.experts)

        results = []
        for number, cache in enumerate(self._caches(index, stack)):
            ids, source = self._prompts[number], self._sources[number] if self._sources else None
            cache.source_lens[1] = len(ids if source is None else source)
            batch = run_batch(ids, 0, cache.source_lens)
            attention = kernels.attention(batch, cache.page_size, self._reader.dtype)
            context = ForwardContext(
                cast(Kernels, kernels), attention, kernels.recurrence(batch), cache, None, see, ALONE
            )
            for block in (sublayer.block for sublayer in stack.sublayers):
                if isinstance(block, CrossAttention) and source is not None:
                    storing = run_batch([0] * len(source), 0, cache.source_lens)
                    attention = kernels.attention(storing, cache.page_size, self._reader.dtype)
                    block.store(source, replace(context, attention=attention))
            context = replace(context, tokens=(batch.token_ids, self._embedded[number]))
            results.append(stack.resume(self._hidden[number].clone(), None, context, 0))
        return results

    def _load(self, index: int, changed: Mapping[str, Callable[[], Tensor]]) -> LayerStack:
        reader, stored = self._reader, self._reader.read_whole
        reader.read_whole = lambda name: changed[name]().to(reader.dtype) if name in changed else stored(name)
        sublayers = tuple(layer_sublayers(self._parameters, index, self._spec.layers[index]))
        reader.read_whole = stored
        return replace(self._empty, sublayers=sublayers)

    def _caches(self, index: int, stack: LayerStack) -> list[KvCache]:
        """One for each prompt; mostly the same one."""
        mixer = self._spec.layers[index].mixer
        if isinstance(mixer, Attention) and mixer.kv_layer is not None:
            return self._shared[mixer.kv_layer]
        model = Transformer(self._parameters.kernels, None, stack, None, ALONE)
        sizes = 1, self._longest, max(map(len, self._sources), default=0)
        if any(block.kv_layer == index for block in self._spec.blocks(Attention)):
            self._shared[index] = [model.reserved_cache(*sizes) for _ in self._prompts]
            return self._shared[index]
        return [model.reserved_cache(*sizes)] * len(self._prompts)

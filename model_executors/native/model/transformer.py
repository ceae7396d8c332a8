"""The forward passes that the runner calls. On CUDA none of them waits for the device, so graphs can hold them."""

from torch import Tensor

from model_executors.native.cache.kv_cache import KvCache
from model_executors.native.cache.layout import CacheLayout, lay_out
from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.protocol import TILE_SIZE, Kernels
from model_executors.native.kernels.weight import Weight
from model_executors.native.model.blocks.attention import CrossAttention
from model_executors.native.model.blocks.recurrent import Recurrent
from model_executors.native.model.context import CachingBlock, ForwardContext, Observer
from model_executors.native.model.group import Group
from model_executors.native.model.stack import LayerStack
from model_formats.spec.stack import ModelSpec
from model_formats.spec.tower import TowerSpec


class Transformer:
    """`spec` has the sizes of this rank's shard. Only the leading rank has a head."""

    tile_size = TILE_SIZE
    # Why CUDA graphs cannot hold its forward passes; empty if they can.
    why_no_graphs = ""
    # How it takes the rows of pictures, if it does.
    tower: TowerSpec | None = None

    def __init__(
        self, kernels: Kernels, encoder: LayerStack | None, decoder: LayerStack, head: Weight | None, group: Group
    ) -> None:
        self.group = group
        self._kernels, self._encoder, self._decoder, self._head = kernels, encoder, decoder, head
        self.spec = ModelSpec(decoder=decoder.spec, encoder=encoder.spec if encoder else None)
        self.dtype = decoder.embedding.dtype
        self.device = decoder.embedding.device
        self.vocab_size = decoder.spec.vocab_size
        self.hidden_size = decoder.spec.hidden_size
        self.observer: Observer | None = None
        caching = (each.block for each in decoder.sublayers if isinstance(each.block, CachingBlock))
        self.cache_needs = {name: need for block in caching for name, need in block.cache_needs.items()}
        self._state_needs = [each.block.state_need for each in decoder.sublayers if isinstance(each.block, Recurrent)]

    @property
    def embedding(self) -> Tensor:
        return self._decoder.embedding

    @property
    def row_width(self) -> int:
        """Of `Batch.virtual`."""
        return self.hidden_size * (1 + (self.tower.deepstack if self.tower else 0))

    @property
    def reads_offsets(self) -> bool:
        return bool(self.tower and (self.tower.rope_axes or self.tower.bidirectional_layers))

    def tap(self, taps: dict[int, Tensor]) -> None:
        """From now on `decode` leaves the residual before each of these layers in the first rows of its tensor.

        The number of layers stands for the residual before the final norm.
        """
        self._decoder = self._decoder.with_taps(taps)

    def prepare_for_graphs(self) -> None:
        """Do what pays only for steps that are replayed."""

    def cache_layout(self, page_size: int) -> CacheLayout:
        return lay_out(self.cache_needs.values(), page_size, self._state_needs)

    def reserved_cache(self, rows: int, tokens: int, source_tokens: int = 0, page_size: int = 16) -> KvCache:
        return KvCache.reserved(self.cache_layout(page_size), rows, tokens, source_tokens, self.device)

    def decode(self, batch: Batch, cache: KvCache) -> Tensor:
        """The decoder's last hidden states, [tokens, hidden]. Every token's keys and values join the cache."""
        return self._decoder(batch, self._context(batch, cache))

    def logits(self, hidden: Tensor) -> Tensor:
        assert self._head is not None
        spec = self.spec.decoder
        logits = self._kernels.project(hidden if spec.head_scale == 1 else hidden * spec.head_scale, self._head)
        if spec.logit_soft_cap is None:
            return logits
        return logits.float().div_(spec.logit_soft_cap).tanh_().mul_(spec.logit_soft_cap)

    def encode(self, batch: Batch, cache: KvCache, features: Tensor | None = None) -> None:
        """Cache what cross-attention reads. `features` are the encoder's output, where the caller has it."""
        context = self._context(batch, cache)
        if features is not None:
            source = features.to(self.dtype)
        elif self._encoder is not None:
            source = self._encoder(batch, context)
        else:
            raise ValueError("This model has no encoder, so it needs features")
        for sublayer in self._decoder.sublayers:
            if isinstance(sublayer.block, CrossAttention):
                sublayer.block.store(source, context)

    def _context(self, batch: Batch, cache: KvCache) -> ForwardContext:
        attention = self._kernels.attention(batch, cache.page_size, self.dtype)
        recurrence = self._kernels.recurrence(batch)
        return ForwardContext(self._kernels, attention, recurrence, cache, batch.lora, self.observer, self.group)

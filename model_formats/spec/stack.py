"""A model is one or two stacks, and a stack is a list of layers. It runs these steps; `[...]` may be absent:

    x = [embedding_norm](embedding[ids] * embedding_scale [+ position_embedding[position]] [+ token type's])
    for each layer, for each block of ([mixer], [cross_attention], [feed_forward], [embedding]):
        "pre":       x = x + block(norm(x))
        "post":      x = norm(x + block(x))
        "sandwich":  x = x + output_norm(block(norm(x)))
        [x = x * gain], once for the layer
    x = [final_norm](x)
    logits = [soft cap](head(x * head_scale)), or with a pooler, one vector for the whole text

Conversion folds some differences into the weights, so they have no field here: a norm whose scale is
1 + weight stores the sum, sinusoidal positions become a learned table, and such a table starts at position 0.
"""

from collections.abc import Callable
from typing import Any, Literal

import msgspec
from msgspec.structs import asdict, replace

from model_formats.spec.attention import AnyAttention, Attention, CrossAttention
from model_formats.spec.base import Strict, out_of_range
from model_formats.spec.block import B, Block
from model_formats.spec.draft_head import DraftHead
from model_formats.spec.feed_forward import Experts, Mlp, NormedExperts
from model_formats.spec.hf_modules import HfLayer, HfModel
from model_formats.spec.latent_attention import LatentAttention
from model_formats.spec.layer_embedding import LayerEmbedding
from model_formats.spec.pooler import Pooler
from model_formats.spec.recurrent import GatedDeltaNet, Mamba2
from model_formats.spec.rope import LongRopeScaling, RopeSpec
from model_formats.spec.weight_formats import INT8_DYNAMIC, Float, WeightFormat
from service_core.errors import refuse_all
from service_core.options.build import Dtype

Stack = Literal["encoder", "decoder"]
MAX_LAYERS = 1024


class Layer(Strict, frozen=True, kw_only=True):
    mixer: Attention | LatentAttention | Mamba2 | GatedDeltaNet | None = None
    cross_attention: CrossAttention | None = None
    feed_forward: Mlp | Experts | NormedExperts | None = None
    embedding: LayerEmbedding | None = None
    gain: bool = False
    # In place of all the others.
    module: HfLayer | None = None

    @property
    def blocks(self) -> list[Block]:
        blocks = (self.mixer, self.cross_attention, self.feed_forward, self.embedding, self.module)
        return [block for block in blocks if block]

    def repeated(self, count: int) -> tuple["Layer", ...]:
        """`count` comes from a config, so it is checked before anything is sized by it."""
        refuse_all("UNSUPPORTED_CONFIG", "The model cannot be built", out_of_range(num_layers=(count, MAX_LAYERS)))
        return (self,) * count

    def map(self, kind: type[B], change: Callable[[B], Block]) -> "Layer":
        changes: dict[str, Any] = {role: change(b) for role, b in asdict(self).items() if isinstance(b, kind)}
        return replace(self, **changes)


class RelativeSpec(Strict, frozen=True, kw_only=True):
    """T5's bucketed bias on self-attention scores: two-sided in an encoder, one-sided in a decoder."""

    num_buckets: int
    max_distance: int


class Sharding(Strict, frozen=True, kw_only=True):
    """How the tensors lie in rank files. It never changes what the model computes."""

    tp: int = 1
    pp: int = 1
    # The axis along which embedding tables are split; None keeps them whole on every rank.
    embedding_axis: Literal[0, 1] | None = None


class StackSpec(Strict, frozen=True, kw_only=True):
    """One encoder or decoder."""

    # The model's class, by TensorRT-LLM's name where it has one. It never changes what the model computes.
    architecture: str
    dtype: Dtype
    vocab_size: int
    hidden_size: int
    # Not a limit for relative and ALiBi positions, which work at any length.
    max_positions: int

    # False for an encoder, which also has no head.
    causal: bool = True
    # The width of the states that cross-attention reads; None where there is no cross-attention.
    encoder_hidden_size: int | None = None

    # A "layer" norm always has a bias, an "rms" norm never.
    norm: Literal["layer", "rms"]
    norm_epsilon: float
    norm_position: Literal["pre", "post", "sandwich"] = "pre"
    # x + mixer(norm(x)) + feed_forward(norm(x)); with "shared_norm" both read the mixer's norm.
    parallel_residual: Literal["shared_norm", "separate_norms"] | None = None
    embedding_norm: bool = False
    final_norm: bool = True

    learned_positions: bool = False
    # BERT's segments. In a batch, a token of type t has its id plus t times `vocab_size`.
    token_types: int = 0
    # Above 0 for an encoder of sound, whose input two convolutions make of a spectrogram with so many bins.
    mel_bins: int = 0
    # One table serves all layers.
    relative: RelativeSpec | None = None

    # Pairs of token ids: as input, the first is read as the second.
    read_as: tuple[tuple[int, int], ...] = ()
    embedding_scale: float = 1.0
    # Whether the rows of a prompt table are scaled like embeddings.
    scales_prompt_rows: bool = False
    # Multiplies each block's result before it joins the residual.
    residual_scale: float = 1.0
    head_scale: float = 1.0
    head_bias: bool = False
    logit_soft_cap: float | None = None
    # The head's weight equals the embedding, so an executor needs one copy.
    tied_head: bool = False
    # The head is stored as floats, which the executor rounds with a scale for each row, and its input by token.
    int8_head: bool = False
    # Set where the stack is no model of its own.
    draft_head: DraftHead | None = None
    # In place of the head. Such a stack is the whole model, and so is `ModelSpec.decoder` even if it is not causal.
    pooler: Pooler | None = None

    sharding: Sharding = Sharding()
    # There are no rank files; the executor draws the weights.
    random_weights: bool = False

    # Set if transformers' own modules compute the stack. Each layer is then one `module`.
    hf_model: HfModel | None = None

    layers: tuple[Layer, ...]

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def cross_attention(self) -> bool:
        return self.encoder_hidden_size is not None

    @property
    def role(self) -> Stack:
        """Its place in a `ModelSpec`."""
        return "decoder" if self.causal or self.pooler else "encoder"

    def blocks(self, kind: type[B]) -> list[B]:
        """Of all layers, in order."""
        return [block for layer in self.layers for block in layer.blocks if isinstance(block, kind)]

    def map(self, kind: type[B], change: Callable[[B], Block]) -> "StackSpec":
        """With every block of this kind changed."""
        return replace(self, layers=tuple(layer.map(kind, change) for layer in self.layers))

    @property
    def weight_formats(self) -> set[WeightFormat]:
        return {matrix.format for block in self.blocks(Block) for matrix in block.matrices.values()}

    @property
    def fp8_cache(self) -> bool:
        return any(block.kv_cache for block in self.blocks(Block) if isinstance(block, AnyAttention | HfLayer))

    @property
    def windows(self) -> list[int | None]:
        """Of each attention that can have one."""
        calls = (call for layer in self.blocks(HfLayer) for call in layer.calls)
        return [block.window for block in self.blocks(Attention)] + [call.window for call in calls]

    @property
    def quantized(self) -> bool:
        """Whether values are rounded that the source has not rounded."""
        return self.fp8_cache or any(format.lossy for format in self.weight_formats)

    def with_weights(self, format: WeightFormat) -> "StackSpec":
        """For every matrix inside the layers. Embeddings, routers and the head are always floats."""
        return self.map(Block, lambda block: block.with_matrices(format=format))

    def with_floats_as(self, format: WeightFormat) -> "StackSpec":
        """For those matrices inside the layers that are not quantized yet."""

        def change(block: Block) -> Block:
            names = [name for name, matrix in block.matrices.items() if matrix.format == Float()]
            return block.with_matrices(*names, format=format) if names else block

        spec = self.map(Block, change)
        # This format is for the CPU, where a small model's head in floats would be most of what a step reads.
        has_head = self.causal and self.pooler is None and self.draft_head is None
        return replace(spec, int8_head=True) if format == INT8_DYNAMIC and has_head else spec

    def with_kv_cache(self, kv_cache: Literal["fp8"] | None) -> "StackSpec":
        """An encoder has no cache."""

        def change(block: Block) -> Block:
            return replace(block, kv_cache=kv_cache) if isinstance(block, AnyAttention | HfLayer) else block

        return self.map(Block, change) if self.causal else self

    @property
    def ropes(self) -> list[RopeSpec]:
        turning = (block.rope for block in self.blocks(Block) if isinstance(block, Attention | LatentAttention))
        return list(filter(None, turning))

    @property
    def long_rope(self) -> LongRopeScaling | None:
        if self.hf_model:
            return self.hf_model.long_rope
        scalings = (rope.scaling for rope in self.ropes)
        return next((scaling for scaling in scalings if isinstance(scaling, LongRopeScaling)), None)

    def size_complaints(self) -> list[str]:
        """Sizes that nothing may be made by, nor divided by."""
        own = out_of_range(
            num_layers=(self.num_layers, MAX_LAYERS),
            hidden_size=(self.hidden_size, 2**17),
            vocab_size=(self.vocab_size, 2**22),
            max_positions=(self.max_positions, 2**24),
        )
        own += out_of_range(mel_bins=(self.mel_bins, 1024)) if self.mel_bins else []
        own += self.pooler.size_complaints(self.hidden_size) if self.pooler else []
        return own + self._of_blocks(lambda block: block.size_complaints())

    def complaints(self) -> list[str]:
        """Numbers that contradict each other. The sizes are known to be in range."""
        complaints = self._of_blocks(lambda block: block.complaints())
        if self.relative and not 4 <= self.relative.num_buckets < 2 * self.relative.max_distance:
            complaints.append("relative attention needs at least 4 buckets, and fewer than twice its maximum distance")
        return complaints

    def sharding_complaints(self) -> list[str]:
        tp, pp = self.sharding.tp, self.sharding.pp
        complaints = self._of_blocks(lambda block: block.sharding_complaints(tp))
        if tp > 1 and self.hf_model and self.hf_model.why_unsplit:
            complaints = [f"tp={tp} cannot be applied, since {self.hf_model.why_unsplit}"]
        if self.sharding.embedding_axis == 1 and self.hidden_size % tp:
            complaints.append(f"tp={tp} does not divide the {self.hidden_size} columns of the embedding")
        if pp > self.num_layers:
            complaints.append(f"pp={pp} is more than the {self.num_layers} layers")
        return complaints

    def _of_blocks(self, complaints: Callable[[Block], list[str]]) -> list[str]:
        return list(dict.fromkeys(text for block in dict.fromkeys(self.blocks(Block)) for text in complaints(block)))


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A decoder with cross-attention and no encoder takes the encoder's output from each request."""

    decoder: StackSpec
    encoder: StackSpec | None = None

    @property
    def mel_bins(self) -> int:
        """0 unless the model hears sound."""
        return self.encoder.mel_bins if self.encoder else 0

    @property
    def stacks(self) -> dict[str, StackSpec]:
        """Each stack by its subfolder of the checkpoint; a decoder-only model's is ""."""
        if not self.decoder.cross_attention:
            return {"": self.decoder}
        return ({"encoder": self.encoder} if self.encoder else {}) | {"decoder": self.decoder}

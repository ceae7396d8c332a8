"""What a checkpoint computes, in one vocabulary for every architecture.

A stack runs these steps; `[...]` marks what a field can switch off:

    x = [embedding_norm](embedding[ids] * embedding_scale [+ position_embedding[position]])
    for each layer, for each block of (attention, [cross_attention], mlp):
        "pre":       x = x + block(norm(x))
        "post":      x = norm(x + block(x))
        "sandwich":  x = x + output_norm(block(norm(x)))
    x = [final_norm](x)
    logits = [soft cap](head(x * head_scale))

Conversion folds some differences into the weights, so they have no field here: a norm whose scale is
1 + weight stores the sum, sinusoidal positions become a learned table, and such a table starts at position 0.
"""

from typing import Literal

import msgspec

from model_formats.spec.rope import RopeSpec
from service_core.options.build import Dtype

Stack = Literal["encoder", "decoder"]
# "gelu" is the exact form; "quick_gelu" is x * sigmoid(1.702 x); "squared_relu" is relu(x) ** 2.
Activation = Literal["relu", "squared_relu", "silu", "gelu", "gelu_tanh", "quick_gelu"]


class RelativeSpec(msgspec.Struct, frozen=True, kw_only=True):
    """T5's bucketed bias on self-attention scores: two-sided in an encoder, one-sided in a decoder."""

    num_buckets: int
    max_distance: int


class MoeSpec(msgspec.Struct, frozen=True, kw_only=True):
    num_experts: int
    top_k: int
    # True: softmax over the chosen logits. False: softmax over all, and the chosen weights stay as they are.
    renormalize: bool = True


class Quantization(msgspec.Struct, frozen=True, kw_only=True):
    """Applies to the linear maps inside the layers; embeddings, routers and the head stay as they are.

    An "int8" or "int4" checkpoint holds float weights, which its executor packs. "fp8" adds scales.
    """

    weights: Literal["int8", "int4", "fp8"] | None = None
    kv_cache: Literal["fp8"] | None = None


class Sharding(msgspec.Struct, frozen=True, kw_only=True):
    """How the tensors lie in rank files. It never changes what the model computes."""

    tp: int = 1
    pp: int = 1
    # The axis along which embedding tables are split; None keeps them whole on every rank.
    embedding_axis: Literal[0, 1] | None = None


class StackSpec(msgspec.Struct, frozen=True, kw_only=True):
    """One encoder or decoder."""

    # The TensorRT-LLM model class, which decides only how config keys and tensors are named on disk.
    architecture: str
    dtype: Dtype
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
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
    # x + attention(attention_norm(x)) + mlp(mlp_norm(x)); with "shared_norm" both read `attention_norm`.
    parallel_residual: Literal["shared_norm", "separate_norms"] | None = None
    embedding_norm: bool = False
    final_norm: bool = True
    # An RMS norm over each head of the queries and keys, before rotation.
    qk_norm: bool = False

    # proj(activation(fc(x))), or proj(activation(fc(x)) * gate(x)) when gated.
    activation: Activation
    gated: bool = False
    moe: MoeSpec | None = None

    # The first two also hold for cross-attention.
    qkv_bias: bool = False
    dense_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False

    # At most one of these four is set. The last three touch self-attention only.
    learned_positions: bool = False
    rope: RopeSpec | None = None
    relative: RelativeSpec | None = None
    # Adds alibi_scale * slope[head] * (key position - query position) to the scaled scores.
    alibi_scale: float | None = None

    # scores = cap * tanh(q . k * attention_scale / cap), in cross-attention too.
    attention_scale: float
    attention_soft_cap: float | None = None
    # For each layer, how many keys a query sees, itself included (None: all). Empty if no layer has a window.
    windows: tuple[int | None, ...] = ()

    embedding_scale: float = 1.0
    head_scale: float = 1.0
    logit_soft_cap: float | None = None
    # The head's weight equals the embedding, so an executor needs one copy.
    tied_head: bool = False

    quantization: Quantization = Quantization()
    sharding: Sharding = Sharding()
    # There are no rank files; the executor draws the weights.
    random_weights: bool = False

    @property
    def cross_attention(self) -> bool:
        return self.encoder_hidden_size is not None

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A decoder with cross-attention and no encoder takes the encoder's output from each request."""

    decoder: StackSpec
    encoder: StackSpec | None = None

    @property
    def stacks(self) -> dict[str, StackSpec]:
        """Each stack by its subfolder of the checkpoint; a decoder-only model's is ""."""
        if not self.decoder.cross_attention:
            return {"": self.decoder}
        return ({"encoder": self.encoder} if self.encoder else {}) | {"decoder": self.decoder}

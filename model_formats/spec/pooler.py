"""What takes the place of the head in a model that gives one vector for a text: an embedding, or a label's logits.

    x = the hidden states pooled in each of `modes`, side by side
    for each of `layers`: x = layer(x)

Its tensors are `pooler.<i>.weight` and `.bias`, in float32.
"""

from typing import Literal

from model_formats.spec.base import Strict, TensorInfo, Tensors, out_of_range

# sentence-transformers' names. "weightedmean" weighs a token by its position, counted from 1.
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
HeadActivation = Literal["tanh", "relu", "gelu", "silu", "sigmoid"]
_MAX_WIDTH = 2**15
_MAX_LAYERS = 16


class _Layer(Strict, frozen=True, kw_only=True, tag_field="kind"):
    pass


class Dense(_Layer, frozen=True, kw_only=True, tag="dense"):
    size: int
    bias: bool = True
    activation: HeadActivation | None = None


class LayerNorm(_Layer, frozen=True, kw_only=True, tag="layer_norm"):
    epsilon: float


class Normalize(_Layer, frozen=True, tag="normalize"):
    """To a length of 1."""


PoolerLayer = Dense | LayerNorm | Normalize


class Pooler(Strict, frozen=True, kw_only=True):
    modes: tuple[Mode, ...]
    layers: tuple[PoolerLayer, ...] = ()
    # One for each logit. An embedder has none.
    labels: tuple[str, ...] = ()
    # Whether a pair's score is the sigmoid of its logit, and not the logit itself.
    sigmoid_scores: bool = False
    # The length that texts are cut to, unless the build sets another. None for all of the model's positions.
    usual_length: int | None = None
    # Only the first so many values of an embedding are given, unless the request sets another number.
    dimensions: int | None = None

    @property
    def task(self) -> Literal["embed", "classify", "rerank"]:
        """A model that reranks also classifies."""
        return "embed" if not self.labels else "rerank" if len(self.labels) == 1 else "classify"

    @property
    def normalizes(self) -> bool:
        return self.layers[-1:] == (Normalize(),)

    def widths(self, hidden_size: int) -> list[int]:
        """Of each layer's input, and then of the result."""
        widths = [len(self.modes) * hidden_size]
        for layer in self.layers:
            widths.append(layer.size if isinstance(layer, Dense) else widths[-1])
        return widths

    def tensors(self, hidden_size: int) -> Tensors:
        for index, (layer, width) in enumerate(zip(self.layers, self.widths(hidden_size), strict=False)):
            if isinstance(layer, Dense):
                yield f"pooler.{index}.weight", TensorInfo((layer.size, width), "float32")
                if layer.bias:
                    yield f"pooler.{index}.bias", TensorInfo((layer.size,), "float32")
            elif isinstance(layer, LayerNorm):
                yield from ((f"pooler.{index}.{name}", TensorInfo((width,), "float32")) for name in ("weight", "bias"))

    def size_complaints(self, hidden_size: int) -> list[str]:
        return out_of_range(
            pooled_width=(max(self.widths(hidden_size)), _MAX_WIDTH),
            pooling_modules=(1 + len(self.layers), 1 + _MAX_LAYERS),
        )

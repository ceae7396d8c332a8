"""A stack that drafts from another model's hidden states. At position p it reads that model's states h and the
embedding e of token p + 1, and predicts token p + 2. For later drafts, its own result takes the place of x or h.

    eagle3:  x = fc([input_norm](the residuals before the target's `target_layers`, side by side))
             or x = h, after the target's final norm, for a head that reads no residuals
             the first attention reads (attention_norm(e), hidden_norm(x)) side by side, and adds to x
    mtp:     x = fc(token_norm(e), hidden_norm(h)), where h has been through the target's final norm

The layers and the final norm follow as in any stack.
"""

from typing import Literal

from model_formats.spec.attention import QKV
from model_formats.spec.base import Strict, TensorInfo

# Beside an artifact's `checkpoint/`. It holds one stack: such a head, or a small model.
DRAFTER_FOLDER = "drafter"


class DraftHead(Strict, frozen=True, kw_only=True):
    kind: Literal["eagle3", "mtp"]
    target_hidden_size: int
    target_layers: tuple[int, ...] = ()
    # After those it reads the residual that the target's last layer leaves.
    final_residual: bool = False
    # Without these it uses the target's embedding and head. Its own head has a row for each of `target_ids`.
    own_embedding: bool = False
    draft_vocab_size: int | None = None
    # One norm over all of the target's states, or one over each.
    input_norm: Literal["joint", "each"] | None = None
    # The first attention adds to hidden_norm(x).
    norm_before_residual: bool = False
    # The next draft reads the result after the final norm.
    norm_output: bool = False

    @property
    def residuals(self) -> int:
        return len(self.target_layers) + self.final_residual

    @property
    def input_size(self) -> int:
        return max(1, self.residuals) * self.target_hidden_size

    def tensors(self, plain: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
        """From those that its stack would have as a model of its own."""
        tensors, norm = dict(plain), plain["final_norm.weight"]
        (hidden,), dtype = norm.shape, norm.dtype
        del tensors["head.weight"]
        if not self.own_embedding:
            del tensors["embedding.weight"]
        if self.draft_vocab_size:
            tensors["head.weight"] = TensorInfo((self.draft_vocab_size, hidden), dtype)
            tensors["head.target_ids"] = TensorInfo((self.draft_vocab_size,), "float32")
        if self.input_norm:
            tensors["input_norm.weight"] = TensorInfo((self.input_size,), dtype)
        tensors["hidden_norm.weight"] = norm
        if self.kind == "mtp":
            return tensors | {"token_norm.weight": norm, "fc.weight": TensorInfo((hidden, 2 * hidden), dtype)}
        for name in (f"layers.0.attention.{matrix}.weight" for matrix in QKV):
            tensors[name] = tensors[name]._replace(shape=(tensors[name].shape[0], 2 * hidden))
        if self.residuals:
            tensors["fc.weight"] = TensorInfo((hidden, self.input_size), dtype)
        return tensors

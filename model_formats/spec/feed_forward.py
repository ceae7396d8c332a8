"""Blocks that see one token at a time. With H the hidden size, F the intermediate size and E experts:

    gate_proj, up_proj [F, H]    down_proj [H, F]    router [E, H]

With experts, the three projections have a leading axis E, and there may be `router.bias` and
`router.selection_bias` [E], `shared_expert.*` and `shared_gate` [1, H]. Experts that work on a latent of
size L have that in place of H, between `latent_in_proj` [L, H] and `latent_out_proj` [H, L].
"""

from typing import ClassVar, Literal, TypeVar

from msgspec.structs import replace

from model_formats.spec.base import Residual, TensorInfo, Tensors, out_of_range
from model_formats.spec.block import Block
from model_formats.spec.weight_formats import Matrix

# "gelu" is the exact form; "quick_gelu" is x * sigmoid(1.702 x); "squared_relu" is relu(x) ** 2.
Activation = Literal["relu", "squared_relu", "silu", "gelu", "gelu_tanh", "quick_gelu"]
_F = TypeVar("_F", bound="FeedForward")


class FeedForward(Block, frozen=True, kw_only=True):
    """down_proj(activation(gate_proj(x)) * up_proj(x)); without a gate, down_proj(activation(up_proj(x)))."""

    name: ClassVar[str] = "mlp"

    intermediate_size: int
    activation: Activation
    gate_proj: Matrix | None = None
    up_proj: Matrix = Matrix()
    down_proj: Matrix = Matrix()

    @property
    def gated(self) -> bool:
        return self.gate_proj is not None

    @property
    def inputs(self) -> tuple[str, ...]:
        """The matrices that read the block's input. The first goes through the activation."""
        return ("gate_proj", "up_proj") if self.gated else ("up_proj",)

    def shard(self: _F, ranks: int) -> _F:
        return replace(self, intermediate_size=self.intermediate_size // ranks)

    def sharding_complaints(self, ranks: int) -> list[str]:
        size = self.intermediate_size
        return [f"tp={ranks} does not divide the {size} units of the MLP"] if size % ranks else []

    def size_complaints(self) -> list[str]:
        return out_of_range(intermediate_size=(self.intermediate_size, 2**20))

    def _projections(self, residual: Residual, *experts: int) -> Tensors:
        hidden, inner, axis = residual.hidden_size, self.intermediate_size, len(experts)
        for name in self.inputs:
            yield from self.matrices[name].tensors(name, TensorInfo((*experts, inner, hidden), residual.dtype, axis))
        yield from self.down_proj.tensors("down_proj", TensorInfo((*experts, hidden, inner), residual.dtype, axis + 1))


class Mlp(FeedForward, frozen=True, tag="mlp"):
    def tensors(self, residual: Residual) -> Tensors:
        return self._projections(residual)

    def as_experts(self, num_experts: int, top_k: int, renormalize: bool = True) -> "Experts":
        """Experts that each have this shape."""
        shape = {name: getattr(self, name) for name in self.__struct_fields__}
        return Experts(**shape, num_experts=num_experts, top_k=top_k, renormalize=renormalize)


class Experts(FeedForward, frozen=True, kw_only=True, tag="experts"):
    num_experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    # The chosen scores are divided by their sum, and then multiplied by `scale`.
    renormalize: bool = True
    scale: float = 1.0
    # Added to the scores for choosing only.
    selection_bias: bool = False
    # Experts form groups, and only the best `top_groups` are chosen from. A group counts by the sum of its best
    # `group_scores`.
    groups: int = 1
    top_groups: int = 1
    group_scores: Literal[1, 2] = 2
    # Every token goes through this too. With `shared_gate`, its result is weighted by a sigmoid of the input.
    shared_expert: Mlp | None = None
    shared_gate: bool = False
    router_bias: bool = False
    # An expert computes down_proj(activation(min(gate, limit)) * (clamp(up, -limit, limit) + shift)).
    limit: float | None = None
    shift: float = 0.0
    # The routed experts read `latent_in_proj` of the input, and their sum goes through `latent_out_proj`.
    latent_size: int | None = None
    latent_in_proj: Matrix | None = None
    latent_out_proj: Matrix | None = None

    def tensors(self, residual: Residual) -> Tensors:
        yield "router.weight", TensorInfo((self.num_experts, residual.hidden_size), "float32")
        if self.router_bias:
            yield "router.bias", TensorInfo((self.num_experts,), "float32")
        if self.selection_bias:
            yield "router.selection_bias", TensorInfo((self.num_experts,), "float32")
        hidden, width = residual.hidden_size, self.latent_size or residual.hidden_size
        if self.latent_in_proj:
            yield from self.latent_in_proj.tensors("latent_in_proj", TensorInfo((width, hidden), residual.dtype))
        yield from self._projections(residual._replace(hidden_size=width), self.num_experts)
        if self.latent_out_proj:
            yield from self.latent_out_proj.tensors("latent_out_proj", TensorInfo((hidden, width), residual.dtype))
        if self.shared_expert:
            yield from ((f"shared_expert.{name}", info) for name, info in self.shared_expert.tensors(residual))
        if self.shared_gate:
            yield "shared_gate.weight", TensorInfo((1, residual.hidden_size), residual.dtype)

    def shard(self, ranks: int) -> "Experts":
        return replace(super().shard(ranks), shared_expert=self.shared_expert and self.shared_expert.shard(ranks))

    def sharding_complaints(self, ranks: int) -> list[str]:
        shared = self.shared_expert.sharding_complaints(ranks) if self.shared_expert else []
        return super().sharding_complaints(ranks) + shared

    def size_complaints(self) -> list[str]:
        own = out_of_range(num_experts=(self.num_experts, 1024), groups=(self.groups, 1024))
        own += [] if self.latent_size is None else out_of_range(moe_latent_size=(self.latent_size, 2**17))
        return super().size_complaints() + own + (self.shared_expert.size_complaints() if self.shared_expert else [])

    def complaints(self) -> list[str]:
        if len({part is None for part in (self.latent_size, self.latent_in_proj, self.latent_out_proj)}) > 1:
            return ["experts with a latent need its size and both of its projections"]
        # Each rank projects its own part of the sum, and would add the bias again.
        if self.latent_out_proj and self.latent_out_proj.bias:
            return ["the projections around the experts' latent cannot have a bias"]
        size, surplus = divmod(self.num_experts, self.groups)
        if surplus or not 1 <= self.top_groups <= self.groups or (self.groups > 1 and size < self.group_scores):
            return [f"{self.num_experts} experts do not form {self.groups} groups, of which {self.top_groups} count"]
        fits = 1 <= self.top_k <= size * self.top_groups
        return [] if fits else [f"a token cannot choose {self.top_k} of {size * self.top_groups} experts"]


class NormedExperts(Experts, frozen=True, tag="normed_experts"):
    """shared_output_norm(shared_expert(shared_norm(x))) + routed_output_norm(experts(routed_norm(x)))

    The router reads router_norm(x), and each chosen score is multiplied by its expert's entry in `router.gains`.
    """

    reads_residual: ClassVar[bool] = True
    norms: ClassVar[tuple[str, ...]] = ("router", "routed", "routed_output", "shared", "shared_output")

    def tensors(self, residual: Residual) -> Tensors:
        yield from ((f"{name}_norm.weight", TensorInfo((residual.hidden_size,), residual.dtype)) for name in self.norms)
        yield "router.gains", TensorInfo((self.num_experts,), "float32")
        yield from super().tensors(residual)


def mlp(intermediate_size: int, activation: Activation, *, gated: bool = False, bias: bool = False) -> Mlp:
    block = Mlp(intermediate_size=intermediate_size, activation=activation, gate_proj=Matrix() if gated else None)
    return block.with_matrices(bias=bias)

"""Layers that transformers' own modules compute, with our attention and products put in.

A `path` is a module's or a parameter's name in the library's model; within a layer, it starts from that layer.
"""

from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from model_formats.spec.base import Residual, Strict, TensorInfo, Tensors, out_of_range
from model_formats.spec.block import Block
from model_formats.spec.rope import LongRopeScaling
from model_formats.spec.weight_formats import Matrix
from service_core.options.build import Dtype

# As in transformers' plans. The last two take and give whole rows, and the ranks share only the product.
Style = Literal["colwise", "rowwise", "colwise_gather_output", "rowwise_split_input"]
_LORA_NAMES = {
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    "self_attn.o_proj": "attn_dense",
    "mlp.gate_proj": "mlp_h_to_4h",
    "mlp.up_proj": "mlp_gate",
    "mlp.down_proj": "mlp_4h_to_h",
}


class Parameter(Strict, frozen=True, kw_only=True):
    """One that stays with its module, whole on every rank."""

    path: str
    shape: tuple[int, ...]
    float32: bool = False

    @property
    def name(self) -> str:
        return self.path if self.path.endswith((".weight", ".bias")) else f"{self.path}.weight"

    def info(self, dtype: Dtype) -> TensorInfo:
        return TensorInfo(self.shape or (1,), "float32" if self.float32 else dtype)


class Projection(Strict, frozen=True, kw_only=True):
    """A linear map; or with `experts`, the `gate_proj`, `up_proj` or `down_proj` of a module of experts."""

    path: str
    outputs: int
    inputs: int
    experts: int | None = None
    matrix: Matrix = Matrix()
    style: Style | None = None
    # It is called right after the one before, on the same input.
    joined: bool = False

    @property
    def by_inputs(self) -> bool:
        return self.style in ("rowwise", "rowwise_split_input")

    @property
    def cut_size(self) -> int:
        return self.inputs if self.by_inputs else self.outputs

    def info(self, dtype: Dtype) -> TensorInfo:
        experts = (self.experts,) if self.experts else ()
        axis = len(experts) + self.by_inputs if self.style else None
        return TensorInfo((*experts, self.outputs, self.inputs), dtype, axis)

    def shard(self, ranks: int) -> "Projection":
        size = self.cut_size // ranks if self.style else self.cut_size
        return replace(self, inputs=size) if self.by_inputs else replace(self, outputs=size)


class AttentionCall(Strict, frozen=True, kw_only=True):
    """One call of the attention function. A module that makes several has an entry for each, in order."""

    path: str
    num_heads: int
    num_kv_heads: int
    key_size: int
    value_size: int
    scale: float
    soft_cap: float | None = None
    # Takes the call's `s_aux` as `Attention.null_logits`.
    null_logits: bool = False
    window: int | None = None
    # A query sees only the keys of its own run of this many positions.
    chunk: int | None = None
    # Each rank has some of the heads.
    split: bool = False

    def shard(self, ranks: int) -> "AttentionCall":
        parts = ranks if self.split else 1
        return replace(self, num_heads=self.num_heads // parts, num_kv_heads=self.num_kv_heads // parts)


class HfLayer(Block, frozen=True, kw_only=True, tag="hf_layer"):
    """A whole layer. Its tensors are named by their paths, and the scale of call i is `attention_<i>.kv_scale`."""

    name: ClassVar[str] = "module"
    reads_residual: ClassVar[bool] = True

    path: str
    calls: tuple[AttentionCall, ...] = ()
    projections: tuple[Projection, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    # The most experts that a token goes through.
    top_k: int = 1
    # The path of its module of experts, if adapters for it have the usual form.
    adaptable_experts: str = ""
    kv_cache: Literal["fp8"] | None = None

    @property
    def matrices(self) -> dict[str, Matrix]:
        return {projection.path: projection.matrix for projection in self.projections}

    def with_matrices(self, *names: str, **changes: Any) -> "HfLayer":
        def changed(one: Projection) -> Projection:
            return replace(one, matrix=replace(one.matrix, **changes)) if one.path in names or not names else one

        return replace(self, projections=tuple(map(changed, self.projections)))

    @property
    def products(self) -> dict[str, list[Projection]]:
        """The projections that run as one product, by the path of the first."""
        runs: list[list[Projection]] = []
        for projection in self.projections:
            if not projection.joined:
                runs.append([])
            runs[-1].append(projection)
        return {run[0].path: run for run in runs}

    @property
    def lora_modules(self) -> dict[str, str]:
        """By path: the usual name of a module that has one, and otherwise its path with underscores."""
        names = _LORA_NAMES if "mlp.gate_proj" in self.matrices else {**_LORA_NAMES, "mlp.up_proj": "mlp_h_to_4h"}
        paths = (projection.path for projection in self.projections if not projection.experts)
        modules = {path: names.get(path, path.replace(".", "_")) for path in paths}
        if experts := self.adaptable_experts:
            inputs = [path for name in ("gate_proj", "up_proj") if (path := f"{experts}.{name}") in self.matrices]
            modules |= dict(zip(inputs, ("moe_h_to_4h", "moe_gate"), strict=False))
            modules[f"{experts}.down_proj"] = "moe_4h_to_h"
        return modules

    @property
    def inner_width(self) -> int:
        """The most values that one product gives for a token."""
        return max((one.outputs * (self.top_k if one.experts else 1) for one in self.projections), default=0)

    def tensors(self, residual: Residual) -> Tensors:
        yield from ((parameter.name, parameter.info(residual.dtype)) for parameter in self.parameters)
        for projection in self.projections:
            yield from projection.matrix.tensors(projection.path, projection.info(residual.dtype))
        for index in range(len(self.calls) if self.kv_cache else 0):
            yield f"attention_{index}.kv_scale", TensorInfo((1,), "float32")

    def shard(self, ranks: int) -> "HfLayer":
        calls = tuple(call.shard(ranks) for call in self.calls)
        return replace(self, calls=calls, projections=tuple(one.shard(ranks) for one in self.projections))

    def sharding_complaints(self, ranks: int) -> list[str]:
        heads = [(call.num_kv_heads, "key-value heads") for call in self.calls if call.split]
        units = [(one.cut_size, f"units of {one.path}") for one in self.projections if one.style]
        return [f"tp={ranks} does not divide the {size} {what}" for size, what in heads + units if size % ranks]

    def size_complaints(self) -> list[str]:
        sizes = (max(call.key_size, call.value_size) for call in self.calls)
        return [complaint for size in sizes for complaint in out_of_range(head_size=(size, 1024))]


class HfModel(Strict, frozen=True, kw_only=True):
    """What lies around the layers. The stack's embedding and head are the model's, and it has no norms of its own."""

    # The text of its config.json, less what names code or files.
    config: str
    # The module that takes tokens to hidden states, and those that hold the embedding and the head.
    body: str
    embedding: str
    head: str
    # Stored as `module.<name>`.
    parameters: tuple[Parameter, ...] = ()
    long_rope: LongRopeScaling | None = None
    # Why it runs on one rank alone, and why it takes no prompt tables. Empty where it does.
    why_unsplit: str = ""
    why_no_tables: str = ""

    def tensors(self, dtype: Dtype) -> Tensors:
        return ((f"{HfLayer.name}.{parameter.name}", parameter.info(dtype)) for parameter in self.parameters)

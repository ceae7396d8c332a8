"""The linear maps that a LoRA adapter can change, under TensorRT-LLM's module names where it has any."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from model_formats.spec.block import Block
from model_formats.spec.feed_forward import Experts
from model_formats.spec.stack import Layer, ModelSpec, Stack, StackSpec
from model_formats.spec.tensors import layer_tensors
from model_formats.spec.weight_formats import Float
from model_formats.trtllm.tensor_names import with_matrix_names
from service_core.errors import refuse_all

# Each module's matrix, as TensorRT-LLM names it. Modules that read the same input are neighbours.
MODULES = {
    "attn_q": "attention.q",
    "attn_k": "attention.k",
    "attn_v": "attention.v",
    "attn_gate": "attention.output_gate",
    **{f"attn_{name}": f"attention.{name}_proj" for name in ("q_a", "q_b", "kv_a", "kv_b")},
    "attn_dense": "attention.dense",
    "cross_attn_q": "cross_attention.q",
    "cross_attn_k": "cross_attention.k",
    "cross_attn_v": "cross_attention.v",
    "cross_attn_dense": "cross_attention.dense",
    **{f"recurrent_{letter}": f"recurrent.{letter}" for letter in "vqk"},
    **{f"recurrent_{letter}": f"recurrent.{letter}_proj" for letter in "zab"},
    "recurrent_dense": "recurrent.dense",
    "mlp_h_to_4h": "mlp.fc",
    "mlp_gate": "mlp.gate",
    "mlp_4h_to_h": "mlp.proj",
    "mlp_router": "mlp.shared_gate",
    "moe_router": "mlp.router",
    "moe_latent_in": "mlp.latent_in_proj",
    "moe_latent_out": "mlp.latent_out_proj",
    "moe_h_to_4h": "moe.fc",
    "moe_gate": "moe.gate",
    "moe_4h_to_h": "moe.proj",
}
# Each expert has a matrix of its own.
ROUTED = ("moe_h_to_4h", "moe_gate", "moe_4h_to_h")
# These make a slot many times larger, so a build has them only by name or by `ALL`.
MOE_MODULES = (*ROUTED, "moe_router", "mlp_router", "moe_latent_in", "moe_latent_out")
ALL = "all"
# Adapters of fused modules are stored as their parts, so these names only stand for those parts.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "cross_attn_qkv": ("cross_attn_q", "cross_attn_k", "cross_attn_v"),
    "mlp_gate_up": ("mlp_h_to_4h", "mlp_gate"),
}
# What an adapter does to a classifier's own maps: see `pooler_maps.py`. These take no room in a slot.
POOLER, POOLER_LORA = "pooler", "pooler_lora"


class ModuleKey(NamedTuple):
    """One linear map. A decoder-only model's stack is "decoder"."""

    stack: Stack
    layer: int
    module: str

    def __str__(self) -> str:
        return f"{self.stack}.{self.layer}.{self.module}"


class Target(NamedTuple):
    # Its name in the stack's checkpoint, without `.weight`.
    tensor: str
    outputs: int
    inputs: int


def stacks(spec: ModelSpec) -> dict[Stack, StackSpec]:
    if spec.encoder:
        return {"encoder": spec.encoder, "decoder": spec.decoder}
    return {"decoder": spec.decoder}


@lru_cache(64)
def lora_targets(spec: ModelSpec) -> Mapping[ModuleKey, Target]:
    """Every module that an adapter can change, layer by layer."""
    return {
        ModuleKey(name, index, module): target._replace(tensor=f"layers.{index}.{target.tensor}")
        for name, stack in stacks(spec).items()
        for index, layer in enumerate(stack.layers)
        for module, target in _layer_targets(stack, layer).items()
    }


def expert_axis(spec: ModelSpec, key: ModuleKey) -> tuple[int, ...]:
    """The number of experts, for one of `lora_targets` that has them."""
    if key.module not in ROUTED:
        return ()
    layer = stacks(spec)[key.stack].layers[key.layer]
    if layer.module:
        return (max(one.experts or 0 for one in layer.module.projections),)
    return (layer.feed_forward.num_experts,) if isinstance(layer.feed_forward, Experts) else ()


def in_floats(block: Block) -> Block:
    """Adapters go by a matrix's own shape, and not by how its values are packed."""
    return block.with_matrices(format=Float())


def _layer_targets(stack: StackSpec, layer: Layer) -> dict[str, Target]:
    """A shared expert stands for the layer's MLP."""
    if own := layer.module:
        sizes = {one.path: (one.outputs, one.inputs) for one in own.projections}
        return {module: Target(f"{own.name}.{path}", *sizes[path]) for path, module in own.lora_modules.items()}
    matrices = {}
    for name, info in layer_tensors(stack, layer.map(Block, in_floats)).items():
        if len(info.shape) > 1:
            known = with_matrix_names(layer, name).replace(".shared_expert.", ".")
            known = known.replace("mlp.", "moe.") if len(info.shape) == 3 else known
            matrices[known] = Target(name.removesuffix(".weight"), *info.shape[-2:])
    return {module: target for module, name in MODULES.items() if (target := matrices.get(f"{name}.weight"))}


def in_order(modules: Collection[str]) -> list[str]:
    """Modules of transformers that have no usual name come last."""
    return [*(module for module in MODULES if module in modules), *sorted(set(modules) - MODULES.keys())]


def resolve_targets(spec: ModelSpec, requested: Sequence[str] = ()) -> tuple[str, ...]:
    """A build's `lora_targets` as single modules in a fixed order; by default, all but `MOE_MODULES`."""
    present = {key.module for key in lora_targets(spec)}
    available = in_order(present)
    complaints = [
        f"this model has no module {name!r}; it has {', '.join(available)}"
        for name in requested
        if name != ALL and not present.issuperset(FUSED.get(name, (name,)))
    ]
    refuse_all("UNKNOWN_LORA_TARGET", "lora_targets", complaints)
    wanted = {module for name in requested for module in FUSED.get(name, (name,))} or present.difference(MOE_MODULES)
    return tuple(module for module in available if module in wanted or ALL in wanted)

"""The linear maps that a LoRA adapter can change, under TensorRT-LLM's module names where it has any."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from model_formats.spec.stack import Layer, ModelSpec, Stack, StackSpec
from model_formats.spec.tensors import layer_tensors
from model_formats.trtllm.tensor_names import with_matrix_names
from service_core.errors import refuse_all

# Each module's matrix, as TensorRT-LLM names it. Modules that read the same input are neighbours.
MODULES = {
    "attn_q": "attention.q",
    "attn_k": "attention.k",
    "attn_v": "attention.v",
    "attn_gate": "attention.output_gate",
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
}
# Adapters of fused modules are stored as their parts, so these names only stand for those parts.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "cross_attn_qkv": ("cross_attn_q", "cross_attn_k", "cross_attn_v"),
    "mlp_gate_up": ("mlp_h_to_4h", "mlp_gate"),
}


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


def _layer_targets(stack: StackSpec, layer: Layer) -> dict[str, Target]:
    """A shared expert stands for the layer's MLP. Routed experts take no adapters."""
    matrices = {
        with_matrix_names(layer, name).replace(".shared_expert.", "."): Target(
            name.removesuffix(".weight"), *info.shape
        )
        for name, info in layer_tensors(stack, layer).items()
        if len(info.shape) == 2
    }
    return {module: target for module, name in MODULES.items() if (target := matrices.get(f"{name}.weight"))}


def resolve_targets(spec: ModelSpec, requested: Sequence[str] = ()) -> tuple[str, ...]:
    """A build's `lora_targets` as single modules in a fixed order; all that the model has, by default."""
    present = {key.module for key in lora_targets(spec)}
    available = [module for module in MODULES if module in present]
    complaints = [
        f"this model has no module {name!r}; it has {', '.join(available)}"
        for name in requested
        if not present.issuperset(FUSED.get(name, (name,)))
    ]
    refuse_all("UNKNOWN_LORA_TARGET", "lora_targets", complaints)
    wanted = {module for name in requested for module in FUSED.get(name, (name,))} or present
    return tuple(module for module in available if module in wanted)

"""The linear maps that a LoRA adapter can change, under TensorRT-LLM's module names."""

from collections.abc import Sequence
from typing import NamedTuple

from model_formats.spec.stack import ModelSpec, Stack, StackSpec
from model_formats.spec.tensors import stack_tensors
from service_core.errors import refuse_all

# Each module's tensor within a layer of the checkpoint. Modules that read the same input are neighbours.
TENSORS = {
    "attn_q": "attention.q",
    "attn_k": "attention.k",
    "attn_v": "attention.v",
    "attn_dense": "attention.dense",
    "cross_attn_q": "cross_attention.q",
    "cross_attn_k": "cross_attention.k",
    "cross_attn_v": "cross_attention.v",
    "cross_attn_dense": "cross_attention.dense",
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

    @property
    def tensor(self) -> str:
        """Its name in the stack's checkpoint, without `.weight`."""
        return f"layers.{self.layer}.{TENSORS[self.module]}"


class Widths(NamedTuple):
    outputs: int
    inputs: int


def stacks(spec: ModelSpec) -> dict[Stack, StackSpec]:
    if spec.encoder:
        return {"encoder": spec.encoder, "decoder": spec.decoder}
    return {"decoder": spec.decoder}


def module_widths(spec: StackSpec) -> dict[str, Widths]:
    """The modules that every layer of the stack has. Experts take no adapters."""
    tensors = stack_tensors(spec)
    found = {module: tensors.get(f"layers.0.{name}.weight") for module, name in TENSORS.items()}
    return {module: Widths(*info.shape) for module, info in found.items() if info and len(info.shape) == 2}


def resolve_targets(spec: ModelSpec, requested: Sequence[str] = ()) -> tuple[str, ...]:
    """A build's `lora_targets` as single modules in a fixed order; all that the model has, by default."""
    present = {module for stack in stacks(spec).values() for module in module_widths(stack)}
    available = [module for module in TENSORS if module in present]
    complaints = [
        f"this model has no module {name!r}; it has {', '.join(available)}"
        for name in requested
        if not present.issuperset(FUSED.get(name, (name,)))
    ]
    refuse_all("UNKNOWN_LORA_TARGET", "lora_targets", complaints)
    wanted = {module for name in requested for module in FUSED.get(name, (name,))} or present
    return tuple(module for module in available if module in wanted)

"""LoRA adapters on the device: which adapter is in which slot, and what a batch's tokens add."""

from model_executors.native.adapters.slots import LoraSlots

__all__ = ["LoraSlots"]

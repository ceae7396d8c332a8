"""What training tools leave in the names and tensors of a model or an adapter."""

import re
from collections.abc import Mapping
from typing import TypeVar

from service_core.errors import InvalidArgument

T = TypeVar("T")

# torch.compile, FSDP and activation checkpointing can wrap any submodule.
_INNER = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# DDP and DeepSpeed, Lightning, TRL's model with a value head, and PEFT wrap the whole.
_OUTER = re.compile(r"(?:(?:module|_forward_module|pretrained_model|base_model\.model)\.)*")
_VALUE_HEAD = re.compile(r"(v_head|value_head)\.")


def without_wrappers(tensors: Mapping[str, T], reason: str = "FILE_MALFORMED") -> dict[str, T]:
    """The tensors under the names that the bare model gives them. `reason` is that of an error."""
    bare: dict[str, T] = {}
    for key, tensor in tensors.items():
        name = _OUTER.sub("", _INNER.sub("", key), count=1)
        if name in bare:
            raise InvalidArgument(reason, f"{name} is in the file twice, under two spellings.")
        bare[name] = tensor
    # A Lightning module keeps the whole model, its head included, as `model`.
    if all(name.startswith("model.") for name in bare) and any(map(_is_held, bare)):
        return {name.removeprefix("model."): tensor for name, tensor in bare.items()}
    return bare


def is_value_head(name: str) -> bool:
    """PPO's estimate of the reward, which generation never reads."""
    return _VALUE_HEAD.match(name) is not None


def _is_held(name: str) -> bool:
    return name.startswith(("model.model.", "model.transformer.", "model.gpt_neox.", "model.lm_head."))

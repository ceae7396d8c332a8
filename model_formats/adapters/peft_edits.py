"""A PEFT LoRA adapter as edits to the base model's tensors, which covers what cannot be served unmerged."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from model_formats.adapters import peft
from model_formats.adapters.fit import some
from model_formats.adapters.lora import LoraModule
from model_formats.adapters.peft_experts import Place, by_expert, check_count, is_one_expert, locate, unfused
from model_formats.adapters.peft_selection import TRAINED_TOKENS, Selection, is_head, is_table, read_selection
from model_formats.tensor_files import LazyTensor
from service_core.errors import InvalidArgument

# What PEFT's wrappers add to the name of the base model's own tensor, and to that of a trained copy.
_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_OWN_COPY = re.compile(r"\.modules_to_save(\.[\w-]+)?(?=\.)")

_Tensors = Mapping[str, LazyTensor | Tensor]


@dataclass(frozen=True)
class Edit:
    """`change` takes and gives float32, and also runs on meta tensors, to check shapes."""

    # The tensor's name in the transformers model.
    name: str
    change: Callable[[Tensor], Tensor]
    # PEFT makes it in place, so that the tables tied to this one change too.
    in_place: bool = False
    # For a tensor of all experts: the same change to one of them, given its number.
    of_expert: Callable[[int, Tensor], Tensor] | None = None

    def apply(self, tensor: Tensor) -> Tensor:
        return self.change(tensor.float())


def read_edits(path: Path, conv1d: bool, base_tensors: _Tensors | None = None) -> list[Edit]:
    """In the order in which to make them. `conv1d`: the layers' weights are `[inputs, outputs]`, as in GPT-2.

    The edits of routers and experts get the names and the layout of `base_tensors`.
    """
    base_tensors = base_tensors or {}
    stored = {place: name for name in base_tensors if (place := locate(name))}
    adapter = peft.read_lora(path, base_tensors)
    selection = read_selection(adapter.config)
    edits = [_whole_edit(name, tensor, selection) for name, tensor in adapter.others.items()]
    # PEFT loads in the model's order, so of tied tables the head's values stay.
    edits.sort(key=lambda edit: (not edit.in_place, is_head(edit.name)))
    routers = [base_tensors[name] for place, name in stored.items() if place.matrix == "router"]
    for module, lora in adapter.linears.items():
        if (place := locate(module)) and place.matrix == "router" and place in stored:
            edits.append(Edit(stored[place], partial(merged_weight, module, lora)))
        elif not (routers and is_one_expert(module)):
            edits.append(_low_rank_edit(module, lora, transposed=conv1d and module != "lm_head"))
    if routers:
        edits += _expert_edits(adapter, stored, base_tensors)
    elif adapter.stacks:
        raise _misfit(f"The model has no experts for {some(list(adapter.stacks))}")
    edits += [_low_rank_edit(module, lora, transposed=True) for module, lora in adapter.embeddings.items()]
    for module, shift in adapter.bias_shifts.items():
        edits.append(Edit(f"{module}.bias", partial(_shifted, module, shift)))
    if not edits:
        raise InvalidArgument("INVALID_ADAPTER", "The adapter holds no tensors.")
    return edits


def merged_weight(name: str, lora: LoraModule, weight: Tensor) -> Tensor:
    _check_shape(name, (len(lora.b), lora.a.shape[1]), weight)
    merged = torch.addmm(weight.float(), lora.b.to(weight.device).float(), lora.a.to(weight.device).float())
    if lora.magnitude is not None:
        merged *= (lora.magnitude.to(weight.device) / merged.norm(dim=1))[:, None]
    return merged


def _expert_edits(adapter: peft.PeftLora, stored: Mapping[Place, str], tensors: _Tensors) -> Iterator[Edit]:
    """Either of the adapter and the model may have its experts fused, or apart."""
    routers = {place.layer: tensors[name].shape for place, name in stored.items() if place.matrix == "router"}
    check_count(adapter, {layer: shape[0] for layer, shape in routers.items()})
    transposed = any(name.endswith(".experts.gate_up_proj_bias") for name in tensors)
    latents = (tensor.shape[0] for name, tensor in tensors.items() if name.endswith(".fc1_latent_proj.weight"))
    adapted = by_expert(adapter, next(latents, next(iter(routers.values()))[-1]), transposed)
    homeless = {(*place[:2], expert) for place, experts in adapted.items() for expert in experts}
    for place, name in stored.items():
        shape = tensors[name].shape
        matrices = unfused(place, shape[-1 if transposed else -2], transposed)
        parts = [(rows, adapted.get(Place(place.layer, matrix), {})) for matrix, rows in matrices.items()]
        experts = range(shape[0]) if place.expert is None else [place.expert]
        if any(expert in loras for _, loras in parts for expert in experts):
            homeless.difference_update(product([place.layer], matrices, experts))
            change = partial(_merged_expert, name, parts, transposed)
            if place.expert is None:
                yield Edit(name, partial(_each_expert, change), of_expert=change)
            else:
                yield Edit(name, partial(change, place.expert))
    if homeless:
        layer, matrix, expert = min(homeless)
        packed = any(name.endswith("_proj_blocks") for name in tensors)
        raise InvalidArgument(
            "UNUSED_TENSOR",
            f"merge_lora: the adapter changes {matrix} of expert {expert} in layer {layer}, which "
            + ('is in MXFP4. Serve it instead: build with lora_targets=["all"].' if packed else "the model lacks."),
        )


def _merged_expert(
    name: str, parts: list[tuple[slice, Mapping[int, LoraModule]]], transposed: bool, expert: int, weight: Tensor
) -> Tensor:
    merged = weight.clone()
    matrix = merged.T if transposed else merged
    for rows, loras in parts:
        if expert in loras:
            matrix[rows] = merged_weight(name, loras[expert], matrix[rows])
    return merged


def _each_expert(change: Callable[[int, Tensor], Tensor], weights: Tensor) -> Tensor:
    return torch.stack([change(expert, weight) for expert, weight in enumerate(weights)])


def _low_rank_edit(module: str, lora: LoraModule, transposed: bool) -> Edit:
    merge = partial(merged_weight, module, lora)
    return Edit(f"{module}.weight", (lambda weight: merge(weight.t()).t()) if transposed else merge)


def _whole_edit(name: str, tensor: LazyTensor, selection: Selection) -> Edit:
    if name.endswith(TRAINED_TOKENS):
        module = name.removesuffix(TRAINED_TOKENS)
        change = partial(_with_rows, name, _trained_tokens(module, selection), peft.read_finite(tensor, name))
        return Edit(f"{module}.weight", change, in_place=True)

    def replaced(base: Tensor) -> Tensor:
        # Only a vocabulary may have grown, which the converter checks.
        _check_shape(name, (*base.shape[:1], *tensor.shape[1:]), base)
        return base.new_empty(tensor.shape) if base.is_meta else peft.read_finite(tensor, name).to(base.device)

    # Only `modules_to_save` gives a table a copy of its own.
    shared = is_table(name) and name.endswith(".weight") and not (selection.saves(name) or _OWN_COPY.search(name))
    return Edit(_OWN_COPY.sub("", _WRAPPED.sub("", name)), replaced, in_place=shared or bool(_WRAPPED.search(name)))


def _trained_tokens(module: str, selection: Selection) -> list[int]:
    tokens = selection.trainable_token_indices
    if isinstance(tokens, dict):
        tokens = next((ids for tail, ids in tokens.items() if module.endswith(tail)), None)
    if not isinstance(tokens, list) or not all(isinstance(token, int) and token >= 0 for token in tokens):
        raise InvalidArgument("INVALID_ADAPTER", f"trainable_token_indices lists no token ids for {module}.")
    return tokens


def _with_rows(name: str, tokens: list[int], rows: Tensor, table: Tensor) -> Tensor:
    if rows.shape != (len(tokens), table.shape[1]) or max(tokens, default=0) >= len(table):
        raise _misfit(f"{name} is {list(rows.shape)} for the tokens {tokens[:8]} of a {list(table.shape)} table")
    return table.index_copy(0, torch.tensor(tokens, dtype=torch.long, device=table.device), rows.to(table.device))


def _shifted(module: str, shift: Tensor, bias: Tensor) -> Tensor:
    _check_shape(f"{module}.lora_B.bias", tuple(shift.shape), bias)
    return bias + shift.to(bias.device)


def _check_shape(name: str, shape: tuple[int, ...], base: Tensor) -> None:
    if shape != base.shape:
        raise _misfit(f"{name} has shape {list(shape)} where the model's is {list(base.shape)}")


def _misfit(problem: str) -> InvalidArgument:
    return InvalidArgument("ADAPTER_DOES_NOT_FIT", f"{problem}; was the adapter trained on another base model?")

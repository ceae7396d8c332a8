"""Merges a LoRA adapter into a source's weights, lazily, so that conversion still streams."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import starmap
from pathlib import Path

import torch
from torch import Tensor

from builder_service.sources.base import Source
from model_formats.adapters import peft
from model_formats.adapters.fit import some
from model_formats.adapters.lora import Lora, LoraModule
from model_formats.adapters.modules import ROUTED, lora_targets
from model_formats.adapters.peft_edits import Edit, merged_weight, read_edits
from model_formats.adapters.peft_experts import locate
from model_formats.adapters.peft_selection import TABLES, is_head
from model_formats.adapters.sources import find_adapter, import_lora
from model_formats.families.rules import Rule, Stack, Transform, rule_for
from model_formats.spec.stack import ModelSpec
from model_formats.spec.weight_formats import Fp8
from model_formats.tensor_files import LazyTensor
from service_core.errors import InvalidArgument

# A text model's place differs between a publisher's files, transformers' versions, and the classes that load it.
_ROOTS = ("model.language_model.", "language_model.model.", "backbone.", "model.", "language_model.", "text_model.")
# So does a tower's.
_AROUND_TOWER = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")
_TABLE = re.compile(rf"(.*\.)?({'|'.join(sorted(TABLES))})\.weight")

Stacks = dict[str, Stack]
Tensors = dict[str, LazyTensor]


def merge_lora(source: Source, adapter: Path) -> Source:
    adapter = find_adapter(adapter)
    stacks = {"decoder": source.decoder} | ({"encoder": source.encoder} if source.encoder else {})
    tensors = dict(source.tensors)
    if Fp8() in source.decoder.spec.weight_formats or source.format in ("trtllm", "random"):
        raise InvalidArgument(
            "INVALID_OPTIONS", "merge_lora needs an unquantized Hugging Face, NeMo or fairseq source."
        )
    if source.format != "hf":
        spec = ModelSpec(decoder=source.decoder.spec, encoder=source.encoder.spec if source.encoder else None)
        _merge_by_module(import_lora(adapter, spec), spec, stacks)
    elif peft.detect(adapter):
        conv1d = source.decoder.spec.architecture == "GPT2LMHeadModel"
        edits = read_edits(adapter, conv1d, base_tensors=source.tensors)
        # A model with a pooler has one table, and leaves out heads that an adapter may well have changed.
        pools = source.decoder.spec.pooler is not None
        plain = [edit for edit in edits if pools or not is_table_edit(edit)]
        if not source.write_tower:
            plain = [edit for edit in plain if not peft.VISION_TOWER.match(edit.name)]
        for name, edit in edit_targets(plain, tensors, () if pools or source.write_tower else source.ignored):
            if not (pools or edit.in_place):
                _refuse_tied(name, source.decoder)
            if edit.of_expert:
                _merge_by_expert(name, edit.of_expert, stacks, tensors)
            else:
                tensors[name] = _edited(tensors[name], edit)
        _merge_tables([] if pools else list(filter(is_table_edit, edits)), stacks, tensors)
    else:
        raise InvalidArgument("UNKNOWN_FORMAT", "For a Hugging Face source, merge_lora must be a PEFT folder.")
    # A table that was edited under a new name is still read, but no rule names it any more.
    ignored = (*source.ignored, *filter(_TABLE.fullmatch, source.tensors))
    return dataclasses.replace(
        source, decoder=stacks["decoder"], encoder=stacks.get("encoder"), tensors=tensors, ignored=ignored
    )


def is_table_edit(edit: Edit) -> bool:
    return _TABLE.fullmatch(edit.name) is not None


def edit_targets(edits: Sequence[Edit], names: Collection[str], ignored: Sequence[str] = ()) -> list[tuple[str, Edit]]:
    """Each edit with its tensor's name among `names`. Either may have been saved without the base model's prefix."""
    unprefixed = {name.partition(".")[2]: name for name in names}
    in_tower = {_AROUND_TOWER.sub("", name): name for name in names if peft.VISION_TOWER.match(name)}
    targets, homeless = [], []
    for edit in edits:
        rest = edit.name.partition(".")[2]
        # Under any other root, such as `mtp.`, layers of the same names are not the text model's.
        within = next((edit.name.removeprefix(root) for root in _ROOTS if edit.name.startswith(root)), edit.name)
        candidates = edit.name, rest, unprefixed.get(edit.name, ""), *(root + within for root in _ROOTS)
        name = next((name for name in candidates if name in names), in_tower.get(_AROUND_TOWER.sub("", edit.name)))
        if name is None or any(fnmatchcase(name, pattern) for pattern in ignored):
            homeless.append(edit.name)
        else:
            targets.append((name, edit))
    _refuse_homeless(homeless)
    return targets


def _refuse_tied(name: str, stack: Stack) -> None:
    """A table that is not known by its name is not untied, so its edit would reach the head too."""
    if stack.spec.tied_head and name in rule_for(stack.rules, "embedding.weight").names:
        raise InvalidArgument(
            "UNSUPPORTED_ADAPTER",
            f"merge_lora: the adapter changes {name} and not the head that is tied to it, which is not supported for "
            "this model.",
        )


def _edited(tensor: LazyTensor, edit: Edit) -> LazyTensor:
    return tensor.to(torch.float32).view(edit.change)


def _merge_by_expert(name: str, change: Callable[[int, Tensor], Tensor], stacks: Stacks, tensors: Tensors) -> None:
    """A fused tensor becomes one for each expert, since a layer's may not fit in memory."""
    fused, stack = tensors.pop(name), stacks["decoder"]
    if stack.spec.hf_model:
        # The library's rules take the tensor whole.
        tensors[name] = fused.to(torch.float32).view(lambda whole: torch.stack(list(starmap(change, enumerate(whole)))))
        return
    for expert in range(fused.shape[0]):
        tensors[f"{name}.{expert}"] = fused[expert].to(torch.float32).view(partial(change, expert))
    place, rules = locate(name), dict(stack.rules)
    assert place
    for matrix in ("gate_proj", "up_proj", "down_proj"):
        target = f"layers.{place.layer}.mlp.{matrix}.weight"
        if (rule := rule_for(rules, target)).names == (name,):
            rules[target] = Rule(f"{name}.{{e}}", partial(_as_only_expert, rule.transform))
    stacks["decoder"] = dataclasses.replace(stack, rules=rules)


def _as_only_expert(transform: Transform, weight: Tensor) -> Tensor:
    return transform(weight[None])[0]


def _merge_tables(edits: Sequence[Edit], stacks: Stacks, tensors: Tensors) -> None:
    """Each table gets a tensor of its own, since an edit to one unties it from the others."""
    if not edits:
        return
    places = [*((side, "embedding") for side in stacks), ("decoder", "head")]
    rules = {(side, table): rule_for(stacks[side].rules, f"{table}.weight") for side, table in places}
    tables = {place: tensors[rule.names[0]] for place, rule in rules.items()}
    tied, untied = stacks["decoder"].spec.tied_head, False
    for edit in edits:
        reached = _reached(edit, places, tied)
        untied |= (("decoder", "head") in reached) != (("decoder", "embedding") in reached)
        tables |= {place: _edited(tables[place], edit) for place in reached}
    if all(edit.name.endswith("shared.weight") and not edit.in_place for edit in edits):
        _refuse_homeless([edit.name for edit in edits])
    sizes = {table.shape[0] for table in tables.values()}
    if len(sizes) > 1:
        raise InvalidArgument(
            "ADAPTER_DOES_NOT_FIT", f"With the adapter, the embedding and the head have {sorted(sizes)} tokens."
        )
    for (side, table), rule in rules.items():
        name, stack = f"merged.{side}.{table}", stacks[side]
        tensors[name] = tables[side, table]
        stack = stack.with_spec(vocab_size=max(sizes), tied_head=stack.spec.tied_head and not untied)
        renamed = Rule((name, *rule.names[1:]), rule.transform)
        stacks[side] = dataclasses.replace(stack, rules={**stack.rules, f"{table}.weight": renamed})


def _reached(edit: Edit, places: list[tuple[str, str]], tied: bool) -> list[tuple[str, str]]:
    head = is_head(edit.name)
    if edit.in_place:
        return [place for place in places if tied or head == (place[1] == "head")]
    if edit.name.endswith("shared.weight"):
        return []
    side = "encoder" if "encoder." in edit.name else "decoder"
    place = side, "head" if head else "embedding"
    _refuse_homeless([] if place in places else [edit.name])
    return [place]


def _merge_by_module(lora: Lora, spec: ModelSpec, stacks: Stacks) -> None:
    targets = lora_targets(spec)
    _refuse_homeless([str(key) for key in lora if key not in targets])
    if routed := [str(key) for key, module in lora.items() if key.module in ROUTED or module.a.ndim > 2]:
        raise InvalidArgument("UNSUPPORTED_ADAPTER", f"merge_lora takes {some(routed)} only for a Hugging Face source.")
    for key, module in lora.items():
        stack, name = stacks[key.stack], f"{targets[key].tensor}.weight"
        rule = rule_for(stack.rules, name)
        merging = Rule(rule.names, partial(_merged, str(key), module, rule.transform))
        stacks[key.stack] = dataclasses.replace(stack, rules={**stack.rules, name: merging})


def _merged(name: str, module: LoraModule, transform: Transform, *sources: Tensor) -> Tensor:
    return merged_weight(name, module, transform(*sources))


def _refuse_homeless(names: Sequence[str]) -> None:
    if names:
        raise InvalidArgument(
            "UNUSED_TENSOR", f"merge_lora: the adapter changes {some(names)}, which the built model does not have."
        )

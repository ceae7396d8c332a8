"""Where a checkpoint keeps each of a model's tensors. The library renames some as it loads, and joins others."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from model_formats.families.rules import Rule

# Buffers that earlier releases of the library saved.
_STALE = r"rotary_emb\.inv_freq|(^|\.)position_ids$"


class StoredNames:
    def __init__(self, model: Any, stored: Collection[str]) -> None:
        # Version 4 has neither.
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

        self._tied: dict[str, str] = dict(model.all_tied_weights_keys)
        self._rules: dict[str, Rule] = {}
        own, transforms = model.state_dict(), get_model_conversion_mapping(model)
        renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        converters = [one for one in transforms if isinstance(one, WeightConverter)]
        joined: dict[str, dict[str, str]] = defaultdict(dict)
        # The names that the model has no place for.
        self.foreign: list[str] = []
        for name in sorted(stored, key=dot_natural_key):
            path, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
            if path not in own and name in own:
                path, pattern = name, None
            if path not in own:
                self.foreign.append(name)
            elif pattern is None:
                self._rules[path] = Rule(name)
            else:
                joined[path][name] = pattern
        for path, patterns in joined.items():
            converter = next(one for one in converters if next(iter(patterns.values())) in one.source_patterns)
            first = next(target for target in converter.target_patterns if target in path)
            for target in (path.replace(first, other) for other in converter.target_patterns):
                convert = partial(_converted, model, converter, path, target, patterns)
                self._rules[target] = Rule(tuple(patterns), convert)
        harmless = re.compile("|".join([_STALE, *(model._keys_to_ignore_on_load_unexpected or ())]))
        self.harmless = list(filter(harmless.search, self.foreign))

    def rule(self, path: str) -> Rule:
        """Of tied tensors a file may keep any one. One that it lacks is looked for under the model's name."""
        source = self._tied.get(path, path)
        kin = [path, source, *(other for other, its in self._tied.items() if its == source)]
        return next((self._rules[one] for one in kin if one in self._rules), Rule(source))

    def apart(self, experts: str, tensor: str) -> Rule | None:
        """Quantizers save each expert's tensors apart, also where the library has no rule that fuses them again."""
        first = f"{experts}.0.{tensor}"
        name = next((name for name in self.foreign if f".{name}".endswith(f".{first}")), None)
        return Rule(f"{name.removesuffix(first)}{experts}.{{e}}.{tensor}") if name else None


def by_expert(rule: Rule) -> Rule:
    """The same rule with `{e}`, if all it does is stack one stored matrix for each expert.

    Experts are then converted one at a time, and quantized ones stay packed.
    """
    probes = torch.arange(24.0 * len(rule.names)).view(-1, 4, 6)
    try:
        result = rule.transform(*probes)
        picked = (result[:, 0, 0] // 24).long()
        stacks = torch.equal(result, probes[picked])
    except (IndexError, RuntimeError, ValueError):
        return rule
    names = [rule.names[index] for index in picked]
    pattern = "{e}.".join(names[0].rsplit("0.", 1))
    same = names == [pattern.replace("{e}", str(expert)) for expert in range(len(names))]
    return Rule(pattern) if stacks and same and len(names) > 1 else rule


def _converted(model: Any, converter: Any, first: str, path: str, patterns: dict[str, str], *tensors: Tensor) -> Tensor:
    converter = copy.deepcopy(converter)
    for (name, pattern), tensor in zip(patterns.items(), tensors, strict=True):
        converter.add_tensor(first, name, pattern, partial(Tensor.detach, tensor))
    result = converter.convert(first, model=model, config=model.config)[path]
    return result[0] if isinstance(result, list) else result  # type: ignore[no-any-return]

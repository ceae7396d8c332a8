"""Apply a family's rules to a source's tensors, lazily, and account for every tensor on both sides."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

import torch

from model_formats.adapters.fit import some
from model_formats.families.rules import Rule, Rules, Stack, rule_for
from model_formats.spec.base import TensorInfo
from model_formats.spec.tensors import stack_tensors
from model_formats.tensor_files import LazyTensor

# Gives the values that a served model has now, by a tensor's name in its stack.
Present = Callable[[str], LazyTensor]


class Binder:
    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self._tensors = tensors
        self._used: set[str] = set()
        self._missing: dict[str, None] = {}
        self._misfits: dict[str, str] = {}

    def bind(self, stack: Stack) -> dict[str, LazyTensor]:
        """The stack's tensors, in the source's precision. They are complete only if there are no complaints."""
        bound = {}
        for name, info in stack_tensors(stack.spec).items():
            rule = rule_for(stack.rules, name)
            per_expert = any("{e}" in source for source in rule.names)
            tensor = self._experts(rule, info, {}) if per_expert else self._apply(rule, info)
            if tensor is not None:
                bound[name] = tensor
        return bound

    def bind_given(self, rules: Rules, infos: Mapping[str, TensorInfo], present: Present) -> dict[str, LazyTensor]:
        """Only the tensors that have a source here. Experts that have none come from `present`."""
        bound = {}
        for name, info in infos.items():
            try:
                rule = rule_for(rules, name)
            except KeyError:
                continue  # These names have no word for it.
            if not any("{e}" in source for source in rule.names):
                tensor = self._apply(rule, info) if self._has_some(rule) else None
            else:
                absent = {expert for expert in range(info.shape[0]) if not self._has_some(_for_expert(rule, expert))}
                kept = {expert: present(name)[expert] for expert in absent if len(absent) < info.shape[0]}
                tensor = self._experts(rule, info, kept) if len(absent) < info.shape[0] else None
            if tensor is not None:
                bound[name] = tensor
        return bound

    @property
    def unused(self) -> list[str]:
        return [name for name in self._tensors if name not in self._used]

    def complaints(self, ignored: Sequence[str]) -> dict[str, list[str]]:
        """By reason."""
        # Whole names are looked up first: a GPTQ model has a spare bias for each matrix of thousands of experts.
        whole = {name for name in ignored if name in self._tensors}
        patterns = [pattern for pattern in ignored if pattern not in whole]
        unmatched = (name for name in self.unused if name not in whole)
        unused = [name for name in unmatched if not any(fnmatchcase(name, pattern) for pattern in patterns)]
        found = {
            "MISSING_TENSOR": ("tensors are missing", list(self._missing)),
            "WRONG_SHAPE": ("tensors do not fit the config", list(self._misfits.values())),
            "UNKNOWN_TENSOR": ("tensors have no place in this architecture, and would be lost", unused),
        }
        return {reason: [f"{what}: {some(names)}"] for reason, (what, names) in found.items() if names}

    def _has_some(self, rule: Rule) -> bool:
        return any(name in self._tensors for name in rule.names)

    def _experts(self, rule: Rule, info: TensorInfo, kept: Mapping[int, LazyTensor]) -> LazyTensor | None:
        one = info._replace(shape=info.shape[1:])
        found = [kept.get(expert) or self._apply(_for_expert(rule, expert), one) for expert in range(info.shape[0])]
        experts = [tensor for tensor in found if tensor is not None]
        if len(experts) < len(found):
            return None
        return LazyTensor.stacked(info.shape, experts[0].dtype, lambda: (expert.read() for expert in experts))

    def _apply(self, rule: Rule, info: TensorInfo) -> LazyTensor | None:
        self._used.update(rule.names)
        if missing := [name for name in rule.names if name not in self._tensors]:
            self._missing |= dict.fromkeys(missing)
            return None
        sources = [self._tensors[name] for name in rule.names]
        result = _dry_run(rule, sources)
        if result is None or result.shape != info.shape:
            problem = f"of shape {list(sources[0].shape)} does not give {list(info.shape)}"
        elif not _can_cast(result.dtype, info.dtype):
            problem = f"of type {result.dtype} cannot become {info.dtype}"
        else:
            return LazyTensor(info.shape, result.dtype, lambda: rule.transform(*(source.read() for source in sources)))
        self._misfits[rule.names[0]] = f"{rule.names[0]} {problem}"
        return None


def _for_expert(rule: Rule, expert: int) -> Rule:
    return rule.renamed(lambda source: source.replace("{e}", str(expert)))


def _dry_run(rule: Rule, sources: list[LazyTensor]) -> torch.Tensor | None:
    try:
        return rule.transform(*(torch.empty(source.shape, dtype=source.dtype, device="meta") for source in sources))
    except (RuntimeError, IndexError, ValueError):
        return None


def _can_cast(dtype: torch.dtype, target: str) -> bool:
    """A cast alone cannot quantize, nor undo it."""
    if 1 in (dtype.itemsize, getattr(torch, target).itemsize) or target == "int32":
        return bool(dtype == getattr(torch, target))
    return dtype.is_floating_point

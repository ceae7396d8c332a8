"""`int4-gptq`: each layer is rounded for the inputs that the rounded layers before it give."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from builder_service.calibrate.gptq import Factors, Hessian, Rounded, round_matrix
from builder_service.sources.quantized.matrix import QuantizedMatrix, paired
from model_executors.native.devices import pick_device
from model_executors.native.model.layerwise import Layerwise
from model_formats.checkpoint.reader import open_stack
from model_formats.conversion.rounding import non_finite
from model_formats.generation_defaults import read_defaults
from model_formats.spec.stack import ModelSpec, StackSpec
from model_formats.spec.tensors import stack_tensors
from model_formats.spec.weight_formats import INT4_GPTQ
from model_formats.tensor_files import LazyTensor, open_tensors
from service_core.progress import Progress, Tally

_GROUP = INT4_GPTQ.group or 0
# Rows are rounded together, those of all experts too, up to this size.
_VALUES_AT_ONCE = 2**28
_PARTS = ("weight", "weight_scales", "weight_zeros")


@torch.inference_mode()
def round_layers(
    checkpoint: Path,
    spec: ModelSpec,
    targets: Mapping[str, StackSpec],
    prompts: list[list[int]],
    scratch: Path,
    progress: Progress,
) -> dict[str, dict[str, LazyTensor]]:
    """By stack, the tensors of the matrices that `targets` have packed. They lie in files under `scratch`."""
    device, tally = torch.device(pick_device().device), Tally(sum(s.num_layers for s in spec.stacks.values()), progress)
    sources: list[Tensor] = []
    found: dict[str, dict[str, LazyTensor]] = {}
    for key, stack in spec.stacks.items():
        if sources:
            # With no answers at hand, the decoder repeats its source.
            start, most = read_defaults(checkpoint.parent).decoder_start_id or 0, stack.max_positions - 1
            prompts = [[start, *(token % stack.vocab_size for token in ids[:most])] for ids in prompts]
        stored, run = open_stack(checkpoint / key), Layerwise(checkpoint / key, stack, device, prompts, sources)
        packed = [name.removesuffix(".weight_zeros") for name in stack_tensors(targets[key]) if name.endswith("_zeros")]
        found[key] = {}
        for index in range(stack.num_layers):
            inputs = _Inputs({name: stored[f"{name}.weight"] for name in packed})
            run.observe(index, inputs.see)
            save_file(dict(inputs.rounded()), file := scratch / f"{key}{index}.safetensors")
            found[key] |= (tensors := open_tensors(file))
            names = (name for name in tensors if name.endswith(".weight"))
            run.advance(index, {name: partial(_expanded, tensors, name) for name in names})
            tally.advance(1)
        sources = [] if stack.causal else run.results()
    torch.cuda.empty_cache()
    return found


class _Inputs:
    """What the matrices of one layer were given."""

    def __init__(self, weights: dict[str, LazyTensor]) -> None:
        self._weights = weights
        # Experts read the same tokens, and all of those say more than the few that chose one.
        self._hessians: dict[tuple[str, ...], Hessian] = {}
        # But each has inner values of its own, which take less room than a Hessian for each.
        self._pairs: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def see(self, matrices: Sequence[str], x: Tensor, experts: Tensor | None) -> None:
        if not (names := tuple(name for name in matrices if name in self._weights)):
            return
        if experts is not None and self._weights[names[0]].ndim > 2 and names[0].endswith(".down_proj"):
            self._pairs[names[0]].append((x.clone(), experts.flatten()))
        else:
            if names not in self._hessians:
                self._hessians[names] = Hessian(x.shape[1], x.device)
            self._hessians[names].add(x)

    def rounded(self) -> Iterator[tuple[str, Tensor]]:
        for names, hessian in self._hessians.items():
            factors = _factored(names[0], hessian)
            for name in names:
                rows = self._weights[name].read().flatten(0, -2)
                pieces = rows.split(max(_VALUES_AT_ONCE // rows.shape[1], 1))
                yield from self._joined(name, [round_matrix(piece, factors, _GROUP) for piece in pieces])
        for name, pairs in self._pairs.items():
            x, experts = map(torch.cat, zip(*pairs, strict=True))
            results = [
                round_matrix(matrix, _factored(name, Hessian(x.shape[1], x.device).add(x[experts == expert])), _GROUP)
                for expert, matrix in enumerate(self._weights[name].slices())
            ]
            yield from self._joined(name, results)

    def _joined(self, name: str, results: list[Rounded]) -> Iterator[tuple[str, Tensor]]:
        codes, steps, zeros = map(torch.cat, zip(*results, strict=True))
        for suffix, part in zip(_PARTS, (paired(codes), steps, zeros), strict=True):
            yield f"{name}.{suffix}", part.contiguous().view(*self._weights[name].shape[:-1], -1)


def _factored(name: str, hessian: Hessian) -> Factors:
    if not hessian.finite:
        raise non_finite(name)
    return hessian.factored()


def _expanded(tensors: dict[str, LazyTensor], weight: str) -> Tensor:
    *rows, pairs = tensors[weight].shape
    parts = {
        suffix: tensors[weight.removesuffix("weight") + suffix].view(lambda t: t.flatten(0, -2)) for suffix in _PARTS
    }
    matrix = QuantizedMatrix(INT4_GPTQ, (parts["weight"].shape[0], 2 * pairs), parts)
    return matrix.expanded().read().view(*rows, -1)

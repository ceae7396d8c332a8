"""Some or all of a source's tensors, as the tensors that a build would have stored for them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from model_formats.adapters.fit import some
from model_formats.checkpoint.spec_file import read_spec
from model_formats.conversion.binding import Binder, Present
from model_formats.conversion.rounding import by_rows, in_static_fp8, sharing_scales
from model_formats.families.hf_config import HfConfig, Mapped, Tensors
from model_formats.families.registry import map_model
from model_formats.families.rules import Stack, rule_for
from model_formats.nemo import family
from model_formats.nemo.archive import open_archive
from model_formats.nemo.config import nemo1_config, nemo2_config
from model_formats.nemo.documents import NEMO1_CONFIG, NEMO2_CONFIG
from model_formats.nemo.names import canonical_name
from model_formats.nemo.namings import hugging_face_names, megatron_names
from model_formats.nemo.weights import Weights
from model_formats.spec.attention import Attention
from model_formats.spec.base import TensorInfo
from model_formats.spec.feed_forward import Experts, FeedForward
from model_formats.spec.stack import StackSpec
from model_formats.spec.tensors import matrix_formats, stack_tensors
from model_formats.spec.tower import read_tower_spec
from model_formats.spec.weight_formats import Float, Fp8, Int4, Int8, Packed, WeightFormat
from model_formats.tensor_files import LazyTensor
from model_formats.training_leftovers import is_value_head, without_wrappers
from service_core.errors import FailedPrecondition, InvalidArgument, ServiceError, refuse_all
from service_core.textfiles import read_json

_REFUSED = "The weights cannot be updated"
_EMBEDDING, _HEAD = "embedding.weight", "head.weight"
# Families know the names of transformers 5's experts by these, which an update may leave out.
_FUSED_EXPERTS = {f".experts.{name}": LazyTensor.zeros((), torch.float32) for name in ("gate_up_proj", "up_proj")}


@dataclass(frozen=True)
class Update:
    # By the keys of `ModelSpec.stacks`, then by stored name. Reading one raises if its values are not finite.
    tensors: dict[str, dict[str, LazyTensor]]
    # The source's names that a build passes over too.
    ignored: list[str]


class Converter:
    def __init__(self, artifact: Path, device: torch.device) -> None:
        """Tensors are cast and rounded on `device`."""
        self._source, self._device = artifact / "source", device
        self._spec = read_spec(artifact / "checkpoint")
        self._has_tower = read_tower_spec(artifact / "checkpoint") is not None
        # Finding the rules of transformers' own modules takes a second, and a trainer sends the same names each time.
        self._last: tuple[frozenset[str], Mapped, bool] | None = None

    def convert(self, given: Tensors, present: Mapping[str, Present], whole: bool = False) -> Update:
        """`present` has the keys of `ModelSpec.stacks`. With `whole`, it is an error to leave a tensor out."""
        if not given:
            raise InvalidArgument("INVALID_STATE_DICT", "The update holds no tensor.")
        mapped, megatron = self._naming(given)
        tensors = _named(given, megatron)
        binder, bound = self._bind(mapped, tensors, None if whole else present)
        complaints = binder.complaints(mapped.ignored)
        refuse_all(next(iter(complaints), ""), _REFUSED, [text for texts in complaints.values() for text in texts])
        self._settle_tables(mapped, bound, whole)
        if self._has_tower and binder.unused:
            raise FailedPrecondition(
                "NOT_UPDATABLE", f"{_REFUSED}: only the text half can be, so leave out {some(binder.unused)}."
            )
        stored = {key: self._stored(spec, bound[key], present[key]) for key, spec in self._spec.stacks.items()}
        return Update(stored, [*binder.unused, *filter(is_value_head, without_wrappers(given))])

    def _bind(
        self, mapped: Mapped, tensors: Tensors, present: Mapping[str, Present] | None
    ) -> tuple[Binder, dict[str, dict[str, LazyTensor]]]:
        binder, bound = Binder(tensors), {}
        for key, spec in self._spec.stacks.items():
            stack = mapped.encoder if key == "encoder" else mapped.decoder
            assert stack
            if present is None:
                bound[key] = binder.bind(Stack(_in_floats(spec), stack.rules))
            else:
                bound[key] = binder.bind_given(stack.rules, _float_infos(spec), _floats_only(spec, present[key]))
        return binder, bound

    def _settle_tables(self, mapped: Mapped, bound: dict[str, dict[str, LazyTensor]], whole: bool) -> None:
        """A family lets any table stand for one that a file lacks, since tied ones are saved once. An update that
        lacks one means no such thing."""
        if mapped.decoder.spec.head_bias and not self._spec.decoder.head_bias:
            raise FailedPrecondition("NOT_UPDATABLE", f"{_REFUSED}: the model was built without a bias in its head.")
        if whole:
            return
        stacks = {key: mapped.encoder if key == "encoder" else mapped.decoder for key in bound}
        sources = {key: rule_for(stack.rules, _EMBEDDING).names for key, stack in stacks.items() if stack}
        for key, names in sources.items():
            if not self._spec.decoder.tied_head and names == rule_for(mapped.decoder.rules, _HEAD).names:
                bound[key].pop(_EMBEDDING, None)
        given = [names for key, names in sources.items() if _EMBEDDING in bound[key]]
        if len(given) == 2 and given[0] == given[1] and "shared" not in given[0][0]:
            raise InvalidArgument(
                "TIED_WEIGHTS", f"{_REFUSED}: give the embeddings of the encoder and the decoder together."
            )

    def _naming(self, given: Tensors) -> tuple[Mapped, bool]:
        """The rules that know most of these names, and whether they are Megatron's."""
        if self._last is None or self._last[0] != given.keys() or not self._spec.decoder.hf_model:
            best = None
            for mapped, megatron in self._namings(given):
                if (unknown := self._count_unknown(mapped, _named(given, megatron))) < (best[0] if best else math.inf):
                    best = unknown, mapped, megatron
                if not unknown:
                    break
            assert best
            self._last = frozenset(given), best[1], best[2]
        return self._last[1:]

    def _count_unknown(self, mapped: Mapped, tensors: Tensors) -> int:
        def anything(name: str) -> LazyTensor:
            return LazyTensor.zeros(infos[name].shape, torch.float32)

        binder = Binder(tensors)
        for spec, stack in ((self._spec.encoder, mapped.encoder), (self._spec.decoder, mapped.decoder)):
            if spec and stack:
                binder.bind_given(stack.rules, infos := _float_infos(spec), anything)
        return sum(not any(fnmatchcase(name, pattern) for pattern in mapped.ignored) for name in binder.unused)

    def _namings(self, given: Tensors) -> Iterator[tuple[Mapped, bool]]:
        spec, tensors, weights = self._spec.decoder, _named(given, False), Weights(_named(given, True))
        # A head that is given is compared with the embedding, and not passed over.
        megatron_spec = replace(spec, tied_head=spec.tied_head and "output_layer.weight" not in weights.tensors)
        has_both = bool(spec.blocks(Attention)) and bool(spec.blocks(FeedForward))
        plain = has_both and not (spec.hf_model or spec.cross_attention)
        nemo = next((name for name in (NEMO1_CONFIG, NEMO2_CONFIG) if (self._source / name).exists()), None)
        if nemo:
            read = nemo1_config if nemo == NEMO1_CONFIG else nemo2_config
            stack = family.stack(megatron_spec, read(open_archive(self._source).yaml(nemo), nemo), weights)
            yield Mapped(decoder=stack, ignored=tuple(family.ignored(megatron_spec))), True
        elif (self._source / "config.json").exists():
            implementation = "transformers" if spec.hf_model else "tuned"
            # A head of its own stays one, even if only the embedding is given.
            untied = {} if spec.tied_head else {"tie_word_embeddings": False}
            values = read_json(self._source / "config.json") | untied
            # The survey of transformers' own modules watches tensors' version counters.
            with torch.inference_mode(False):
                mapped = map_model(HfConfig(values), tensors, implementation, preview=True)
            yield mapped, False
            if spec.blocks(Experts):
                yield map_model(HfConfig(values), tensors | _FUSED_EXPERTS, implementation), False
            if plain:
                with suppress(KeyError, ServiceError):
                    stack = megatron_names(Stack(megatron_spec, mapped.decoder.rules), weights)
                    yield Mapped(decoder=stack, ignored=tuple(family.ignored(megatron_spec))), True
            return
        elif not (spec.random_weights and plain):
            raise FailedPrecondition(
                "NOT_UPDATABLE",
                "Only a model that was built from a Hugging Face or NeMo source can take tensors by name.",
            )
        stack, ignored = hugging_face_names(spec, tensors)
        yield Mapped(decoder=stack, ignored=tuple(ignored)), False

    def _stored(self, spec: StackSpec, bound: dict[str, LazyTensor], present: Present) -> dict[str, LazyTensor]:
        infos, formats = _float_infos(spec), matrix_formats(spec)
        stored = {name: _cast(name, tensor, infos[name], self._device) for name, tensor in bound.items()}
        if spec.tied_head and (_HEAD in stored or _EMBEDDING in stored):
            _require_tied(stored.get(_EMBEDDING), stored.pop(_HEAD, None))
        given = {name: stored[f"{name}.weight"] for name in formats if f"{name}.weight" in stored}
        if fixed := [name for name in given if not _follows_from_weights(formats[name])]:
            raise FailedPrecondition(
                "NOT_UPDATABLE",
                f"{_REFUSED}: {some(fixed)} were calibrated, or rounded by the source's makers, which new weights "
                "cannot repeat. Build the model with another quantization.",
            )
        for name, weight in given.items():
            if isinstance(format := formats[name], Packed):
                stored |= by_rows(name, weight, format)
        for group in sharing_scales(name for name, format in formats.items() if isinstance(format, Fp8)):
            if weights := {name: given[name] for name in group if name in given}:
                others = [present(f"{name}.weight_scale") for name in group if name not in given]
                stored |= in_static_fp8(weights, others)
        return stored


def _named(given: Tensors, megatron: bool) -> dict[str, LazyTensor]:
    if megatron:
        return {canonical_name(name): tensor for name, tensor in given.items()}
    bare = without_wrappers(given, "INVALID_STATE_DICT")
    return {name: tensor for name, tensor in bare.items() if not is_value_head(name)}


def _float_infos(spec: StackSpec) -> dict[str, TensorInfo]:
    return stack_tensors(_in_floats(spec))


def _in_floats(spec: StackSpec) -> StackSpec:
    return spec.with_weights(Float()).with_kv_cache(None)


def _follows_from_weights(format: WeightFormat) -> bool:
    if isinstance(format, Packed):
        return format.codes in ("fp8", "int8") and format == Packed(codes=format.codes, inputs="token")
    return isinstance(format, Float | Int8 | Int4 | Fp8)


def _floats_only(spec: StackSpec, present: Present) -> Present:
    """For the experts that an update leaves out."""
    formats = matrix_formats(spec)

    def floats(name: str) -> LazyTensor:
        if not isinstance(formats.get(name.removesuffix(".weight"), Float()), Float | Int8 | Int4):
            raise InvalidArgument("MISSING_TENSOR", f"{_REFUSED}: {name} is stored rounded, so give all its experts.")
        return present(name)

    return floats


def _cast(name: str, tensor: LazyTensor, info: TensorInfo, device: torch.device) -> LazyTensor:
    dtype = getattr(torch, info.dtype)

    def checked(values: Tensor) -> Tensor:
        cast = values.to(device).to(dtype)
        if cast.numel() and not bool(torch.stack(torch.aminmax(cast)).isfinite().all()):
            raise InvalidArgument("NOT_FINITE", f"{_REFUSED}: {name} has values that are NaN or beyond {info.dtype}.")
        return cast

    if tensor.load_slices:
        return LazyTensor.stacked(tensor.shape, dtype, lambda: map(checked, tensor.slices()))
    return tensor.map(checked, dtype=dtype)


def _require_tied(embedding: LazyTensor | None, head: LazyTensor | None) -> None:
    if embedding is None or head is None or not torch.equal(embedding.read(), head.read()):
        raise InvalidArgument(
            "TIED_WEIGHTS",
            f"{_REFUSED}: the model keeps one matrix as its embedding and its head, so give both, with equal values.",
        )

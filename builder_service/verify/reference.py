"""The source model under transformers."""

from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from builder_service.sources import PROCESSOR_FILES
from builder_service.verify.pictures import Shown, library_inputs
from builder_service.verify.reference_model import load_model, text_part
from builder_service.verify.samples import Sample, Subject
from builder_service.verify.sounds import heard_features
from model_executors import BACKENDS
from model_executors.native.devices import pick_device

_PRODUCTS = (torch.nn.functional.linear, torch.addmm, torch.matmul)


class Original(NamedTuple):
    folder: Path
    merged_lora: Path | None
    # transformers' own, for a prompt with a picture.
    tokenizer: Any = None


class _OnUse(torch.nn.Module):
    """Gives a weight the wanted device and dtype only while it is used, so the model is never held twice."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.dtype = torch.float32

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self.device).to(self.dtype)


class _WideProducts(TorchFunctionMode):
    """Rounds a float32 product, as bfloat16 hardware does. A CPU without it takes many times longer in bfloat16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS or args[0].dtype != torch.bfloat16 or not args[0].is_cpu or kwargs:
            return func(*args, **kwargs or {})
        return func(*(None if operand is None else operand.float() for operand in args)).bfloat16()


class Reference:
    def __init__(
        self, original: Original, *, in_float32: bool, long_rope: bool, window_cut: int = 0, model_class: Any = None
    ) -> None:
        """Unless `in_float32`, the weights stay as stored, and transformers rounds a few constants to match."""
        self._cast = _OnUse(torch.device(pick_device().device))
        self._original, dtype = original, torch.float32 if in_float32 else None
        self._whole = load_model(original.folder, original.merged_lora, dtype, long_rope, window_cut, model_class)
        self._model = text_part(self._whole)
        for module in list(self._whole.modules()):
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(self._cast.device))
            for name, _ in list(module.named_parameters(recurse=False)):
                parametrize.register_parametrization(module, name, self._cast, unsafe=True)

    @torch.no_grad()
    def logits(self, sample: Sample, dtype: torch.dtype) -> torch.Tensor:
        """The rows that `sample.logits` should have, computed in `dtype`."""
        self._cast.dtype = dtype
        ids = self._batch(sample.inputs)
        with _WideProducts():
            if sample.shown:
                output = self._with_picture(sample.shown, sample.inputs)
            elif sample.source is not None:
                output = self._model(input_ids=self._batch(sample.source), decoder_input_ids=ids, use_cache=False)
            elif self._model.config.model_type == "whisper":
                features = self._cast(heard_features(self._model.config, sample.probe))
                output = self._model(input_features=features, decoder_input_ids=ids, use_cache=False)
            elif sample.encoder_output is not None:
                states = self._cast(sample.encoder_output)[None]
                output = self._model(input_ids=ids, encoder_hidden_states=states, use_cache=False)
            else:
                output = self._model(input_ids=ids, use_cache=False)
        logits: torch.Tensor = output.logits[0, -len(sample.logits) :]
        return logits.float().cpu()

    @torch.no_grad()
    def run(self, dtype: torch.dtype, **inputs: torch.Tensor) -> Any:
        """The model's whole output, computed in `dtype`."""
        self._cast.dtype = dtype
        with _WideProducts():
            return self._model(**{name: each.to(self._cast.device) for name, each in inputs.items()})

    def _with_picture(self, shown: Shown, ids: list[int]) -> Any:
        cast, original = self._cast, self._original
        merged = original.merged_lora
        processors = merged if merged and (merged / PROCESSOR_FILES[1]).exists() else original.folder
        inputs = library_inputs(shown, self._whole, processors, original.tokenizer, ids)
        inputs = {
            name: cast(each) if each.is_floating_point() else each.to(cast.device) for name, each in inputs.items()
        }
        # Towers ask for these, and would be told those of the stored weights.
        with mock.patch.multiple(transformers.PreTrainedModel, dtype=cast.dtype, device=cast.device):
            return self._whole(**inputs, use_cache=False)

    def _batch(self, ids: list[int]) -> torch.Tensor:
        return torch.tensor([ids], device=self._cast.device)


def uses_long_rope(subject: Subject) -> bool:
    """`native` gives short sequences LongRoPE's long factors too, if the artifact allows long ones."""
    scaling = subject.spec.decoder.long_rope
    return (
        BACKENDS[subject.backend].fixes_long_rope
        and scaling is not None
        and subject.limits.max_seq_len > scaling.original_max_positions
    )


def why_no_reference(source_format: str) -> str | None:
    if source_format == "random":
        return "Random weights have no source model to compare with"
    if source_format != "hf":
        return f"No reference can run a checkpoint of the format {source_format}"
    return None

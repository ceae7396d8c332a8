"""The source model under transformers."""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from builder_service.convert.merge_lora import adapt_reference
from builder_service.sources import wanted_files
from builder_service.verify.samples import Sample, Subject
from model_executors import BACKENDS
from model_executors.native.devices import pick_device
from service_core.errors import FailedPrecondition
from service_core.textfiles import read_json

# Of a vision model, an artifact holds only this submodule.
_TEXT_PARTS = {"vision-encoder-decoder": "decoder", "pix2struct": "decoder", "blip-2": "language_model"}
_PRODUCTS = (torch.nn.functional.linear, torch.addmm, torch.matmul)


class Original(NamedTuple):
    folder: Path
    merged_lora: Path | None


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
    def __init__(self, original: Original, *, in_float32: bool, long_rope: bool) -> None:
        """Unless `in_float32`, the weights stay as stored, and transformers rounds a few constants to match."""
        self._cast = _OnUse(torch.device(pick_device().device))
        self._model = _load(original.folder, torch.float32 if in_float32 else "auto", long_rope)
        if original.merged_lora:
            adapt_reference(self._model, original.merged_lora)
        for module in list(self._model.modules()):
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
            if sample.source is not None:
                output = self._model(input_ids=self._batch(sample.source), decoder_input_ids=ids, use_cache=False)
            elif sample.encoder_output is not None:
                states = self._cast(sample.encoder_output)[None]
                output = self._model(input_ids=ids, encoder_hidden_states=states, use_cache=False)
            else:
                output = self._model(input_ids=ids, use_cache=False)
        logits: torch.Tensor = output.logits[0, -len(sample.logits) :]
        return logits.float().cpu()

    def _batch(self, ids: list[int]) -> torch.Tensor:
        return torch.tensor([ids], device=self._cast.device)


def _load(folder: Path, dtype: torch.dtype | str, long_rope: bool) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as view:
        _fill_view(folder, Path(view), long_rope)
        try:
            config = transformers.AutoConfig.from_pretrained(view, trust_remote_code=False)
            if config.model_type == "falcon":
                _make_alibi_exact()
            # Only the eager attention applies every option, such as Gemma 2's cap on scores.
            # But in transformers 4, Falcon's adds ALiBi twice.
            attention = "sdpa" if config.model_type == "falcon" else "eager"
            model = _auto_class(config).from_pretrained(
                view, config=config, dtype=dtype, attn_implementation=attention, trust_remote_code=False
            )
        except Exception as error:  # Its failures share no type.
            raise FailedPrecondition(
                "REFERENCE_UNAVAILABLE",
                f"transformers {transformers.__version__} cannot load the source model to compare with: {error}\n"
                "Upgrade it, or build with verify=false.",
            ) from error
    text_part = _TEXT_PARTS.get(config.model_type)
    return (getattr(model, text_part) if text_part else model).eval()


def _make_alibi_exact() -> None:
    """Falcon's is rounded to bfloat16 in every dtype, far beyond the tolerance of float32. Bloom's is not."""
    from transformers.models.bloom import modeling_bloom
    from transformers.models.falcon import modeling_falcon

    modeling_falcon.build_alibi_tensor = modeling_bloom.build_alibi_tensor


def _fill_view(folder: Path, view: Path, long_rope: bool) -> None:
    """Show transformers only the files that the build read, and their JSON in the plain form that it needs."""
    for name in wanted_files(sorted(path.name for path in folder.iterdir())):
        if name.endswith(".index.json"):
            (view / name).write_text(json.dumps({"metadata": {}} | read_json(folder / name)))
        elif name.endswith((".safetensors", ".bin")):
            (view / name).symlink_to((folder / name).absolute())
    config = read_json(folder / "config.json")
    for key in ("dtype", "torch_dtype", "transformers_weights"):
        config.pop(key, None)
    for rope in (config.get("rope_scaling"), config.get("rope_parameters")):
        if long_rope and rope and "long_factor" in rope:
            rope["short_factor"] = rope["long_factor"]
    if config.get("model_type") == "gemma" and config.get("hidden_act") == "gelu":
        # The first releases mean the tanh form, which transformers 5 knows and 4 does not.
        config["hidden_act"] = "gelu_pytorch_tanh"
    (view / "config.json").write_text(json.dumps(config))


def uses_long_rope(subject: Subject) -> bool:
    """`native` gives short sequences LongRoPE's long factors too, if the artifact allows long ones."""
    scaling = subject.spec.decoder.long_rope
    return (
        BACKENDS[subject.backend].fixes_long_rope
        and scaling is not None
        and subject.limits.max_seq_len > scaling.original_max_positions
    )


def _auto_class(config: Any) -> Any:
    if config.model_type in _TEXT_PARTS:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def why_no_reference(source_format: str, folder: Path | None) -> str | None:
    if source_format == "random":
        return "Random weights have no source model to compare with"
    if source_format != "hf":
        return f"No reference can run a checkpoint of the format {source_format}"
    if folder and (
        read_json(folder / "config.json").get("quantization_config") or (folder / "hf_quant_config.json").exists()
    ):
        return "The source is already quantized, so there is no exact model to compare with"
    return None

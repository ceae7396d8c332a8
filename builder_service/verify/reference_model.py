"""Loads a source under transformers, which is handed its config and tensors and never shown a folder."""

import itertools
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
import torch
import transformers
from transformers.modeling_utils import load_state_dict

from builder_service.convert.merge_lora import edit_targets, is_table_edit
from builder_service.sources.hf.generation import GENERATION_KEYS
from builder_service.sources.hf.weights import open_weights
from builder_service.verify.expansion import expand_quantized
from model_formats.adapters.peft_edits import Edit, read_edits
from model_formats.adapters.peft_selection import is_head
from model_formats.adapters.sources import find_adapter
from model_formats.hf_modules import skeleton
from model_formats.pictures.families import TOWERS
from service_core.errors import FailedPrecondition
from service_core.textfiles import read_json

# Of these vision models, only a submodule runs without a picture.
_TEXT_PARTS = {"vision-encoder-decoder": "decoder", "pix2struct": "decoder", "blip-2": "language_model"}
# transformers reads their experts only fused, and quantizers save them apart.
_FUSED_ONLY = ("gemma4", "gemma4_text", "llama4", "llama4_text", "qwen3_vl_moe")


@torch.no_grad()
def load_model(
    folder: Path,
    merged_lora: Path | None,
    dtype: torch.dtype | None,
    long_rope: bool,
    window_cut: int = 0,
    model_class: Any = None,
) -> Any:
    """With no `dtype`, the weights stay as stored. Sliding windows are made `window_cut` tokens shorter.

    `model_class` gives the class for a config, if that is not the one that generates.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    values = read_json(folder / "config.json")
    model_type = values.get("model_type")
    try:
        config = _config(values, long_rope)
        if window_cut and getattr(text := config.get_text_config(), "sliding_window", None):
            text.sliding_window -= window_cut
        if model_type == "falcon":
            _make_alibi_exact()
        tensors = open_weights(folder, lambda path: load_state_dict(str(path)))
        _expand_mxfp4(tensors)
        stored = (tensor.dtype for name, tensor in tensors.items() if "embed" in name and tensor.itemsize > 1)
        expand_quantized(tensors, folder, values, dtype or next(stored, torch.bfloat16))
        edits = read_edits(find_adapter(merged_lora), model_type == "gpt2", tensors) if merged_lora else []
        # Before transformers renames or fuses them, since an adapter knows them by the names in the files.
        for name, edit in edit_targets([edit for edit in edits if not is_table_edit(edit)], tensors):
            tensors[name] = edit.apply(tensors[name]).to(dtype or tensors[name].dtype)
        if model_type in _FUSED_ONLY:
            _fuse_experts(tensors, inputs_first=model_type.startswith("llama4"))
        # Only the eager attention applies every option, such as Gemma 2's cap on scores.
        # But in transformers 4, Falcon's adds ALiBi twice.
        attention = "sdpa" if model_type == "falcon" else "eager"
        kind, config = (model_class(config), config) if model_class else _model_class(config)
        # By default it would fetch kernels from the hub, and run them in place of its own modules.
        model = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype or "auto",
            attn_implementation=attention,
            use_kernels=False,
        )
        unclamp_time_steps(model)
        restore_sinusoids(model)
        if model_type == "deepseek_v2" and transformers.__version__.startswith("4."):
            _add_yarn_temperature(model)
        _edit_tables(text_part(model), list(filter(is_table_edit, edits)))
    except Exception as error:  # Its failures share no type.
        raise FailedPrecondition(
            "REFERENCE_UNAVAILABLE",
            f"transformers {transformers.__version__} cannot load the source model to compare with: {error}\n"
            "Upgrade it, or build with verify=false.",
        ) from error
    return model.eval()


def text_part(model: Any) -> Any:
    return getattr(model, _TEXT_PARTS[kind]) if (kind := model.config.model_type) in _TEXT_PARTS else model


def _config(values: dict[str, Any], long_rope: bool) -> Any:
    if values.get("model_type") == "kimi_k2":
        # Its publisher's code is DeepSeek-V3's, and transformers knows it only by that name.
        values = values | {"model_type": "deepseek_v3"}
    values = _as_converted(skeleton.library_config(values))
    for rope in (values.get("rope_scaling"), values.get("rope_parameters")):
        if long_rope and rope and "long_factor" in rope:
            rope["short_factor"] = rope["long_factor"]
    if values.get("model_type") == "gemma" and values.get("hidden_act") == "gelu":
        # The first releases mean the tanh form, which transformers 5 knows and 4 does not.
        values["hidden_act"] = "gelu_pytorch_tanh"
    kind = transformers.CONFIG_MAPPING[values["model_type"]]
    # Version 5 refuses configs that its own models run, such as a width that is no multiple of the heads.
    with tempfile.TemporaryDirectory() as view, mock.patch.object(kind, "__class_validators__", [], create=True):
        Path(view, "config.json").write_text(json.dumps(values))
        return transformers.AutoConfig.from_pretrained(view, trust_remote_code=False)


def _as_converted(values: dict[str, Any]) -> dict[str, Any]:
    """Read as the converter reads them: where transformers 5 minds a value's type, it is cast or left unset."""
    kind = transformers.CONFIG_MAPPING[values["model_type"]] if _has_class(values) else None
    plain = {}
    for key, value in values.items():
        # A number that was typed in quotes is a number, in any version.
        forms = [*_casts(value), value] if isinstance(value, str) else [value, *_casts(value)]
        forms = [_as_converted(value)] if _has_class(value) else forms
        validators = getattr(kind, "__validators__", {}).get(key, ())
        generates = key in GENERATION_KEYS or key == "use_cache"
        if not generates and (accepted := [form for form in forms if _passes(form, validators)]):
            plain[key] = accepted[0]
    size, pad = plain.get("vocab_size"), plain.get("pad_token_id")
    if isinstance(size, int) and isinstance(pad, int) and pad >= size:
        # Added to the tokenizer alone. torch would refuse it as an embedding's padding index.
        plain["pad_token_id"] = 0
    return plain


def _has_class(value: Any) -> bool:
    return isinstance(value, dict) and str(value.get("model_type")) in transformers.CONFIG_MAPPING


def _casts(value: Any) -> list[Any]:
    forms = []
    for kind in (int, float, bool):
        try:
            forms.append(msgspec.convert(value, kind, strict=False))
        except msgspec.ValidationError:
            continue
    return forms


def _passes(value: Any, validators: Sequence[Any]) -> bool:
    try:
        for validate in validators:
            validate(value)
    except (TypeError, ValueError):
        return False
    return True


def _expand_mxfp4(tensors: dict[str, torch.Tensor]) -> None:
    """Into bfloat16, which holds every value exactly."""
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_proj_blocks")]:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        tensors[name] = convert_moe_packed_tensors(tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")).cpu()


def _fuse_experts(tensors: dict[str, torch.Tensor], inputs_first: bool) -> None:
    def stacked(module: str, matrix: str) -> torch.Tensor:
        names = (f"{module}.{expert}.{matrix}.weight" for expert in itertools.count())
        return torch.stack([tensors.pop(name) for name in itertools.takewhile(tensors.__contains__, names)])

    first = ".0.down_proj.weight"
    for module in [name.removesuffix(first) for name in tensors if name.endswith(f".experts{first}")]:
        gate_up = torch.cat([stacked(module, "gate_proj"), stacked(module, "up_proj")], 1)
        for name, fused in (("gate_up_proj", gate_up), ("down_proj", stacked(module, "down_proj"))):
            tensors[f"{module}.{name}"] = fused.mT.contiguous() if inputs_first else fused


def _add_yarn_temperature(model: Any) -> None:
    """DeepSeek's own code and transformers 5 apply it to V2. Version 4 does so for V3 alone."""
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import yarn_get_mscale

    rope = model.config.rope_scaling or {}
    for layer in model.model.layers:
        layer.self_attn.scaling *= yarn_get_mscale(rope.get("factor", 1), rope.get("mscale_all_dim") or 0) ** 2


def unclamp_time_steps(model: Any) -> None:
    """Earlier releases of transformers 5 take Nemotron-H's `time_step_min`, which only initialises it, for a floor."""
    for module in model.modules():
        if model.config.model_type == "nemotron_h" and hasattr(module, "time_step_limit"):
            module.time_step_limit = (0.0, float("inf"))


def restore_sinusoids(model: Any) -> None:
    """transformers 5 leaves TrOCR's on the meta device."""
    for module in model.modules():
        if type(module).__name__ == "TrOCRSinusoidalPositionalEmbedding":
            module.weights = torch.nn.Parameter(module.get_embedding(*module.weights.shape, module.padding_idx))


def _make_alibi_exact() -> None:
    """Falcon's is rounded to bfloat16 in every dtype, far beyond the tolerance of float32. Bloom's is not."""
    from transformers.models.bloom import modeling_bloom
    from transformers.models.falcon import modeling_falcon

    modeling_falcon.build_alibi_tensor = modeling_bloom.build_alibi_tensor


def _model_class(config: Any) -> tuple[Any, Any]:
    """And the part of the config that it takes."""
    if config.model_type in TOWERS:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)], config
    if config.model_type == "whisper":
        return transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING[type(config)], config
    if config.is_encoder_decoder:
        return transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)], config
    return skeleton.model_class(config)


def _edit_tables(model: Any, edits: Sequence[Edit]) -> None:
    """In the model, where an edit shows whether it reaches the tables that are tied to its own."""
    for edit in edits:
        old = _table(model, edit.name).weight
        new = edit.apply(old).to(old.dtype, copy=True)
        if len(new) != len(old):
            model.resize_token_embeddings(len(new), mean_resizing=False)
        if edit.in_place:
            _table(model, edit.name).weight.copy_(new)
        else:
            _table(model, edit.name).weight = torch.nn.Parameter(new)


def _table(model: Any, name: str) -> Any:
    """By its role, since its path differs between versions of transformers, and with the class that was trained."""
    if is_head(name):
        return model.get_output_embeddings()
    if not model.config.is_encoder_decoder or "shared." in name:
        return model.get_input_embeddings()
    return (model.get_encoder() if "encoder." in name else model.get_decoder()).get_input_embeddings()

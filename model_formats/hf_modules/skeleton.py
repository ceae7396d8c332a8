"""The library's model without its weights. Only installed classes are used, never a checkpoint's code."""

import inspect
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from model_formats.hf_modules.patches import patch_modules
from model_formats.hf_modules.rope_keys import with_rope_parameters
from model_formats.spec.rope import with_attention_factor

# In the names of what serves only pictures or sound.
TOWERS = re.compile(r"vision|visual|audio|image|multi_?modal|vqmodel")
# These say how to load or run, and some could name other files or code. None changes the logits.
_LOADING_KEYS = {
    *("dtype", "torch_dtype", "quantization_config", "compression_config"),
    *("transformers_weights", "configuration_files", "auto_map"),
    *("return_dict", "torchscript", "output_attentions", "output_hidden_states", "output_router_logits"),
    *("attn_implementation", "_attn_implementation", "experts_implementation", "_experts_implementation"),
}


def library_config(values: Mapping[str, Any], *others: str) -> dict[str, Any]:
    """A config without those keys and the `others`, at any depth, and with its rotary keys in the library's terms."""
    return {
        key: library_config(value, *others) if isinstance(value, Mapping) else value
        for key, value in with_rope_parameters(with_attention_factor(values)).items()
        if key not in _LOADING_KEYS and key not in others
    }


def config_text(values: Mapping[str, Any]) -> str:
    """What an artifact keeps. Where and by which version the model was saved must not change its digest."""
    return json.dumps(library_config(values, "_name_or_path", "transformers_version"))


def read_config(text: str) -> Any:
    """As the library reads a folder, where more than `model_type` chooses the class: a `mistral` may be Ministral."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text, encoding="utf-8")
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def model_class(config: Any) -> tuple[Any, Any]:
    """The class that generates text for a config, or None; and the part of the config that it takes."""
    for classes in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if type(config) in classes:
            kind = classes[type(config)]
            text_only = kind.config_class is config.sub_configs.get("text_config")
            return kind, config.get_text_config() if text_only else config
    return None, config


def make_skeleton(config: Any, dtype: torch.dtype, attention: str, positions: int) -> Any:
    """What a checkpoint holds is on the meta device. No sequence will be longer than `positions`."""
    kind, config = model_class(config)
    with torch.device("meta"):
        model = kind._from_config(config, dtype=dtype, attn_implementation=attention, experts_implementation="eager")
    # As `from_pretrained` does, for the buffers that no checkpoint holds.
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    for path, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        put(model, path, torch.empty_like(buffer, device="cpu"))
    for module in model.modules():
        module._is_hf_initialized = False
    model.initialize_weights()
    patch_modules(model, positions)
    return model.eval()


def put(model: nn.Module, path: str, value: Tensor) -> None:
    """Set a parameter or a buffer."""
    owner, _, name = path.rpartition(".")
    module = model.get_submodule(owner)
    setattr(module, name, nn.Parameter(value, requires_grad=False) if name in module._parameters else value)


def float32_paths(model: Any, dtype: torch.dtype) -> set[str]:
    """The tensors that `from_pretrained` would hold in float32 in a model of `dtype`."""
    from transformers.core_model_loading import build_glob_alternation

    plan = list(model._get_dtype_plan(dtype))
    kept = build_glob_alternation(plan)[0] if plan else None
    tensors = model.state_dict().items()
    return {path for path, tensor in tensors if tensor.dtype == torch.float32 or (kept and kept.search(path))}


class Halves:
    """A model as the runner calls it: hidden states for all tokens, and then logits for some. It takes the model."""

    def __init__(self, model: Any, body: str) -> None:
        self._model, self._body = model, model.get_submodule(body)
        # All that the model does to its hidden states, such as scaling and capping, stays its own code.
        model.set_submodule(body, _Finished(self._body))

    def hidden(self, tokens: Tensor, positions: Tensor, cache: Any = None) -> Tensor:
        """`tokens` are ids, or embeddings. They lie in one row, whichever sequences they belong to."""
        inputs = {"inputs_embeds" if tokens.is_floating_point() else "input_ids": tokens[None]}
        if cache is not None:
            known = inspect.signature(self._body.forward).parameters
            inputs["cache" if "cache" in known else "past_key_values"] = cache
        hidden: Tensor = self._body(**inputs, position_ids=positions[None], use_cache=cache is not None)[0][0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits


class _Finished(nn.Module):
    """In place of a model's body: its input is its output."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self._modules["body"] = body

    def __getattr__(self, name: str) -> Any:
        return getattr(self._modules["body"], name)

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return _Output(inputs_embeds)


class _Output:
    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None

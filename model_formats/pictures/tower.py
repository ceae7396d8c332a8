"""A model of transformers without its text half: what makes rows of pictures."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from model_formats.families.rules import Rule
from model_formats.hf_modules.skeleton import float32_paths, put, read_config
from model_formats.hf_modules.stored_names import StoredNames

# What no picture passes through.
_OTHER_PARTS = (
    *("model.language_model", "model.text_model", "language_model", "decoder", "lm_head"),
    *("model.audio_tower", "model.embed_audio", "encoder.pooler"),
)
# In hidden states: the most that a layer holds at once for one patch, with an MLP about four times as wide.
_LAYER_STATES = 24
# These towers make an attention mask with a value for each pair of patches, and attention copies it.
_MASKED = ("pixtral", "gemma4_vision", "pix2struct_vision_model")
_MASK_COPIES = 3


class TowerModules:
    """On the meta device, until it is filled. `stored` are the names in a checkpoint."""

    def __init__(self, config: str, stored: Collection[str], dtype: torch.dtype, attention: str | None = None) -> None:
        self.config = read_config(config)
        kind = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(self.config)]
        with torch.device("meta"):
            self._model = model = kind._from_config(self.config, dtype=dtype, attn_implementation=attention).eval()
        names = StoredNames(model, stored)
        for path in set(_OTHER_PARTS) & dict(model.named_modules()).keys():
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, None)
        self._dtype = dtype
        # By their paths in the model.
        self.tensors: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self.rules: dict[str, Rule] = {path: names.rule(path) for path in self.tensors}
        embedding = next(each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d | nn.Conv3d))
        self._hidden_size, self._patch_values = embedding.weight.flatten(1).shape

    def patches(self, inputs: Mapping[str, Tensor]) -> int:
        return sum(each.numel() for each in inputs.values() if each.is_floating_point()) // self._patch_values

    def working_bytes(self, patches: int, result_values: int) -> int:
        """A bound on what a call allocates for one picture. Those of a batch add up."""
        vision = getattr(self.config, "vision_config", None) or self.config.encoder
        if "swin" in vision.model_type:
            # It pads the picture to whole windows.
            patches = (math.isqrt(patches) + vision.window_size) ** 2
        # LLaVA and Mistral 3 keep the states of all layers, and then choose.
        kept = vision.num_hidden_layers if hasattr(self.config, "vision_feature_layer") else 0
        # Pixels arrive as float32 and are converted. The result is joined, and then copied picture by picture.
        values = patches * (self._hidden_size * (_LAYER_STATES + kept) + 3 * self._patch_values) + 3 * result_values
        if vision.model_type in _MASKED:
            values += _MASK_COPIES * patches**2
        return int(values * self._dtype.itemsize)

    def fill(self, stored: Mapping[str, Tensor], device: torch.device) -> None:
        model = self._model
        # As `from_pretrained` does, for the buffers that no checkpoint holds.
        for tensor in self.tensors.values():
            tensor._is_hf_initialized = True  # type: ignore[attr-defined]
        for path, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
            put(model, path, torch.empty_like(buffer, device=device))
        for module in model.modules():
            module._is_hf_initialized = False
        model.initialize_weights()
        wide = float32_paths(model, self._dtype)
        for path, rule in self.rules.items():
            dtype = torch.float32 if path in wide else self.tensors[path].dtype
            put(model, path, rule.transform(*(stored[name] for name in rule.names)).to(device, dtype, copy=True))

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The rows of all pictures, one after the other. A row's deepstack rows lie beside it."""
        model = self._model
        inputs = {name: each.to(self._dtype) if each.is_floating_point() else each for name, each in inputs.items()}
        if self.config.model_type in ("vision-encoder-decoder", "pix2struct"):
            states = model.encoder(**inputs).last_hidden_state
            return _rows(model.enc_to_dec_proj(states) if hasattr(model, "enc_to_dec_proj") else states)
        output = getattr(model, "model", model).get_image_features(**inputs, return_dict=True)
        return torch.cat([_rows(each) for each in (output.pooler_output, *(output.get("deepstack_features") or ()))], 1)


def _rows(features: Any) -> Tensor:
    """Some towers divide them by picture."""
    return features.flatten(0, -2) if isinstance(features, Tensor) else torch.cat([_rows(each) for each in features])

"""A model's own first MTP layer, which drafts at every depth. It is read as a model of the family with one layer."""

import re
from pathlib import Path

from msgspec.structs import replace

from builder_service.sources.hf.weights import open_model_weights
from builder_service.sources.quantized.reading import read_quantized
from model_formats.families.hf_config import HfConfig, Mapped, Tensors
from model_formats.families.llama_like import text_config
from model_formats.families.registry import FAMILIES
from model_formats.families.rules import Rule, Stack, rule_for
from model_formats.spec.draft_head import DraftHead
from model_formats.spec.stack import StackSpec

_MODEL_TYPES = ["deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_next"]
_MODEL_TYPES += ["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"]
# Both spellings of each module that is no part of an ordinary layer.
_OWN_MODULES = {
    "fc": ("eh_proj", "fc"),
    "token_norm": ("enorm", "pre_fc_norm_embedding"),
    "hidden_norm": ("hnorm", "pre_fc_norm_hidden"),
    "model.norm": ("shared_head.norm", "norm"),
}
# Copies of the model's own.
_SHARED = ("embed_tokens.", "shared_head.head.")
_ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "tie_word_embeddings": False}
_ONE_LAYER |= {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"], "num_nextn_predict_layers": 0}


def read_mtp(folder: Path, config: HfConfig, target: StackSpec) -> tuple[Mapped, Tensors] | None:
    """None if it cannot be read, which the config's complaints then explain."""
    if (model_type := config.get("model_type", str, "")) not in _MODEL_TYPES:
        config.complaints.append(f"MTP layers are read for {', '.join(_MODEL_TYPES)}, and this model is {model_type}")
        return None
    in_floats = read_quantized(folder, config, open_model_weights(folder)[0])[0]
    if not (tensors := _as_model(in_floats, target.num_layers)):
        config.complaints.append(
            f"the source has no MTP layer, under mtp. or as layer {target.num_layers}; transformers drops it on saving"
        )
        return None
    one_layer = config.with_values({**text_config(config).values, **_ONE_LAYER})
    mapped = FAMILIES[model_type](one_layer, tensors)
    plain = mapped.decoder
    # In some families a norm scales by 1 + its weight.
    scaling = rule_for(plain.rules, "final_norm.weight").transform
    norms = {f"{name}.weight": Rule(f"{name}.weight", scaling) for name in ("token_norm", "hidden_norm")}
    form = DraftHead(kind="mtp", target_hidden_size=target.hidden_size, norm_output=True)
    spec = replace(plain.spec, architecture="MtpLayer", tied_head=False, draft_head=form)
    return Mapped(decoder=Stack(spec, {**plain.rules, **norms, "fc": "fc"}), ignored=mapped.ignored), tensors


def _as_model(tensors: Tensors, layers: int) -> Tensors:
    """DeepSeek and GLM store it as one layer past the last, and Qwen under `mtp.`."""
    prefix = re.compile(rf"(?:model\.)?(?:layers\.{layers}\.|mtp\.layers\.0\.|mtp\.(?!layers\.))")
    own = {spelling: name for name, spellings in _OWN_MODULES.items() for spelling in spellings}
    found = {}
    for name, tensor in tensors.items():
        if (match := prefix.match(name)) and not (rest := name[match.end() :]).startswith(_SHARED):
            module, _, suffix = rest.rpartition(".")
            found[f"{own[module]}.{suffix}" if module in own else f"model.layers.0.{rest}"] = tensor
    return found

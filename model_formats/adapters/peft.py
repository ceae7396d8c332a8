"""Reads what PEFT saves: `adapter_config.json` with `adapter_model.safetensors` or `adapter_model.bin`."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from model_formats.adapters.files import PEFT_CONFIG, PEFT_WEIGHTS
from model_formats.adapters.fit import some
from model_formats.adapters.lora import LoraModule
from model_formats.adapters.peft_parameters import has_experts, parameter_names, unflattened
from model_formats.adapters.peft_patterns import matching, path_pattern
from model_formats.adapters.peft_selection import check_selection, read_selection
from model_formats.adapters.tables import PromptTable
from model_formats.tensor_files import LazyTensor, open_tensors
from model_formats.training_leftovers import is_value_head, without_wrappers
from service_core.errors import InvalidArgument, refuse_all
from service_core.textfiles import read_json

_DEFAULT_ALPHA = 8
_TABLE_TYPES = ("PROMPT_TUNING", "P_TUNING")
# With any of these set, the adapter computes something other than W + scale * B @ A.
_OTHER_MATH = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "megatron_config",
    "use_bdlora",
    "use_qalora",
)
_BASE_ALTERING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga", "lora-ga", "astra")
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# What VeLoRA and MonteCLoRA keep for training. Once trained, both are plain LoRA.
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
# `target_modules` often reaches these too. They have no effect on text, and no artifact holds the second.
VISION_TOWER = re.compile(
    r"(model\.)?(vision_tower|vision_model|visual|multi_modal_projector|connector|embed_vision)\."
)
_AUDIO_TOWER = re.compile(r"(model\.)?(audio_tower|embed_audio)\.")
# A raw state dict also has the adapter's name, which is "default" unless the user chose one.
_PART = re.compile(
    r"(?P<path>.+)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"(\.(?!weight$|bias$)[\w-]+)?(\.weight|(?P<bias>\.bias))?"
)


@dataclass(frozen=True)
class PeftLora:
    """Everything is named by its path in the transformers model. Every tensor of the text model is in one of these."""

    config: Mapping[str, Any]
    linears: dict[str, LoraModule]
    # Parameters that hold all of a layer's experts. `oriented` finds which side `a` is on.
    stacks: dict[str, LoraModule]
    # The table changes by the transpose of `b @ a`.
    embeddings: dict[str, LoraModule]
    # With `lora_bias`: what is added to a module's bias.
    bias_shifts: dict[str, torch.Tensor]
    # Not low-rank: `modules_to_save`, trained biases and trained tokens.
    others: dict[str, LazyTensor]
    # What it changes in a vision tower, and was left out. Training on text alone leaves a tower's `lora_B` at zero.
    left_in_tower: list[str] = field(default_factory=list)


def detect(path: Path) -> bool:
    return path.name in (PEFT_CONFIG, *PEFT_WEIGHTS) or any(
        (path / name).exists() for name in (PEFT_CONFIG, *PEFT_WEIGHTS)
    )


def read_lora(path: Path, base_tensors: Collection[str] = ()) -> PeftLora:
    """`base_tensors` are the names in the base model's own files, where those are at hand. A vision tower is read
    only if they have one."""
    config, tensors = _open(path)
    with matching():
        refuse_all("UNSUPPORTED_ADAPTER", PEFT_CONFIG, list(_lora_objections(config)))
    parts: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    lora = PeftLora(config, {}, {}, {}, {}, {})
    with_tower = any(map(VISION_TOWER.match, base_tensors))
    for name, tensor in tensors.items():
        if _AUDIO_TOWER.match(name) or _TRAINING_STATE.search(name):
            continue
        match = _PART.fullmatch(name)
        if VISION_TOWER.match(name) and not with_tower:
            if not match or (match["part"] != "A" and tensor.read().any()):
                lora.left_in_tower.append(name)
        elif not match:
            lora.others[name] = tensor
        elif (part := match["part"] + (match["bias"] or "")) in parts[match["path"]]:
            raise InvalidArgument("INVALID_ADAPTER", f"{name} is in the file twice, under two spellings.")
        else:
            parts[match["path"]][part] = read_finite(tensor, name)
    selection = read_selection(config)
    parameters = parameter_names(selection, parts)
    with matching():
        alphas = {path: _alpha(config, parameters.get(path, path)) for path in parts}
        stated_ranks = {path: selection.rank(name) for path, name in parameters.items()}
    for module_path, module_parts in parts.items():
        if name := parameters.get(module_path, ""):
            _add_parameter(lora, name, module_parts, alphas[module_path], stated_ranks[module_path])
        else:
            _add_module(lora, module_path, module_parts, alphas[module_path])
    modules = lora.linears | lora.embeddings
    ranks = {path: len(module.a) for path, module in modules.items() if path not in parameters}
    check_selection(selection, ranks, lora.others, (name for name in base_tensors if not _AUDIO_TOWER.match(name)))
    return lora


def read_table(path: Path) -> PromptTable:
    config, tensors = _open(path)
    kind = config.get("peft_type")
    if kind not in _TABLE_TYPES:
        raise InvalidArgument("UNSUPPORTED_ADAPTER", _not_a_table(kind))
    if "prompt_embeddings" not in tensors:
        raise InvalidArgument("INVALID_ADAPTER", "The adapter has no tensor named prompt_embeddings.")
    if unused := sorted(tensors.keys() - {"prompt_embeddings"}):
        raise InvalidArgument("UNUSED_TENSOR", f"A prompt table cannot make use of {some(unused)}.")
    rows = read_finite(tensors["prompt_embeddings"], "prompt_embeddings")
    count = config.get("num_virtual_tokens")
    # For an encoder-decoder model PEFT saves a second table, which it never uses.
    lengths = (1, 2) if config.get("task_type") == "SEQ_2_SEQ_LM" else (1,)
    if not isinstance(count, int) or rows.ndim != 2 or len(rows) not in [count * times for times in lengths]:
        raise InvalidArgument(
            "INVALID_ADAPTER", f"prompt_embeddings is {list(rows.shape)}, but num_virtual_tokens is {count!r}."
        )
    return PromptTable(rows[:count].numpy())


def read_finite(tensor: LazyTensor, name: str) -> torch.Tensor:
    if not tensor.dtype.is_floating_point:
        raise InvalidArgument("INVALID_ADAPTER", f"{name} holds {tensor.dtype}, and not floating-point values.")
    values = tensor.read().float()
    if not values.isfinite().all():
        raise InvalidArgument("INVALID_ADAPTER", f"{name} holds NaN or infinite values.")
    return values


def _open(path: Path) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    if not (path / PEFT_CONFIG).exists():
        raise InvalidArgument(
            "INVALID_ADAPTER",
            f"{PEFT_CONFIG} is missing, and the weights mean nothing without it. Give the whole folder.",
        )
    weights = next((path / name for name in PEFT_WEIGHTS if (path / name).exists()), None)
    if weights is None:
        raise InvalidArgument("INVALID_ADAPTER", f"The adapter has neither {' nor '.join(PEFT_WEIGHTS)}.")
    tensors = without_wrappers(open_tensors(weights), "INVALID_ADAPTER")
    return read_json(path / PEFT_CONFIG), {name: one for name, one in tensors.items() if not is_value_head(name)}


def _not_a_table(kind: object) -> str:
    if kind == "LORA":
        return "This is a LoRA adapter, and not a prompt table. Put it as a LoRA adapter."
    if kind == "PREFIX_TUNING":
        return "Prefix tuning is not supported: it trains each layer's keys and values, and not a prompt table."
    return f"peft_type {kind!r} is not supported. The supported types are LORA, {' and '.join(_TABLE_TYPES)}."


def _lora_objections(config: Mapping[str, Any]) -> Iterator[str]:
    kind = config.get("peft_type", "LORA")
    if kind in _TABLE_TYPES:
        yield f"this is a prompt table ({kind}), and not a LoRA adapter. Put it as a prompt table"
    elif kind != "LORA":
        yield _not_a_table(kind)
    yield from (f"{field} is not supported" for field in _OTHER_MATH if config.get(field))
    if "r" in config and not (isinstance(config["r"], int) and config["r"] >= 1):
        yield f"the rank r is {config['r']!r}, and must be an integer of at least 1"
    if str(init := config.get("init_lora_weights")).lower().startswith(_BASE_ALTERING_INITS):
        yield (
            f"init_lora_weights={init!r} changed the base weights in training, so the adapter is wrong on the stock "
            "model. Save it with path_initial_model_for_weight_conversion or, if this model has those changed "
            "weights, set the field to true"
        )
    elif isinstance(init, str) and init.lower() not in _PLAIN_INITS:
        yield (
            f"init_lora_weights={init!r:.80} is unknown, and may have changed the base weights in training. "
            "If it did not, set the field to true"
        )
    patterns = config.get("alpha_pattern") or {}
    if not isinstance(patterns, dict):
        yield "alpha_pattern must map patterns to numbers"
        return
    if config.get("lora_alpha") == 0 and not patterns:
        yield (
            "lora_alpha is 0, so the adapter would change nothing. verl's model merger writes that when it does not "
            "know the value; set the one that was used in training"
        )
    for name, alpha in [("lora_alpha", config.get("lora_alpha", _DEFAULT_ALPHA)), *patterns.items()]:
        if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not math.isfinite(alpha):
            yield f"{name} is {alpha!r}, and must be a number"
        try:
            path_pattern(name)
        except re.error as error:
            yield f"the alpha_pattern key {name!r} is not a regular expression ({error})"


def _alpha(config: Mapping[str, Any], path: str) -> float:
    patterns = config.get("alpha_pattern") or {}
    stated = (alpha for key, alpha in patterns.items() if path_pattern(key).match(path))
    alpha: float = next(stated, config.get("lora_alpha", _DEFAULT_ALPHA))
    return alpha


def _add_module(lora: PeftLora, path: str, parts: dict[str, torch.Tensor], alpha: float) -> None:
    module = _module(lora, path, parts)
    scale = _scale(lora, alpha, len(module.a))
    (lora.embeddings if "embedding_A" in parts else lora.linears)[path] = replace(module, b=module.b * scale)
    if "B.bias" in parts:
        lora.bias_shifts[path] = parts["B.bias"] * scale


def _add_parameter(lora: PeftLora, name: str, parts: dict[str, torch.Tensor], alpha: float, rank: int) -> None:
    if extra := sorted(parts.keys() - {"A", "B"}):
        raise InvalidArgument("UNUSED_TENSOR", f"{name} is in target_parameters, which take no lora_{extra[0]}.")
    module = _module(lora, name, parts)
    module = unflattened(name, replace(module, b=module.b * _scale(lora, alpha, rank)), rank, lora.config)
    if has_experts(name):
        lora.stacks[name] = module
    else:
        lora.linears[name.removesuffix(".weight")] = module


def _scale(lora: PeftLora, alpha: float, rank: int) -> float:
    return alpha / (math.sqrt(rank) if lora.config.get("use_rslora") else rank)


def _module(lora: PeftLora, path: str, parts: dict[str, torch.Tensor]) -> LoraModule:
    kind = "embedding_" if "embedding_A" in parts else ""
    needed = {f"{kind}A", f"{kind}B", *(["magnitude_vector"] if lora.config.get("use_dora") else [])}
    if missing := sorted(needed - parts.keys()):
        raise InvalidArgument("INVALID_ADAPTER", f"{path}.lora_{missing[0]} is missing from the file.")
    if unused := sorted(parts.keys() - needed - ({"B.bias"} if lora.config.get("lora_bias") else set())):
        raise InvalidArgument("UNUSED_TENSOR", f"{PEFT_CONFIG} does not call for {path}.lora_{unused[0]}.")
    a, b = parts[f"{kind}A"], parts[f"{kind}B"]
    module = LoraModule(a, b, parts.get("magnitude_vector"))
    if a.ndim != 2 or not module.is_well_formed or ("B.bias" in parts and parts["B.bias"].shape != (len(b),)):
        shapes = ", ".join(f"lora_{name} {list(tensor.shape)}" for name, tensor in parts.items())
        raise InvalidArgument("INVALID_ADAPTER", f"The shapes of {path} do not agree: {shapes}.")
    if not len(a):
        raise InvalidArgument("INVALID_ADAPTER", f"{path} has rank 0, and a rank must be at least 1.")
    return module

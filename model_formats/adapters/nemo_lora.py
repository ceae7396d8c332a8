"""NeMo's LoRA, canonical LoRA and DoRA, as adapters of single matrices that compute what NeMo computes."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model_formats.adapters.fit import some
from model_formats.adapters.lora import LoraModule, qkv_rows
from model_formats.adapters.modules import ModuleKey
from model_formats.nemo.archive import Archive, open_archive
from model_formats.nemo.documents import NEMO1_CONFIG, NEMO2_CONFIG, class_name, section
from model_formats.nemo.weights import Weights, gated_half, read_weights
from model_formats.spec.attention import Attention
from model_formats.spec.feed_forward import FeedForward
from model_formats.spec.stack import ModelSpec, StackSpec
from service_core.errors import InvalidArgument, refuse_all

_TENSOR = re.compile(r"decoder\.layers\.(\d+)\.(.+)\.(?:linear_(in|out)\.weight|weight_(magnitude))")
# "qkv" and "fc1" are fused, and become several modules. NeMo 2's canonical parts are joined to "qkv" first.
_MODULES = {
    "self_attention.adapter_layer.lora_kqv_adapter": "qkv",
    **{f"self_attention.adapter_layer.lora_unfused_kqv_adapter.{part}_adapter": f"attn_{part}" for part in "qkv"},
    "self_attention.adapter_layer.lora_dense_attention_adapter": "attn_dense",
    "mlp.adapter_layer.lora_hto4h_adapter": "fc1",
    "mlp.adapter_layer.lora_unfused_hto4h_adapter.gate_adapter": "mlp_h_to_4h",
    "mlp.adapter_layer.lora_unfused_hto4h_adapter.up_adapter": "mlp_gate",
    "mlp.adapter_layer.lora_4htoh_adapter": "mlp_4h_to_h",
    "self_attention.linear_qkv.adapter": "qkv",
    **{f"self_attention.linear_qkv.adapter.adapter_{part}": f"qkv.{part}" for part in "qkv"},
    "self_attention.linear_proj.adapter": "attn_dense",
    "mlp.linear_fc1.adapter": "fc1",
    **{f"mlp.linear_fc1.adapter.adapter_{part}": f"fc1.{part}" for part in ("gate", "up")},
    "mlp.linear_fc2.adapter": "mlp_4h_to_h",
}
_PARTS = {"qkv": ("q", "k", "v"), "fc1": ("gate", "up")}
_METHODS = ("LoRA", "CanonicalLoRA", "DoRA")

# By layer and module, the name of each of its tensors.
_Names = dict[tuple[int, str], dict[str, str]]


class _Settings(NamedTuple):
    # None for a scale of 1.
    alpha: float | None
    dora: bool
    # The tensor-parallel size in training.
    ranks: int
    complaints: list[str]


def read_lora(path: Path, spec: ModelSpec) -> dict[ModuleKey, LoraModule]:
    archive = open_archive(path)
    weights = read_weights(archive)
    names, unused = _group(weights)
    if not names and not any("adapter" in name and "ptuning" not in name for name in unused):
        raise InvalidArgument(
            "INVALID_ADAPTER", f"{archive.label} holds no LoRA tensors. Is it a base model or a prompt table?"
        )
    settings = _settings(archive, weights)
    complaints = list(settings.complaints)
    if spec.encoder:
        complaints.append("NeMo's adapters are supported on decoder-only models")
    if unused:
        complaints.append(f"these tensors are not those of a supported LoRA module: {some(unused)}")
    complaints += list(_shape_complaints(names, weights, settings))[:1]
    # Megatron's layers are all alike.
    if settings.dora and spec.decoder.blocks(Attention)[0].q_proj.bias and any(name == "qkv" for _, name in names):
        complaints.append("NeMo's DoRA also rescales the bias of linear_qkv, which is not supported")
    refuse_all("INVALID_ADAPTER", archive.label, complaints)
    modules = {key: _read(key[1], parts, weights, settings) for key, parts in names.items()}
    return {
        ModuleKey("decoder", layer, name): _without_unused_ranks(part)
        for (layer, module), whole in _joined(modules, settings.ranks).items()
        for name, part in _unfused(module, whole, spec.decoder, settings.ranks)
    }


def _group(weights: Weights) -> tuple[_Names, list[str]]:
    names: _Names = {}
    unused = []
    for name in weights.tensors:
        match = _TENSOR.fullmatch(name)
        if match and match[2] in _MODULES:
            names.setdefault((int(match[1]), _MODULES[match[2]]), {})[match[3] or match[4]] = name
        else:
            unused.append(name)
    return names, unused


def _settings(archive: Archive, weights: Weights) -> _Settings:
    complaints, method, ranks = [], "LoRA", weights.slices
    settings: Mapping[str, Any]
    if NEMO2_CONFIG in archive.names:
        document = archive.yaml(NEMO2_CONFIG)
        settings = section(document, "model_transform")
        ranks = section(document, "config").get("tensor_model_parallel_size") or 1
        if (method := class_name(settings)) not in _METHODS:
            complaints.append(f"model_transform in {NEMO2_CONFIG} is {method}; supported: {', '.join(_METHODS)}")
        elif "alpha" not in settings:
            complaints.append(f"model_transform in {NEMO2_CONFIG} has no alpha, so the scale is unknown")
        if not isinstance(ranks, int) or ranks < 1:
            complaints.append(f"tensor_model_parallel_size is {ranks!r}, not a count")
            ranks = 1
    else:
        settings = section(section(archive.yaml(NEMO1_CONFIG), "peft"), "lora_tuning")
        if settings.get("weight_tying"):
            complaints.append("peft.lora_tuning.weight_tying is not supported")
    alpha = settings.get("alpha")
    if alpha is not None and not (isinstance(alpha, int | float) and math.isfinite(alpha)):
        complaints.append(f"alpha is {alpha!r}, not a number")
    return _Settings(alpha, method == "DoRA", ranks, complaints)


def _shape_complaints(names: _Names, weights: Weights, settings: _Settings) -> Iterator[str]:
    for (layer, module), parts in names.items():
        a, b, magnitude = (weights.tensors[parts[p]].shape if p in parts else () for p in ("in", "out", "magnitude"))
        fused = module.partition(".")[0]
        if (len(a), len(b)) != (2, 2) or not 0 < a[0] == b[1]:
            yield f"linear_in and linear_out of {module} in layer {layer} do not match: {[a, b]}"
        elif magnitude != (b[:1] if settings.dora else ()):
            yield f"the weight_magnitude of {module} in layer {layer} does not suit model_transform and linear_out"
        elif fused in _PARTS and b[0] % (settings.ranks * (2 if fused == "fc1" and settings.ranks > 1 else 1)):
            yield f"the {b[0]} outputs of {module} in layer {layer} cannot have lain on {settings.ranks} ranks"
        elif fused != module and any(
            (layer, fused) in names or weights.tensors[names.get(key, {}).get("in", parts["out"])].shape[1:] != a[1:]
            for key in ((layer, f"{fused}.{part}") for part in _PARTS[fused])
        ):
            yield f"{fused} in layer {layer} needs one adapter for each of {', '.join(_PARTS[fused])}, and no other"


def _read(module: str, parts: Mapping[str, str], weights: Weights, settings: _Settings) -> LoraModule:
    """Its outputs are those of the ranks, end to end."""
    a, b = (weights.tensors[parts[part]].read().float() for part in ("in", "out"))
    chunks = weights.row_chunks.get(parts["out"], settings.ranks)
    if module.startswith("fc1") and settings.ranks not in (1, chunks):
        # Later releases save every rank's first half, then every rank's second, whether or not the matrix is gated.
        b = b.unflatten(0, (2, settings.ranks, -1)).transpose(0, 1).flatten(0, 2)
    magnitude = weights.tensors[parts["magnitude"]].read().float() if settings.dora else None
    return LoraModule(a, b if settings.alpha is None else b * (settings.alpha / len(a)), magnitude)


def _joined(modules: dict[tuple[int, str], LoraModule], ranks: int) -> dict[tuple[int, str], LoraModule]:
    """Each rank adds its canonical adapters' outputs, end to end, to those of the fused matrix.

    That matrix interleaves its heads by group, so the adapter called `q` was trained for some keys and values too.
    """
    joined = {key: module for key, module in modules.items() if "." not in key[1]}
    for layer, fused in {(layer, name.partition(".")[0]) for layer, name in modules.keys() - joined.keys()}:
        parts = [modules[layer, f"{fused}.{part}"] for part in _PARTS[fused]]
        blocks = torch.block_diag(*(part.b for part in parts)).split([len(part.b) for part in parts])
        b = torch.cat([block.unflatten(0, (ranks, -1)) for block in blocks], dim=1).flatten(0, 1)
        joined[layer, fused] = LoraModule(torch.cat([part.a for part in parts]), b)
    return joined


def _without_unused_ranks(module: LoraModule) -> LoraModule:
    used: Tensor = module.b.any(dim=0)
    return replace(module, a=module.a[used], b=module.b[:, used]) if used.any() else module


def _unfused(module: str, lora: LoraModule, spec: StackSpec, ranks: int) -> Iterator[tuple[str, LoraModule]]:
    attention, feed_forward = spec.blocks(Attention)[0], spec.blocks(FeedForward)[0]
    if module == "qkv":
        _check_outputs(module, lora, attention.query_size + 2 * attention.kv_size)
        for part, rows in zip("qkv", qkv_rows(attention, attention.num_kv_heads), strict=True):
            yield f"attn_{part}", lora.rows(rows)
    elif module == "fc1" and feed_forward.gated:
        _check_outputs(module, lora, 2 * feed_forward.intermediate_size)
        for index, name in enumerate(("mlp_h_to_4h", "mlp_gate")):
            yield name, lora.rows(gated_half(torch.arange(len(lora.b)), index, ranks))
    else:
        yield "mlp_h_to_4h" if module == "fc1" else module, lora


def _check_outputs(module: str, lora: LoraModule, expected: int) -> None:
    if len(lora.b) != expected:
        raise InvalidArgument(
            "ADAPTER_DOES_NOT_FIT",
            f"The adapter of {module} has {len(lora.b)} outputs where the model has {expected}. "
            "Was it trained on another base model?",
        )

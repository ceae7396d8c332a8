"""NeMo's LoRA adapters and p-tuning tables: `.nemo` archives, unpacked ones, and NeMo 2 folders."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from model_formats.adapters.fit import some
from model_formats.adapters.lora import LoraModule, qkv_rows
from model_formats.adapters.modules import ModuleKey
from model_formats.adapters.tables import PromptTable
from model_formats.nemo.archive import Archive, is_tar, open_archive
from model_formats.nemo.documents import NEMO1_CONFIG, NEMO2_CONFIG, class_name, section
from model_formats.nemo.ranks import rank_files
from model_formats.nemo.weights import gated_half, read_weights
from model_formats.spec.attention import Attention
from model_formats.spec.feed_forward import FeedForward
from model_formats.spec.stack import ModelSpec, StackSpec
from model_formats.tensor_files import LazyTensor
from service_core.errors import InvalidArgument, refuse_all

_LORA_TENSOR = re.compile(r"decoder\.layers\.(\d+)\.(.+)\.linear_(in|out)\.weight")
# "qkv" and "fc1" are fused, and become several modules.
_MODULES = {
    "self_attention.adapter_layer.lora_kqv_adapter": "qkv",
    **{f"self_attention.adapter_layer.lora_unfused_kqv_adapter.{part}_adapter": f"attn_{part}" for part in "qkv"},
    "self_attention.adapter_layer.lora_dense_attention_adapter": "attn_dense",
    "mlp.adapter_layer.lora_hto4h_adapter": "fc1",
    "mlp.adapter_layer.lora_unfused_hto4h_adapter.gate_adapter": "mlp_h_to_4h",
    "mlp.adapter_layer.lora_unfused_hto4h_adapter.up_adapter": "mlp_gate",
    "mlp.adapter_layer.lora_4htoh_adapter": "mlp_4h_to_h",
    "self_attention.linear_qkv.adapter": "qkv",
    "self_attention.linear_proj.adapter": "attn_dense",
    "mlp.linear_fc1.adapter": "fc1",
    "mlp.linear_fc2.adapter": "mlp_4h_to_h",
}
_TABLE = re.compile(
    r"(?:.*\.)?(?:prompt_table\.(?P<task>[^.]+)\.prompt_embeddings\.weight|ptuning_adapter\.inference_table)"
)
# NeMo's own name for the table of a checkpoint that has only one.
_ONLY_TASK = "taskname"


def detect(path: Path) -> bool:
    if path.is_dir():
        markers = (NEMO1_CONFIG, NEMO2_CONFIG, "model_weights.ckpt", "mp_rank_00")
        return any((path / marker).exists() for marker in markers)
    return path.suffix == ".nemo" or is_tar(path)


def read_lora(path: Path, spec: ModelSpec) -> dict[ModuleKey, LoraModule]:
    archive = open_archive(path)
    weights = read_weights(archive)
    pairs, unused = _pairs(weights.tensors)
    if not pairs and not any("adapter" in name and "ptuning" not in name for name in unused):
        raise _invalid(archive, "holds no LoRA tensors. Is it a base model or a prompt table?")
    alpha, complaints = _settings(archive)
    if spec.encoder:
        complaints.append("NeMo's adapters are supported on decoder-only models")
    if unused:
        complaints.append(f"these tensors are not those of a supported LoRA module: {some(unused)}")
    for (layer, module), pair in pairs.items():
        shapes = [tuple(pair[part].shape) if part in pair else () for part in ("in", "out")]
        if [len(shape) for shape in shapes] != [2, 2] or not 0 < shapes[0][0] == shapes[1][1]:
            complaints.append(f"linear_in and linear_out of {module} in layer {layer} do not match: {shapes}")
            break
    refuse_all("INVALID_ADAPTER", archive.label, complaints)
    lora = {}
    for (layer, module), pair in pairs.items():
        a, b = pair["in"].read().float(), pair["out"].read().float()
        whole = LoraModule(a, b if alpha is None else b * (alpha / len(a)))
        for name, part in _unfused(module, whole, spec.decoder, weights.slices):
            lora[ModuleKey("decoder", layer, name)] = part
    return lora


def read_tables(path: Path) -> dict[str, PromptTable]:
    """By task. The other tensors are the encoder that training used to compute the tables."""
    archive = open_archive(path)
    stages = rank_files(archive)
    # Every rank of the first stage has the whole table.
    first_rank = archive.under(stages[0][0].rpartition("/")[0]) if stages and "/" in stages[0][0] else archive
    tables = {}
    for name, tensor in read_weights(first_rank).tensors.items():
        if match := _TABLE.fullmatch(name):
            rows = tensor.read().float()
            if not rows.any():
                raise _invalid(
                    archive, f"has only zeros in {name}. NeMo fills it in a validation pass; save after one."
                )
            tables[match["task"] or _ONLY_TASK] = PromptTable(rows.numpy().copy(), positioned=False)
    if not tables:
        raise _invalid(archive, "holds no p-tuning table. Is it a base model or a LoRA adapter?")
    return tables


def _invalid(archive: Archive, problem: str) -> InvalidArgument:
    return InvalidArgument("INVALID_ADAPTER", f"{archive.label} {problem}")


def _pairs(tensors: Mapping[str, LazyTensor]) -> tuple[dict[tuple[int, str], dict[str, LazyTensor]], list[str]]:
    pairs: dict[tuple[int, str], dict[str, LazyTensor]] = {}
    unused = []
    for name, tensor in tensors.items():
        match = _LORA_TENSOR.fullmatch(name)
        if match and match[2] in _MODULES:
            pairs.setdefault((int(match[1]), _MODULES[match[2]]), {})[match[3]] = tensor
        else:
            unused.append(name)
    return pairs, unused


def _settings(archive: Archive) -> tuple[float | None, list[str]]:
    """Alpha (None for a scale of 1), and whatever stands in the way."""
    complaints = []
    settings: Mapping[str, Any]
    if NEMO2_CONFIG in archive.names:
        settings = section(archive.yaml(NEMO2_CONFIG), "model_transform")
        if class_name(settings) != "LoRA":
            complaints.append(
                f"model_transform in context/model.yaml is {class_name(settings)}; only LoRA is supported"
            )
        elif "alpha" not in settings:
            complaints.append("model_transform in context/model.yaml has no alpha, so the scale is unknown")
    else:
        settings = section(section(archive.yaml(NEMO1_CONFIG), "peft"), "lora_tuning")
        if settings.get("weight_tying"):
            complaints.append("peft.lora_tuning.weight_tying is not supported")
    alpha = settings.get("alpha")
    if alpha is not None and not (isinstance(alpha, int | float) and math.isfinite(alpha)):
        complaints.append(f"alpha is {alpha!r}, not a number")
    return alpha, complaints


def _unfused(module: str, lora: LoraModule, spec: StackSpec, slices: int) -> Iterator[tuple[str, LoraModule]]:
    # Megatron's layers are all alike.
    attention, feed_forward = spec.blocks(Attention)[0], spec.blocks(FeedForward)[0]
    if module == "qkv":
        _check_outputs(module, lora, attention.query_size + 2 * attention.kv_size)
        for part, rows in zip("qkv", qkv_rows(attention, attention.num_kv_heads), strict=True):
            yield f"attn_{part}", lora.rows(rows)
    elif module == "fc1" and feed_forward.gated:
        _check_outputs(module, lora, 2 * feed_forward.intermediate_size, 2 * slices)
        for index, name in enumerate(("mlp_h_to_4h", "mlp_gate")):
            yield name, lora.rows(gated_half(torch.arange(len(lora.b)), index, slices))
    else:
        yield "mlp_h_to_4h" if module == "fc1" else module, lora


def _check_outputs(module: str, lora: LoraModule, expected: int, parts: int = 1) -> None:
    if len(lora.b) != expected or expected % parts:
        raise InvalidArgument(
            "ADAPTER_DOES_NOT_FIT",
            f"The adapter of {module} has {len(lora.b)} outputs where the model has {expected}. "
            "Was it trained on another base model?",
        )

"""Writes NeMo checkpoints in every layout, from a model that the Hugging Face reader has converted."""

import itertools
import json
import re
import shutil
import tarfile
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint
import yaml

from builder_service.convert import plan_conversion
from model_formats.trtllm.config import uniform
from service_core.options.build import BuildOptions

SAMPLES = Path(__file__).parents[1] / "data" / "checkpoints"
_MODULES = {
    "attention_norm.": "self_attention.linear_qkv.layer_norm_",
    "attention.o_proj.": "self_attention.linear_proj.",
    "mlp_norm.": "mlp.linear_fc1.layer_norm_",
    "mlp.router.": "mlp.router.",
    "mlp.down_proj.": "mlp.linear_fc2.",
    "embedding.": "embedding.word_embeddings.",
    "position_embedding.": "embedding.position_embeddings.",
    "final_norm.": "decoder.final_layernorm.",
    "head.": "output_layer.",
}


def converted(path, **options):
    """The plan, and the values of its tensors."""
    plan = plan_conversion(path, BuildOptions(**options))
    stacks = plan.tensors.items()
    return plan, {f"{key}{name}": lazy.read().float() for key, stack in stacks for name, lazy in stack.items()}


def interleave(q, k, v, groups):
    return torch.cat(
        [part for group in zip(q.chunk(groups), k.chunk(groups), v.chunk(groups), strict=True) for part in group]
    )


def megatron_state(spec, tensors, centred=False):
    """Numbered layers, without a prefix. Experts have a leading axis."""
    spec, state = uniform(spec), {}
    for name, tensor in tensors.items():
        layer, module, suffix = re.fullmatch(r"(layers\.\d+\.)?(.*\.)(\w+)", name).groups("")
        if module == "attention.q_proj.":
            key = "self_attention.linear_qkv."
            tensor = interleave(
                *(tensors[f"{layer}attention.{part}_proj.{suffix}"] for part in "qkv"), spec.num_kv_heads
            )
        elif module == ("mlp.gate_proj." if spec.gated else "mlp.up_proj."):
            key = "mlp.linear_fc1."
            if spec.gated:
                tensor = torch.cat([tensor, tensors[f"{layer}mlp.up_proj.{suffix}"]], 1 if spec.moe else 0)
        elif module in _MODULES and not (module == "head." and spec.tied_head):
            key = _MODULES[module]
        else:
            continue
        if spec.moe:
            key = key.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
            key = key.replace("mlp.linear_fc", "mlp.experts.experts.linear_fc")
        is_scale = centred and module.endswith("norm.") and suffix == "weight"
        state[f"{layer and 'decoder.' + layer}{key}{suffix}"] = (tensor - 1 if is_scale else tensor).contiguous()
    return state


def nemo1_config(spec, **keys):
    spec = uniform(spec)
    return {
        "mcore_gpt": True,
        "num_layers": spec.num_layers,
        "hidden_size": spec.hidden_size,
        "ffn_hidden_size": spec.intermediate_size,
        "num_attention_heads": spec.num_heads,
        "num_query_groups": None if spec.num_kv_heads == spec.num_heads else spec.num_kv_heads,
        "kv_channels": None if spec.head_size * spec.num_heads == spec.hidden_size else spec.head_size,
        "encoder_seq_length": spec.max_positions,
        "max_position_embeddings": "${.encoder_seq_length}",
        "layernorm_epsilon": spec.norm_epsilon,
        "precision": "32-true",
        **({} if spec.tied_head else {"share_embeddings_and_output_weights": False}),
        **keys,
    }


def stacked(state):
    layers = {}
    for key, tensor in state.items():
        layers.setdefault(re.sub(r"layers\.\d+\.", "layers.", key), []).append(tensor)
    return {key: torch.stack(parts) if ".layers." in key else parts[0] for key, parts in layers.items()}


def write_torch_dist(folder, state):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        extras = {"optimizer.state.exp_avg": torch.zeros(2), "model.decoder._extra_state/shard_0_1": "statistics"}
        torch.distributed.checkpoint.save(state | extras, checkpoint_id=folder, no_dist=True)
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')


def write_zarr(folder, state):
    """In chunks that mostly do not divide the tensor."""
    for key, tensor in state.items():
        (folder / key).mkdir(parents=True)
        steps = [size // 2 + 1 for size in tensor.shape]
        header = {"shape": tensor.shape, "chunks": steps, "dtype": "<f4", "order": "C", "compressor": None}
        (folder / key / ".zarray").write_text(json.dumps(header))
        for cell in itertools.product(*(range(1 + (size > 2)) for size in tensor.shape)):
            part = tensor[tuple(slice(i * step, (i + 1) * step) for i, step in zip(cell, steps, strict=True))]
            chunk = torch.zeros(steps)
            chunk[tuple(map(slice, part.shape))] = part
            (folder / key / ".".join(map(str, cell))).write_bytes(chunk.numpy().tobytes())
    (folder / "metadata.json").write_text('{"sharded_backend": "zarr"}')


def rank_slice(key, tensor, rank, ranks, gated):
    if re.search(r"linear_fc1\.(weight|bias)", key) and gated:
        return torch.cat([half.chunk(ranks)[rank] for half in tensor.chunk(2)])
    if re.search(r"(linear_qkv|linear_fc1|word_embeddings|output_layer)\.(weight|bias)", key):
        return tensor.chunk(ranks)[rank]
    return tensor.chunk(ranks, 1)[rank] if re.search(r"(linear_proj|linear_fc2)\.weight", key) else tensor


def rank_states(spec, state, tp, pp):
    """By folder. Experts are separate modules, and the last stage has its own copy of a tied head."""
    state = dict(state)
    for key in [key for key in state if "experts.experts" in key]:
        for expert, tensor in enumerate(state.pop(key)):
            state[key.replace("experts.experts", f"experts.local_experts.{expert}")] = tensor
    if pp > 1:
        state.setdefault("output_layer.weight", state["embedding.word_embeddings.weight"])
    states = {}
    for (key, tensor), rank in itertools.product(state.items(), range(tp)):
        stage = 0 if key.startswith("embedding") else pp - 1
        if layer := re.match(r"decoder\.layers\.(\d+)", key):
            stage, local = divmod(int(layer[1]), spec.num_layers // pp)
            key = key.replace(layer[0], f"decoder.layers.{local}")
        name = f"tp_rank_{rank:02}_pp_rank_{stage:03}" if pp > 1 else f"mp_rank_{rank:02}" if tp > 1 else ""
        states.setdefault(name, {})[key] = rank_slice(key, tensor, rank, tp, uniform(spec).gated).clone()
    return states


def pre_mcore(state):
    """The names before Megatron Core."""
    renames = {
        "decoder.": "encoder.",
        "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
        "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
        "linear_qkv": "query_key_value",
        "linear_proj": "dense",
        "linear_fc1": "dense_h_to_4h",
        "linear_fc2": "dense_4h_to_h",
    }
    for old, new in renames.items():
        state = {key.replace(old, new): tensor for key, tensor in state.items()}
    return {f"language_model.{key}": tensor for key, tensor in state.items()}


def write_ranks(folder, states):
    for name, state in states.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        torch.save({f"model.{key}": tensor for key, tensor in state.items()}, folder / name / "model_weights.ckpt")


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model_config.yaml").write_text(yaml.safe_dump(config))


def pack(folder, path, mode="w", top="."):
    def undated(member):
        """So that seeded damage meets the same bytes in every run."""
        member.mtime = 0
        return member

    with tarfile.open(path, mode) as tar:
        tar.add(folder, top, filter=undated)
    return path


def unpacked_sample(name, folder, **changes):
    """A sample archive as a folder, with other values in its config."""
    with tarfile.open(SAMPLES / name) as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(tar.extractfile(member).read())
    write_config(folder, yaml.safe_load((folder / "model_config.yaml").read_text()) | changes)
    return folder


def nemo2_sample(folder, model=None, **changes):
    shutil.copytree(SAMPLES / "llama" / "nemo2", folder)
    document = yaml.safe_load((folder / "context" / "model.yaml").read_text())
    document["config"] |= changes
    (folder / "context" / "model.yaml").write_text(yaml.safe_dump(document | (model or {})))
    return folder

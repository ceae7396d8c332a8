"""PEFT folders written directly, for content that PEFT would not make or would be slow to."""

import json

import torch
from safetensors.torch import load_file, save_file

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
_MODULE_IDS = {"q_proj": 1, "k_proj": 2, "v_proj": 3, "o_proj": 4, "gate_proj": 5, "down_proj": 6, "up_proj": 7}
_MODULE_IDS |= {"qkv_proj": 0, "gate_up_proj": 18}


def write_peft(folder, tensors, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 2} | config))
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "adapter_model.safetensors"
    )
    return folder


def packed(model):
    """The `lora_weights` and `lora_config` that TensorRT-LLM's converter makes of a PEFT model."""
    rows, config = [], []
    for path, module in model.named_modules():
        if hasattr(module, "lora_A"):
            a, b = module.lora_A["default"].weight, module.lora_B["default"].weight * module.scaling["default"]
            *_, layer, _, name = path.split(".")
            b = torch.cat(b.chunk(2)[::-1]) if name == "gate_up_proj" else b
            rows.append(torch.cat([a.flatten(), b.flatten()]).detach())
            config.append([_MODULE_IDS[name], int(layer), len(a), 0])
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).numpy(), torch.tensor(config).int().numpy()


def random_peft(base, folder, seed):
    """Of rank `4 * seed + 1` on every matrix in the layers of a Llama or T5; DoRA if `seed` is odd."""
    generator, rank, dora, tensors = torch.Generator().manual_seed(seed), 4 * seed + 1, bool(seed % 2), {}
    for name, weight in load_file(base / "model.safetensors").items():
        if weight.ndim == 2 and (".layers." in name or ".block." in name) and "relative" not in name:
            path = name.removesuffix(".weight")
            tensors[f"{path}.lora_A.weight"] = torch.randn(rank, weight.shape[1], generator=generator) * 0.1
            tensors[f"{path}.lora_B.weight"] = torch.randn(len(weight), rank, generator=generator) * 0.1
            tensors |= {f"{path}.lora_magnitude_vector": weight.norm(dim=1)} if dora else {}
    return write_peft(folder, tensors, use_dora=dora)

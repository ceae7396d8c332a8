"""PEFT folders written directly, for content that PEFT would not make or would be slow to."""

import json

from safetensors.torch import save_file

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def write_peft(folder, tensors, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 2} | config))
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "adapter_model.safetensors"
    )
    return folder

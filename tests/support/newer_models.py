"""Forms of the tiny gpt-oss and Gemma 4 that their publishers also offer."""

import pytest
import torch

from tests.convert.helpers import edit_json, edit_weights
from tests.support.tiny_models import DECODERS, VOCAB_SIZE

needs_gemma4 = pytest.mark.skipif("gemma4" not in DECODERS, reason="this transformers has no Gemma 4")
# As E2B: embeddings for each layer, and layers that share keys and values.
SMALL_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "attention_k_eq_v": False,
    "enable_moe_block": False,
}


def in_mxfp4(folder):
    """Give a gpt-oss random experts in the published layout."""

    def pack(tensors):
        torch.manual_seed(0)
        for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(121, 124, groups, dtype=torch.uint8)

    edit_weights(folder, pack)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": []})
    return folder

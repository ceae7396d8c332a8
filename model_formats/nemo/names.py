"""One name for each Megatron tensor, whichever generation of NeMo saved it."""

import re

_WRAPPERS = re.compile(r"^(?:(?:state_dict|model|module|language_model)\.)+")
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        # Before Megatron Core.
        r"^encoder\.": "decoder.",
        r"^word_embeddings\.": "output_layer.",
        r"\.self_attention\.query_key_value\.": ".self_attention.linear_qkv.",
        r"\.self_attention\.dense\.": ".self_attention.linear_proj.",
        r"\.mlp\.dense_h_to_4h": ".mlp.linear_fc1",
        r"\.mlp\.dense_4h_to_h\.": ".mlp.linear_fc2.",
        r"^(decoder\..*)\.post_attention_layernorm\.": r"\1.pre_mlp_layernorm.",
        # Transformer Engine fuses a norm into the linear map that follows it.
        r"\.self_attention\.linear_qkv\.layer_norm_": ".input_layernorm.",
        r"\.mlp\.linear_fc1\.layer_norm_": ".pre_mlp_layernorm.",
        r"\.mlp\.experts\.local_experts\.": ".mlp.experts.",
        r"\.mlp\.experts\.(linear_fc[12])\.(weight|bias)(\d+)$": r".mlp.experts.\3.\1.\2",
    }.items()
]
EMBEDDING = "embedding.word_embeddings.weight"
LAYER = re.compile(r"decoder\.layers\.(\d{1,9})\.(.*)", re.DOTALL)


def canonical_name(key: str) -> str:
    name = _WRAPPERS.sub("", key)
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name

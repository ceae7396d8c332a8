"""Whether a source's numbers describe a model that can exist, checked before anything is sized by them."""

from model_formats.generation_defaults import GenerationDefaults
from model_formats.spec.rope import LongRopeScaling
from model_formats.spec.stack import StackSpec

_LIMITS = {
    "num_layers": 1024,
    "num_heads": 4096,
    "head_size": 1024,
    "hidden_size": 2**17,
    "intermediate_size": 2**20,
    "vocab_size": 2**22,
    "max_positions": 2**24,
}
_MAX_EXPERTS = 1024


def size_complaints(spec: StackSpec) -> list[str]:
    sizes = {name: (getattr(spec, name), limit) for name, limit in _LIMITS.items()}
    if spec.moe:
        sizes["num_experts"] = spec.moe.num_experts, _MAX_EXPERTS
    return [
        f"the model's {name} is {size}, outside the supported 1 to {limit}"
        for name, (size, limit) in sizes.items()
        if not 1 <= size <= limit
    ]


def spec_complaints(spec: StackSpec) -> list[str]:
    complaints = []
    if spec.num_heads % spec.num_kv_heads:
        complaints.append(f"{spec.num_kv_heads} key-value heads do not divide {spec.num_heads} attention heads")
    if spec.moe and spec.moe.top_k > spec.moe.num_experts:
        complaints.append(f"a token cannot choose {spec.moe.top_k} of {spec.moe.num_experts} experts")
    if spec.relative and not 4 <= spec.relative.num_buckets < 2 * spec.relative.max_distance:
        complaints.append("relative attention needs at least 4 buckets, and fewer than twice its maximum distance")
    if rope := spec.rope:
        if rope.dim % 2 or not 0 < rope.dim <= spec.head_size:
            complaints.append(f"rotary positions cannot turn {rope.dim} of a head's {spec.head_size} channels")
        if isinstance(scaling := rope.scaling, LongRopeScaling) and {rope.dim // 2} != {
            len(scaling.short_factors),
            len(scaling.long_factors),
        }:
            complaints.append(f"LongRoPE needs {rope.dim // 2} short factors and as many long ones")
    return complaints


def generation_complaints(defaults: GenerationDefaults, decoder: StackSpec) -> list[str]:
    """End tokens are left out: one beyond the vocabulary is merely never produced."""
    complaints = []
    if decoder.cross_attention and defaults.decoder_start_id is None:
        complaints.append("the model names no token for its decoder to start from; set decoder_start_token_id")
    forced = (defaults.decoder_start_id, defaults.forced_first_id, defaults.forced_last_id)
    if outside := [token for token in forced if token is not None and token >= decoder.vocab_size]:
        complaints.append(f"the generation settings force the ids {outside}, beyond the {decoder.vocab_size} tokens")
    return complaints

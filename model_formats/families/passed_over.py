"""What a publisher's code or vLLM honours and transformers passes over, so that no verification can see it."""

from dataclasses import replace

from model_formats.families.hf_config import HfConfig, Mapped
from model_formats.families.llama_like import text_config

_ORIGINAL = "original_max_position_embeddings"


def within_plain_attention(mapped: Mapped, whole: HfConfig) -> Mapped:
    """Some keys change attention only in a long sequence. The model is exact up to there, and ends there."""
    config, spec = text_config(whole), mapped.decoder.spec
    chunks, rope = config.section("dual_chunk_attention_config"), config.rope_block()
    lengths = {
        "dual_chunk_attention_config": min(chunks.size(key, spec.max_positions) for key in ("chunk_size", _ORIGINAL))
    }
    # The modules of Mistral's newer types scale their queries themselves.
    if not spec.hf_model:
        lengths["llama_4_scaling"] = config.section("llama_4_scaling").size(_ORIGINAL, spec.max_positions)
        if rope.values.get("llama_4_scaling_beta"):
            lengths["llama_4_scaling_beta"] = rope.size(_ORIGINAL, spec.max_positions)
    key, length = min(lengths.items(), key=lambda item: item[1])
    if length >= spec.max_positions:
        return mapped
    note = (
        f"config.json's {key} changes attention beyond {length} tokens and is not applied, so the model has "
        f"{length} positions here, not {spec.max_positions}."
    )
    return replace(mapped, decoder=mapped.decoder.with_spec(max_positions=length), notes=(*mapped.notes, note))


def own_code_notes(config: HfConfig) -> list[str]:
    """Most such code is what transformers later took in, so it is no reason to refuse."""
    classes = {str(own) for loader, own in config.section("auto_map").values.items() if loader.startswith("AutoModel")}
    note = (
        f"config.json's auto_map names code of its own ({', '.join(sorted(classes)):.200}), which is not run. The "
        f"model is computed as any {config.values.get('model_type')} is, and verification cannot tell if that differs."
    )
    return [note] if classes else []

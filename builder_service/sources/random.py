"""`random:<shape>`: a model's config and a made-up tokenizer without weights, so that a benchmark needs no download."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from builder_service.sources.base import Source
from builder_service.sources.vocabulary.converted import Converted
from model_formats.families.hf_config import HfConfig
from model_formats.families.registry import map_model
from model_formats.families.rules import Stack
from model_formats.generation_defaults import GenerationDefaults
from model_formats.spec.weight_formats import FORMATS, Float, Packed
from service_core.errors import NotFound
from service_core.options.build import BuildOptions

_SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
_PAD, _BOS, _END = range(3)
_CHAT_TEMPLATE = "<s>{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


def _llama(vocabulary: int, hidden: int, inner: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    return sizes | {"model_type": "llama", "num_attention_heads": heads, "num_key_value_heads": kv_heads}


def _flan_t5(vocabulary: int, hidden: int, inner: int, layers: int, heads: int) -> dict[str, Any]:
    sizes = {"vocab_size": vocabulary, "d_model": hidden, "d_ff": inner, "num_layers": layers, "num_heads": heads}
    return sizes | {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


_LLAMA3_ROPE = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_LLAMA3_POSITIONS = {
    "max_position_embeddings": 131072,
    "rope_theta": 5e5,
    "rope_scaling": {"type": "llama3", **_LLAMA3_ROPE},
}
_DEEPSEEK_ROPE = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
_DEEPSEEK_ROPE |= {"mscale": 0.707, "mscale_all_dim": 0.707}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": _llama(128256, 4096, 14336, 32, 32, 8) | _LLAMA3_POSITIONS,
    "llama-3.1-70b": _llama(128256, 8192, 28672, 80, 64, 8) | _LLAMA3_POSITIONS,
    "mixtral-8x7b": _llama(32000, 4096, 14336, 32, 32, 8)
    | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "max_position_embeddings": 32768},
    "gemma-2-9b": _llama(256000, 3584, 14336, 42, 16, 8)
    | {"model_type": "gemma2", "head_dim": 256, "sliding_window": 4096, "max_position_embeddings": 8192},
    "gemma-3-27b": _llama(262208, 5376, 21504, 62, 32, 16)
    | {"model_type": "gemma3_text", "head_dim": 128, "sliding_window": 1024, "query_pre_attn_scalar": 168},
    "qwen3-30b-a3b": _llama(151936, 2048, 6144, 48, 32, 4)
    | {"model_type": "qwen3_moe", "head_dim": 128, "max_position_embeddings": 40960, "rope_theta": 1e6}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "deepseek-v2-lite": _llama(102400, 2048, 10944, 27, 16, 16)
    | {"model_type": "deepseek_v2", "max_position_embeddings": 163840, "rope_scaling": _DEEPSEEK_ROPE}
    | {"q_lora_rank": None, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "first_k_dense_replace": 1},
    "gpt-oss-20b": _llama(201088, 2880, 2880, 24, 64, 8)
    | {"model_type": "gpt_oss", "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
    "qwen3.5-9b": _llama(248320, 4096, 12288, 32, 16, 4)
    | {"model_type": "qwen3_5_text", "max_position_embeddings": 262144, "rope_theta": 1e7},
    "smollm2-135m": _llama(49152, 576, 1536, 30, 9, 3)
    | {"max_position_embeddings": 8192, "rope_theta": 1e5, "tie_word_embeddings": True},
    "flan-t5-large": _flan_t5(32128, 1024, 2816, 24, 16),
    "tiny-llama": _llama(512, 128, 256, 2, 4, 2),
    "tiny-mixtral": _llama(512, 128, 64, 2, 4, 2)
    | {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 2},
    "tiny-t5": _flan_t5(512, 128, 256, 2, 2),
}
# Formats that only a source can have.
_PUBLISHED_FORMATS = {
    "llama-3.1-8b-fp8-block": Packed(codes="fp8", group=128, inputs="group"),
}
SHAPES |= dict.fromkeys(_PUBLISHED_FORMATS, SHAPES["llama-3.1-8b"])


def open_source(shape: str, options: BuildOptions) -> Source:
    if shape not in SHAPES:
        raise NotFound("UNKNOWN_SHAPE", f"There is no random model {shape!r}. The shapes are {', '.join(SHAPES)}.")
    mapped = map_model(HfConfig(SHAPES[shape]), {}, options.implementation)

    format = FORMATS[options.quantization] if options.quantization else _PUBLISHED_FORMATS.get(shape, Float())

    def drawn(stack: Stack) -> Stack:
        spec = stack.spec.with_floats_as(format).with_kv_cache(options.kv_cache_quantization)
        dtype = "float32" if shape.startswith("tiny") else "bfloat16"
        return stack.with_spec(layers=spec.layers, int8_head=spec.int8_head, random_weights=True, dtype=dtype)

    unusable = [name for name in ("tokenizer", "merge_lora", "calibration_prompts") if getattr(options, name)]
    return Source(
        format="random",
        decoder=drawn(mapped.decoder),
        encoder=mapped.encoder and drawn(mapped.encoder),
        tensors={},
        generation=GenerationDefaults(end_ids=(_END,), pad_id=_PAD, decoder_start_id=_PAD),
        write_tokenizer=lambda folder: _tokenizer(mapped.decoder.spec.vocab_size, bool(mapped.encoder)).write(folder),
        complaints=[f"{name} has no meaning for a random model" for name in unusable],
    )


def _tokenizer(size: int, for_encoder: bool) -> Converted:
    """Encodes any text byte by byte. Every further id decodes to a word, as costly to stream as a real one."""
    pieces = [*_SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"Ġ{index:x}" for index in range(len(pieces), size)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.add_special_tokens(list(_SPECIAL_TOKENS.values()))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    converted = Converted(tokenizer, {**_SPECIAL_TOKENS, "chat_template": _CHAT_TEMPLATE})
    converted.frame_prompts(first=None if for_encoder else _BOS, last=_END if for_encoder else None)
    return converted

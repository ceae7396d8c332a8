"""The `config.json` beside an engine. It is the truth about the engine, since a build overrides flags silently."""

import math
from pathlib import Path
from typing import Any

import msgspec

from service_core.errors import InvalidArgument
from service_core.options.build import Dtype, Limits
from service_core.textfiles import read_json

# By the values of TensorRT-LLM's `SpeculativeDecodingMode`.
_SPECULATION = {1: None, 2: "external drafts", 4: "medusa", 8: "lookahead", 16: "redrafter", 32: "eagle"}
_GATED_ACTIVATIONS = ("swiglu", "fast-swiglu", "geglu", "gegelu")


class Mapping(msgspec.Struct, frozen=True):
    world_size: int = 1
    tp_size: int = 1
    pp_size: int = 1


class RuntimeDefaults(msgspec.Struct, frozen=True):
    max_attention_window: list[int] | None = None


class Quantization(msgspec.Struct, frozen=True):
    kv_cache_quant_algo: str | None = None


class Model(msgspec.Struct, frozen=True):
    architecture: str
    dtype: Dtype
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_size: int | None = None
    hidden_act: str = "gelu"
    intermediate_size: int | None = None
    num_eagle_layers: int = 0
    embedding_scale: float | None = None
    embedding_multiplier: float | None = None
    bias: bool | None = None
    attn_bias: bool | None = None
    mlp_bias: bool | None = None
    mapping: Mapping = Mapping()
    runtime_defaults: RuntimeDefaults | None = None
    quantization: Quantization | None = None

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def kv_bytes(self) -> int:
        """Of one token in one layer on one rank."""
        heads = math.ceil((self.num_key_value_heads or self.num_attention_heads) / self.mapping.tp_size)
        itemsize = 1 if self.quantization and self.quantization.kv_cache_quant_algo else self.itemsize
        return 2 * heads * (self.head_size or self.hidden_size // self.num_attention_heads) * itemsize

    @property
    def is_recurrent(self) -> bool:
        return self.architecture in ("MambaForCausalLM", "RecurrentGemmaForCausalLM")

    @property
    def has_attention(self) -> bool:
        return self.architecture != "MambaForCausalLM"

    @property
    def table_scale(self) -> float:
        """The engine multiplies its embeddings by this, a prompt table's rows included."""
        if self.architecture.startswith("Gemma"):
            return math.sqrt(self.hidden_size)
        return self.embedding_scale or self.embedding_multiplier or 1.0

    def has_bias(self, lora_module: str) -> bool:
        return bool(self.bias or (self.attn_bias if lora_module.startswith("attn") else self.mlp_bias))

    def lora_gaps(self) -> dict[tuple[str, ...], str]:
        """The modules whose adapters TensorRT-LLM 1.2 would refuse, drop or cut wrongly, and why."""
        attention, halves = ("attn_q", "attn_k", "attn_v", "attn_dense"), ("mlp_h_to_4h", "mlp_gate")
        experts = "moe_h_to_4h", "moe_gate", "moe_4h_to_h", "moe_router"
        gaps: dict[tuple[str, ...], str] = {experts: "only the native backend serves adapters of experts"}
        if self.dtype == "float32":
            return gaps | {(*attention, *halves, "mlp_4h_to_h"): "its LoRA kernels need float16 or bfloat16"}
        if self.head_size and self.head_size * self.num_attention_heads != self.hidden_size:
            gaps[("attn_dense",)] = "it takes the heads together to be as wide as the hidden size"
        if (self.num_key_value_heads or self.num_attention_heads) < self.mapping.tp_size:
            gaps[("attn_k", "attn_v")] = "it cannot split an adapter over more ranks than key-value heads"
        if self.architecture.startswith("Phi3"):
            gaps[halves] = "its Phi-3 has one matrix for both halves of the MLP"
        return gaps


class Plugins(msgspec.Struct, frozen=True):
    gpt_attention_plugin: str | None = None
    gemm_plugin: str | None = None
    lora_plugin: str | None = None
    dora_plugin: bool | None = False
    context_fmha: bool = False
    use_paged_context_fmha: bool = False
    remove_input_padding: bool = False
    multiple_profiles: bool = False
    reduce_fusion: bool = False
    tokens_per_block: int = 32


class Lora(msgspec.Struct, frozen=True):
    max_lora_rank: int = 0
    lora_target_modules: list[str] | None = None


class Build(msgspec.Struct, frozen=True):
    max_batch_size: int
    max_input_len: int
    max_seq_len: int
    max_num_tokens: int
    plugin_config: Plugins
    max_beam_width: int = 1
    opt_num_tokens: int | None = None
    max_encoder_input_len: int = 1
    max_prompt_embedding_table_size: int = 0
    kv_cache_type: str | None = None
    gather_context_logits: bool = False
    weight_streaming: bool = False
    speculative_decoding_mode: int = 1
    max_draft_len: int = 0
    lora_config: Lora = Lora()


class EngineConfig(msgspec.Struct, frozen=True, rename={"model": "pretrained_config", "build": "build_config"}):
    version: str
    model: Model
    build: Build

    @property
    def plugins(self) -> Plugins:
        return self.build.plugin_config

    @property
    def speculation(self) -> str | None:
        return _SPECULATION.get(self.build.speculative_decoding_mode, "an unknown kind")

    @property
    def lora_targets(self) -> tuple[str, ...]:
        """The modules on which an adapter takes effect. A fused gated MLP ignores one half without the other."""
        targets = self.build.lora_config.lora_target_modules or [] if self.plugins.lora_plugin else []
        halves = {"mlp_h_to_4h", "mlp_gate"}
        gated = self.model.hidden_act in _GATED_ACTIVATIONS or not self.model.architecture.startswith(("GPT", "PhiFor"))
        if gated and ("mlp_gate_up" in targets or not halves.issubset(targets)):
            targets = [target for target in targets if target not in halves]
        return tuple(name for name in targets if not any(name in gap for gap in self.model.lora_gaps()))

    def longest_prompt(self, chunked: bool, step_tokens: int | None = None) -> int:
        """The decoder's limit, as TensorRT-LLM's executor derives it."""
        if chunked:
            return self.build.max_seq_len - 1
        if self.plugins.context_fmha:
            return min(self.build.max_seq_len - 1, step_tokens or self.build.max_num_tokens)
        return min(self.build.max_seq_len - 1, self.build.max_input_len)


class Engines(msgspec.Struct, frozen=True):
    """One engine in a folder, or two in its `encoder` and `decoder`."""

    decoder: EngineConfig
    encoder: EngineConfig | None = None

    @property
    def ranks(self) -> int:
        return self.decoder.model.mapping.world_size

    @property
    def can_chunk(self) -> bool:
        decoder = self.decoder
        hindered = self.encoder or decoder.speculation or decoder.model.is_recurrent
        return decoder.plugins.use_paged_context_fmha and not hindered

    @property
    def score_bytes(self) -> int:
        """Of the working memory on each rank, what attention that is not fused takes."""
        first = self.encoder or self.decoder
        if first.plugins.context_fmha or not first.model.has_attention:
            return 0
        heads = first.model.num_attention_heads // first.model.mapping.tp_size
        return first.build.max_batch_size * unfused_score_bytes(heads, first.build.max_input_len)

    def limits(self) -> Limits:
        """The most that the engines can serve."""
        decoder, build = self.decoder, self.decoder.build
        # A speculative build adds room for its drafts to `max_seq_len`.
        drafts = build.max_draft_len + decoder.model.num_eagle_layers if decoder.speculation else 0
        length = build.max_seq_len - drafts
        plain = not self.encoder and not decoder.speculation
        targets = decoder.lora_targets if plain else ()
        return Limits(
            max_batch_size=min(build.max_batch_size, (self.encoder or decoder).build.max_batch_size),
            max_input_len=self._longest_input(length),
            max_output_len=length - 1,
            max_seq_len=length,
            max_beam_width=1 if decoder.speculation else build.max_beam_width,
            max_num_tokens=build.max_num_tokens,
            tokens_per_block=decoder.plugins.tokens_per_block,
            max_lora_rank=build.lora_config.max_lora_rank if targets else 0,
            lora_targets=targets,
            max_virtual_tokens=build.max_prompt_embedding_table_size // build.max_batch_size if plain else 0,
        )

    def _longest_input(self, length: int) -> int:
        if self.encoder is None:
            return min(length - 1, self.decoder.longest_prompt(self.can_chunk))
        encoder = self.encoder.build
        return min(encoder.max_input_len, encoder.max_num_tokens, self.decoder.build.max_encoder_input_len)

    def complaints(self) -> list[str]:
        """Why the C++ executor cannot serve these engines."""
        decoder = self.decoder
        found = {
            "its KV cache is not paged": not (decoder.build.kv_cache_type or "paged").lower().endswith("paged"),
            "it was built without --remove_input_padding": not all(
                engine.plugins.remove_input_padding for engine in (decoder, self.encoder or decoder)
            ),
            "it was built without --gpt_attention_plugin": (
                decoder.model.has_attention and not decoder.plugins.gpt_attention_plugin
            ),
            "a recurrent model cannot be built for beams (set max_beam_width=1)": decoder.model.is_recurrent
            and decoder.build.max_beam_width > 1,
            f"it speculates by {decoder.speculation}, and only medusa, eagle and lookahead are served": (
                decoder.speculation not in (None, "medusa", "eagle", "lookahead")
            ),
            "an encoder-decoder model cannot run in pipeline stages": (
                self.encoder and decoder.model.mapping.pp_size > 1
            ),
            "its encoder has --multiple_profiles": self.encoder and self.encoder.plugins.multiple_profiles,
            "its encoder and decoder differ in their ranks": (
                self.encoder and self.encoder.model.mapping != decoder.model.mapping
            ),
        }
        return [complaint for complaint, applies in found.items() if applies]


def unfused_score_bytes(heads: int, longest_input: int) -> int:
    """What an engine reserves for each sequence of its batch: every score, in the model's dtype and in float32."""
    return 8 * heads * longest_input**2


def read_engines(folder: Path) -> Engines:
    if (folder / "decoder").is_dir():
        return Engines(_read(folder / "decoder"), _read(folder / "encoder"))
    return Engines(_read(folder))


def narrowed(wanted: Limits, possible: Limits) -> Limits:
    """What was asked for, as far as the engines allow it."""
    lowest: dict[str, Any] = {
        name: min(getattr(wanted, name), getattr(possible, name))
        for name in Limits.__struct_fields__
        if name not in ("max_num_tokens", "tokens_per_block", "lora_targets")
    }
    targets = tuple(name for name in wanted.lora_targets or possible.lora_targets if name in possible.lora_targets)
    return msgspec.structs.replace(possible, lora_targets=targets, **lowest)


def _read(folder: Path) -> EngineConfig:
    try:
        return msgspec.convert(read_json(folder / "config.json"), EngineConfig)
    except msgspec.ValidationError as error:
        raise InvalidArgument(
            "ENGINE_CONFIG_MALFORMED", f"{folder.name}/config.json is not a TensorRT-LLM 1.2 engine's: {error}."
        ) from None

"""What a build may ask for, and the limits that it fixes. Field names follow `BuildOptions` in the protos."""

from typing import Annotated, Literal

import msgspec

Positive = Annotated[int, msgspec.Meta(ge=1)]
NonNegative = Annotated[int, msgspec.Meta(ge=0)]
Dtype = Literal["float32", "float16", "bfloat16"]
Task = Literal["generate", "embed", "classify", "rerank"]
# The value of `drafter` that is no location.
OWN_MTP = "mtp"


def tasks_of(task: Task | None) -> tuple[Task, ...]:
    """All that a model which was built for `task` can do. A reranker is a classifier with one label."""
    return ("classify", "rerank") if task == "rerank" else (task or "generate",)


class EngineOptions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Settings of `trtllm-build` that have no meaning for `native`."""

    gpu: str | None = None
    opt_num_tokens: Positive | None = None
    paged_context_fmha: bool | None = None
    paged_kv_cache: bool | None = None
    remove_input_padding: bool | None = None
    gpt_attention_plugin: str | None = None
    gemm_plugin: str | None = None
    multiple_profiles: bool | None = None
    reduce_fusion: bool | None = None
    gather_context_logits: bool | None = None
    gather_generation_logits: bool | None = None
    weight_streaming: bool | None = None
    dora: bool | None = None


class BuildOptions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`None` leaves the choice to the source model."""

    # `auto`, or a name in the table of backends, which checks it.
    backend: str = "auto"
    dtype: Dtype | None = None
    model_type: str | None = None
    tokenizer: str | None = None
    merge_lora: str | None = None
    word_tokenizer: Literal["moses", "space"] | None = None
    source_lang: str | None = None
    target_lang: str | None = None
    implementation: Literal["auto", "tuned", "transformers"] = "auto"
    # In a manifest, None is "generate", so that its digest is the same in every release.
    task: Task | None = None
    text_only: bool = False

    tp: Positive = 1
    pp: Positive = 1
    use_parallel_embedding: bool = False
    embedding_sharding_dim: Literal[0, 1] = 0
    use_embedding_sharing: bool = False
    implicit_relative_attention: bool = False
    skip_cross_kv: bool = False

    quantization: Literal["none", "int8", "int8-dynamic", "int4", "int4-gptq", "fp8", "fp8-dynamic"] | None = None
    kv_cache_quantization: Literal["fp8"] | None = None
    calibration_prompts: tuple[str, ...] = ()

    max_batch_size: Positive | None = None
    max_input_len: Positive | None = None
    max_output_len: Positive | None = None
    max_seq_len: Positive | None = None
    max_num_tokens: Positive | None = None
    max_beam_width: Positive | None = None
    tokens_per_block: Positive | None = None
    max_lora_rank: NonNegative = 0
    lora_targets: tuple[str, ...] = ()
    max_virtual_tokens: NonNegative = 0
    clamp_limits: bool = False
    drafter: str | None = None

    verify: bool = True
    max_loss: Annotated[float, msgspec.Meta(ge=0)] | None = None

    engine: EngineOptions = EngineOptions()


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """What an artifact can serve, with every default resolved."""

    max_batch_size: int
    # The prompt, or an encoder's source; virtual tokens count.
    max_input_len: int
    max_output_len: int
    # All that the decoder holds: prompt (or decoder prefix) and output.
    max_seq_len: int
    max_beam_width: int = 1
    # None leaves these two to the executor, which knows its device.
    max_num_tokens: int | None = None
    tokens_per_block: int | None = None
    max_lora_rank: int = 0
    lora_targets: tuple[str, ...] = ()
    max_virtual_tokens: int = 0

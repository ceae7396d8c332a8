"""How an artifact is served. Field names follow `LoadOptions` in the protos."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from service_core.options.build import NonNegative, Positive

Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]


class ExecutorOptions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Settings of TensorRT-LLM's executor that have no meaning for `native`."""

    multi_block_mode: bool | None = None
    context_fmha_fp32_acc: bool | None = None
    gpu_weights_fraction: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    use_gpu_direct_storage: bool | None = None
    medusa_choices: str | None = None
    eagle_choices: str | None = None
    lookahead_window: Positive | None = None
    lookahead_ngram: Positive | None = None
    lookahead_verification_set: NonNegative | None = None


class LoadOptions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """`None` leaves the choice to the executor."""

    # `auto`, or a name in the table of backends, which checks it.
    backend: str = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    device_ids: tuple[NonNegative, ...] = ()
    ranks: Annotated[int, msgspec.Meta(ge=1, le=64)] | None = None
    load_check: bool | None = None

    memory_fraction: Fraction | None = None
    kv_cache_fraction: Fraction | None = None
    kv_cache_tokens: Positive | None = None
    cross_kv_cache_fraction: Fraction | None = None
    max_batch_size: Positive | None = None
    max_num_tokens: Positive | None = None
    lora_slots: Positive | None = None
    lora_host_bytes: Positive | None = None
    kv_host_bytes: NonNegative = 0

    prefix_reuse: bool | None = None
    chunked_prefill: bool | None = None
    target_gap_seconds: Annotated[float, msgspec.Meta(ge=0, le=60)] | None = None
    cuda_graphs: bool | None = None
    overlap: bool | None = None
    prompt_lookup_tokens: Annotated[int, msgspec.Meta(ge=0, le=64)] = 0
    speculation: Literal["auto", "always", "off"] = "auto"
    max_draft_tokens: Annotated[int, msgspec.Meta(ge=1, le=16)] | None = None

    attention_window: Positive | None = None
    sink_tokens: NonNegative = 0

    allow_sleep: bool | None = None
    idle_seconds: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None = None

    dialect: str = "auto"
    split_reasoning: bool = False
    aliases: tuple[Annotated[str, msgspec.Meta(pattern=r"\A[^:\s]+\Z")], ...] = ()

    executor: ExecutorOptions = ExecutorOptions()

    @property
    def may_sleep(self) -> bool:
        """Without being asked to."""
        return self.idle_seconds is not None if self.allow_sleep is None else self.allow_sleep


# The front can honour these with any backend.
FRONT_ONLY = frozenset({"dialect", "split_reasoning", "aliases", "allow_sleep", "idle_seconds"})
# A backend that lacks one of these lists it as unapplied. It refuses any other option that it lacks.
SPEED_ONLY = frozenset(
    {"cross_kv_cache_fraction", "lora_slots", "lora_host_bytes", "executor"}
    | {"prefix_reuse", "chunked_prefill", "cuda_graphs", "overlap", "kv_host_bytes", "target_gap_seconds"}
    | {"prompt_lookup_tokens", "speculation", "max_draft_tokens"}
)


def given_options(options: msgspec.Struct) -> Iterator[str]:
    """The names of the options that differ from their defaults, such as `ranks` or `executor.eagle_choices`."""
    for field in msgspec.structs.fields(options):
        value = getattr(options, field.name)
        if isinstance(value, msgspec.Struct):
            yield from (f"{field.name}.{name}" for name in given_options(value))
        elif value != field.default:
            yield field.name

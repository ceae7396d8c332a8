"""Which of the options that `native` claims apply to one model, as it is built and loaded."""

from model_executors.native.backend import Native
from model_executors.native.cache.sizing import Sizes
from model_executors.native.model import Transformer
from model_executors.native.placement import Placement
from model_executors.native.speculation.choice import unapplied_speculation
from model_executors.native.speculation.drafter import Drafter
from model_executors.protocol import Capabilities
from service_core.errors import InvalidArgument
from service_core.options.build import Limits
from service_core.options.load import LoadOptions

_MAX_TOP_LOGPROBS = 100


def check_load_options(options: LoadOptions) -> None:
    if options.sink_tokens and options.attention_window is None:
        raise InvalidArgument("CONFLICTING_OPTIONS", "sink_tokens has no meaning without attention_window. Set both.")


def capabilities_of(
    model: Transformer,
    placement: Placement,
    sizes: Sizes,
    options: LoadOptions,
    processors: frozenset[str],
    drafter: Drafter | None,
) -> Capabilities:
    limits = sizes.limits
    offered = {
        "source": model.spec.encoder is not None,
        "encoder_output": model.spec.decoder.cross_attention,
        "pooling": model.spec.decoder.pooler is not None,
        "audio": model.spec.mel_bins > 0,
        "pictures": model.tower is not None,
        "lora": limits.max_lora_rank > 0,
        "prompt_table": limits.max_virtual_tokens > 0,
    }
    return Capabilities(
        device=",".join(placement.devices),
        device_reason=placement.why_cpu,
        limits=limits,
        fields=frozenset(field for field in Native.request_options if offered.get(field, True)),
        max_top_logprobs=min(_MAX_TOP_LOGPROBS, model.vocab_size),
        logits_processors=processors,
        unapplied_options=placement.unapplied
        | sizes.unapplied
        | _unapplied(model, options, limits, placement)
        | unapplied_speculation(options, drafter),
        crowded=sizes.crowded,
        drafter=drafter.kind if drafter else "",
    )


def _unapplied(model: Transformer, options: LoadOptions, limits: Limits, placement: Placement) -> dict[str, str]:
    unapplied = {}
    wants_graphs = placement.allows_graphs if options.cuda_graphs is None else options.cuda_graphs
    if wants_graphs and model.why_no_graphs:
        unapplied["cuda_graphs"] = model.why_no_graphs
    elif wants_graphs and not placement.allows_graphs:
        unapplied["cuda_graphs"] = "ranks share a GPU" if placement.on_gpu else "the model runs on the CPU"
    if options.target_gap_seconds and options.chunked_prefill is False:
        unapplied["target_gap_seconds"] = "prompts are not read in chunks"
    for name in ("lora_slots", "lora_host_bytes"):
        if getattr(options, name) and not limits.max_lora_rank:
            unapplied[name] = "the artifact was built without max_lora_rank"
    return unapplied

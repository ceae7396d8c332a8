"""A request's trace, made from its summary."""

import time
from collections.abc import Mapping

from runtime_service.requests.outputs import Summary
from service_core import tracing
from service_core.rpc.caller import Caller


def trace_request(caller: Caller, names: Mapping[str, str], outcome: str, summary: Summary) -> None:
    """Call it as the request ends. `names` are those of its line in the log."""
    end = time.time()
    arrival = end - summary.total_seconds
    offsets = {"queue": 0.0}
    if summary.queue_seconds:
        offsets["prefill"] = summary.queue_seconds
    if summary.first_token_seconds:
        offsets["decode"] = summary.first_token_seconds
    attributes: dict[str, str | int] = {
        "gen_ai.request.model": names["model"],
        "gen_ai.usage.input_tokens": summary.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": summary.cached_tokens,
        "gen_ai.usage.output_tokens": summary.output_tokens,
        "gen_ai.usage.reasoning.output_tokens": summary.reasoning_tokens,
        "enginehouse.artifact": summary.artifact,
        "enginehouse.weights_version": summary.weights_version,
        "enginehouse.tenant": caller.tenant,
        "enginehouse.outcome": outcome,
        **{f"enginehouse.{key}": names[key] for key in ("request_id", "side", "lora", "prompt_table")},
    }
    tracing.record(
        "request",
        {"traceparent": caller.traceparent, "tracestate": caller.tracestate},
        [tracing.Phase(name, arrival + offset) for name, offset in offsets.items()],
        end,
        attributes,
        summary.error.reason if summary.error else "",
    )

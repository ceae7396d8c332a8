"""What is counted and logged of a request that has ended."""

import logging

import msgspec

from runtime_service import metrics
from runtime_service.requests.outputs import Summary
from runtime_service.requests.traces import trace_request
from service_core import tracing
from service_core.logs import write_info
from service_core.rpc.caller import Caller

log = logging.getLogger(__name__)


class Usage(msgspec.Struct):
    """Names are filled in once they are known to exist, so that callers can make up no metric label and no log text."""

    request_id: str
    caller: Caller
    model: str = ""
    # `stable` or `canary`, while the model has a canary.
    side: str = ""
    lora: str = ""
    prompt_table: str = ""


def report(usage: Usage, outcome: str, summary: Summary, sequences: int) -> None:
    """Error messages stay out of the log, since they can quote the request."""
    who = usage.caller
    metrics.record_request(usage.model, outcome, summary, sequences)
    if who.tenant:
        metrics.record_tenant(usage.model, who.tenant, outcome, summary)
    if usage.side:
        metrics.record_side(usage.model, usage.side, outcome, summary, sequences)
    if tracing.enabled():
        trace_request(who, msgspec.structs.asdict(usage), outcome, summary)
    line = msgspec.structs.asdict(usage) | {
        "caller": who.name,
        "tenant": who.tenant,
        "outcome": outcome,
        "artifact": summary.artifact,
        "weights_version": summary.weights_version,
        "prompt_tokens": summary.prompt_tokens,
        "cached_tokens": summary.cached_tokens,
        "output_tokens": summary.output_tokens,
        "queue_seconds": round(summary.queue_seconds, 6),
        "first_token_seconds": round(summary.first_token_seconds, 6),
        "total_seconds": round(summary.total_seconds, 6),
    }
    write_info(log, "Request ended", line)

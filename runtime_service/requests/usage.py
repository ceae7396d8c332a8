"""What is counted and logged of a request that has ended."""

import logging

import msgspec

from runtime_service import metrics
from runtime_service.requests.outputs import Summary
from runtime_service.requests.traces import trace_request
from service_core import tracing
from service_core.rpc.caller import Caller

log = logging.getLogger(__name__)

_FIGURES = ("prompt_tokens", "cached_tokens", "output_tokens", "queue_seconds", "first_token_seconds", "total_seconds")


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
    if log.isEnabledFor(logging.INFO):
        names = msgspec.structs.asdict(usage) | {"caller": who.name, "tenant": who.tenant, "outcome": outcome}
        figures = {name: round(getattr(summary, name), 6) for name in _FIGURES}
        weights = {"artifact": summary.artifact, "weights_version": summary.weights_version}
        log.info("Request ended", extra=names | weights | figures)

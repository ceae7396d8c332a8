"""OpenTelemetry traces. Spans are written once their work has ended, from times that are kept anyway."""

import contextlib
import logging
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from service_core.errors import FailedPrecondition, InvalidArgument

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

# A receiver that is out of reach must not hold up a server's end.
_FLUSH_SECONDS = 3.0
# The SDK's own 2,048 would overflow when a large batch ends at once.
_QUEUED_SPANS = 32_768

_tracer: "Tracer | None" = None


class Phase(NamedTuple):
    name: str
    # Seconds since 1970. It lasts until the next phase begins.
    start: float


def enabled() -> bool:
    return _tracer is not None


@contextlib.contextmanager
def exporting(endpoint: str, service: str) -> Iterator[None]:
    """Without an endpoint, nothing is imported or recorded. The SDK reads its own `OTEL_*` variables."""
    global _tracer
    if not endpoint:
        yield
        return
    if not re.fullmatch(r"https?://(\[[0-9a-fA-F:]+\]|[\w.-]+):\d{1,5}/?", endpoint):
        message = "--otlp-endpoint must be http://HOST:PORT or https://HOST:PORT, of a receiver of OTLP over gRPC."
        raise InvalidArgument("INVALID_ADDRESS", message)
    try:
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError as error:
        message = f"--otlp-endpoint needs the extra `tracing`: install enginehouse[tracing] ({error})."
        raise FailedPrecondition("TRACING_UNAVAILABLE", message) from None
    # Its warnings would quote a caller's malformed header.
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
    # In this order, OTEL_SERVICE_NAME wins.
    resource = Resource.create({SERVICE_NAME: service}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint), max_queue_size=_QUEUED_SPANS))
    _tracer = provider.get_tracer("enginehouse")
    try:
        yield
    finally:
        _tracer = None
        flushing = threading.Thread(target=provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def record(
    name: str,
    parent: Mapping[str, str],
    phases: Sequence[Phase],
    end: float,
    attributes: Mapping[str, str | int | bool],
    error_reason: str = "",
) -> None:
    """A span from the first phase to `end`, with a child for each phase. `parent` has the caller's W3C headers.

    An error's message has no place here, since it can quote a request.
    """
    if (tracer := _tracer) is None:
        return
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    times = [int(seconds * 1e9) for seconds in (*(phase.start for phase in phases), end)]
    # Two machines' clocks may differ.
    times = [min(times[index:]) for index in range(len(times))]
    whole = tracer.start_span(
        name, TraceContextTextMapPropagator().extract(parent), trace.SpanKind.SERVER, start_time=times[0]
    )
    if not whole.is_recording():
        return
    whole.set_attributes({key: value for key, value in attributes.items() if value != ""})
    if error_reason:
        whole.set_attribute("error.type", error_reason)
        whole.set_status(trace.StatusCode.ERROR, error_reason)
    inside = trace.set_span_in_context(whole)
    for index, phase in enumerate(phases):
        tracer.start_span(phase.name, inside, start_time=times[index]).end(times[index + 1])
    whole.end(times[-1])

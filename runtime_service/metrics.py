"""The runtime's Prometheus metrics. None is touched for each token."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from model_executors.protocol import Stats
from runtime_service.requests.outputs import Summary

_SECONDS = tuple(step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5))

WORKER_FAILURES = Counter("enginehouse_worker_failures", "Workers that crashed or hung.", ["model"])
SLEEPS = Counter("enginehouse_sleeps", "Times that a model went to sleep, or on to disk.", ["model", "place", "cause"])
WAKES = Histogram("enginehouse_wake_seconds", "From a wake's demand to its end.", ["model", "place"], buckets=_SECONDS)
_REQUESTS = Counter("enginehouse_requests", "Requests by finish reason or error reason.", ["model", "outcome"])
_PROMPT_TOKENS = Counter("enginehouse_prompt_tokens", "Prompt tokens of ended requests.", ["model"])
_OUTPUT_TOKENS = Counter("enginehouse_output_tokens", "Output tokens of ended requests.", ["model"])
_FIRST_TOKEN = Histogram("enginehouse_first_token_seconds", "From arrival to first token.", ["model"], buckets=_SECONDS)
_PER_TOKEN = Histogram("enginehouse_token_seconds", "A request's time per later token.", ["model"], buckets=_SECONDS)
_QUEUE = Histogram("enginehouse_queue_seconds", "From arrival to the batch.", ["model"], buckets=_SECONDS)
_WHOLE = Histogram("enginehouse_request_seconds", "From arrival to the end.", ["model"], buckets=_SECONDS)

_TENANT_REQUESTS = Counter("enginehouse_tenant_requests", "Requests by tenant.", ["model", "tenant", "outcome"])
_TENANT_TOKENS = Counter("enginehouse_tenant_tokens", "Tokens by tenant.", ["model", "tenant", "kind"])

_SIDE = ["model", "side"]
_SIDE_REQUESTS = Counter("enginehouse_rollout_requests", "Requests during a canary.", [*_SIDE, "outcome"])
_SIDE_TOKENS = Counter("enginehouse_rollout_tokens", "Their tokens.", [*_SIDE, "kind"])
_SIDE_FIRST_TOKEN = Histogram("enginehouse_rollout_first_token_seconds", "Their first token.", _SIDE, buckets=_SECONDS)
_SIDE_PER_TOKEN = Histogram("enginehouse_rollout_token_seconds", "Their later tokens.", _SIDE, buckets=_SECONDS)

_GAUGES = {
    "running": ("running_requests", "Requests in the batch."),
    "waiting": ("waiting_requests", "Requests waiting for a place in the batch."),
    "total_pages": ("kv_cache_pages", "Pages in the KV cache."),
    "free_pages": ("kv_cache_free_pages", "Pages that no request holds."),
    "host_pages": ("kv_host_pages", "Pages in the KV cache's host tier."),
    "used_host_pages": ("kv_host_used_pages", "Those of them that hold a prefix."),
    "peak_memory_bytes": ("peak_memory_bytes", "The most device memory held."),
}
_TOTALS = {
    "steps": ("steps", "Steps run."),
    "preemptions": ("preemptions", "Times that a request gave up its pages."),
    "cached_tokens": ("cached_tokens", "Prompt tokens whose keys and values were reused."),
    "offloaded_pages": ("kv_offloaded_pages", "Pages copied to the host tier."),
    "restored_pages": ("kv_restored_pages", "Pages copied back from the host tier."),
    "drafted_tokens": ("drafted_tokens", "Draft tokens tried."),
    "accepted_tokens": ("accepted_tokens", "Draft tokens kept."),
}


@functools.cache
def _series(metric: Any, *labels: str) -> Any:
    """No series is ever removed, and finding one takes longer than adding to it."""
    return metric.labels(*labels)


def record_request(model: str, outcome: str, summary: Summary, sequences: int) -> None:
    _series(_REQUESTS, model, outcome).inc()
    _series(_PROMPT_TOKENS, model).inc(summary.prompt_tokens)
    _series(_OUTPUT_TOKENS, model).inc(summary.output_tokens)
    _observe_tokens(_series(_FIRST_TOKEN, model), _series(_PER_TOKEN, model), summary, sequences)
    if summary.queue_seconds:
        _series(_QUEUE, model).observe(summary.queue_seconds)
    if not summary.error:
        _series(_WHOLE, model).observe(summary.total_seconds)


def record_tenant(model: str, tenant: str, outcome: str, summary: Summary) -> None:
    _series(_TENANT_REQUESTS, model, tenant, outcome).inc()
    _count_tokens(_TENANT_TOKENS, (model, tenant), summary)


def record_side(model: str, side: str, outcome: str, summary: Summary, sequences: int) -> None:
    _series(_SIDE_REQUESTS, model, side, outcome).inc()
    _count_tokens(_SIDE_TOKENS, (model, side), summary)
    _observe_tokens(_series(_SIDE_FIRST_TOKEN, model, side), _series(_SIDE_PER_TOKEN, model, side), summary, sequences)


def _count_tokens(counter: Counter, labels: tuple[str, str], summary: Summary) -> None:
    for kind in ("prompt", "cached", "output"):
        _series(counter, *labels, kind).inc(getattr(summary, f"{kind}_tokens"))


def _observe_tokens(first: Histogram, later: Histogram, summary: Summary, sequences: int) -> None:
    if summary.output_tokens:
        first.observe(summary.first_token_seconds)
    if (later_tokens := summary.output_tokens / sequences - 1) > 0:
        later.observe((summary.total_seconds - summary.first_token_seconds) / later_tokens)


class ModelCollector(Collector):
    """Reads each model's latest statistics when scraped. A model that takes no requests has None."""

    def __init__(self, read: Callable[[], Mapping[str, Stats | None]]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        models = self._read()
        running = {model: stats for model, stats in models.items() if stats}
        ready = GaugeMetricFamily("enginehouse_model_ready", "1 if the model takes requests.", labels=["model"])
        for model in models:
            ready.add_metric([model], model in running)
        yield ready
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _TOTALS)):
            for field, (name, description) in table.items():
                family = kind(f"enginehouse_{name}", description, labels=["model"])
                for model, stats in running.items():
                    family.add_metric([model], getattr(stats, field))
                yield family
        adapters = GaugeMetricFamily("enginehouse_resident_adapters", "Adapters by tier.", labels=["model", "tier"])
        for model, stats in running.items():
            adapters.add_metric([model, "device"], len(stats.device_adapters))
            adapters.add_metric([model, "host"], len(stats.host_adapters))
        yield adapters


class SleepCollector(Collector):
    """Reads where each model sleeps when scraped."""

    def __init__(self, read: Callable[[], Mapping[str, str | None]]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        asleep = GaugeMetricFamily("enginehouse_model_asleep", "1 where the model sleeps.", labels=["model", "place"])
        for model, present in self._read().items():
            for place in ("host", "disk"):
                asleep.add_metric([model, place], place == present)
        yield asleep

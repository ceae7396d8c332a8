"""A load generator: a fixed number of requests in flight on one shared stream."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from enginehouse.client import Client, Session
from enginehouse.encoding import check_ordered, encode_request
from enginehouse.errors import Error, invalid
from enginehouse.files import Progress
from enginehouse.v1.generation_pb2 import Request

_WARMUP_TOKENS = 8


@dataclass(frozen=True)
class Workload:
    requests: int = 8
    concurrency: int = 1
    input_len: int = 128
    output_len: int = 128
    # Generation options, over the defaults: greedy, with end tokens ignored.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Names that the requests take in rotation; "" is the base model.
    loras: Sequence[str] = ()
    prompt_tables: Sequence[str] = ()
    # Short requests that run before the clock starts. The default fills the batch once.
    warmup: int | None = None

    def __post_init__(self) -> None:
        check_ordered("loras", self.loras)
        check_ordered("prompt_tables", self.prompt_tables)
        if min(self.requests, self.concurrency, self.input_len, self.output_len) < 1 or (self.warmup or 0) < 0:
            message = "The request count, concurrency and lengths must each be at least 1, and the warm-up 0."
            raise invalid("INVALID_OPTION", message)


@dataclass(frozen=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p99: float

    @classmethod
    def in_milliseconds(cls, seconds: Sequence[float]) -> Spread | None:
        if not seconds:
            return None
        values = 1000 * np.array(seconds)
        return cls(float(values.mean()), *np.percentile(values, [50, 90, 99]).tolist())


@dataclass(frozen=True)
class Report:
    """Times are the client's: from the first submission to the last token, prefill and text included."""

    workload: Workload
    backend: str
    device: str
    seconds: float
    output_tokens: int
    output_characters: int
    output_tokens_per_second: float
    requests_per_second: float
    first_token_ms: Spread | None
    per_token_ms: Spread | None
    cached_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    preemptions: int
    peak_memory_bytes: int
    # The share of one core that this process used; near 1, the generator is the limit.
    client_cpu: float


@dataclass
class Tally:
    tokens: int = 0
    characters: int = 0
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    first_token: list[float] = field(default_factory=list)
    per_token: list[float] = field(default_factory=list)


def measure(client: Client, model: str, workload: Workload, progress: Progress | None = None) -> Report:
    """Run one case on a loaded model. Prompts are drawn afresh, so that no case finds another's in the cache."""
    vocab_size = client.get_model(model).vocab_size
    warmup = min(workload.requests, workload.concurrency) if workload.warmup is None else workload.warmup
    requests = _requests(model, vocab_size, workload, workload.requests, workload.output_len)
    short = max(_WARMUP_TOKENS, workload.options.get("min_tokens") or 0)
    with client.session() as session:
        drive(
            session,
            _requests(model, vocab_size, workload, warmup, min(workload.output_len, short)),
            workload.concurrency,
        )
        before = client.get_model(model)
        started, cpu_started = time.perf_counter(), time.process_time()
        tally = drive(session, requests, workload.concurrency, progress)
        seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    after = client.get_model(model)
    return Report(
        workload=workload,
        backend=after.backend,
        device=after.device,
        seconds=seconds,
        output_tokens=tally.tokens,
        output_characters=tally.characters,
        output_tokens_per_second=tally.tokens / seconds,
        requests_per_second=workload.requests / seconds,
        first_token_ms=Spread.in_milliseconds(tally.first_token),
        per_token_ms=Spread.in_milliseconds(tally.per_token),
        cached_tokens=tally.cached_tokens,
        drafted_tokens=tally.drafted_tokens,
        accepted_tokens=tally.accepted_tokens,
        preemptions=after.stats.preemptions - before.stats.preemptions,
        peak_memory_bytes=after.stats.peak_memory_bytes,
        client_cpu=cpu_seconds / seconds,
    )


def drive(session: Session, requests: Sequence[Request], concurrency: int, progress: Progress | None = None) -> Tally:
    """Start a request whenever one ends. The loop reads raw messages, since it runs once for each token."""
    tally = Tally()
    waiting = iter(requests)
    sequences = max(requests[0].options.n, 1) if requests else 1
    submitted: dict[int, float] = {}
    first_seen: dict[int, float] = {}
    while True:
        for request in islice(waiting, concurrency - len(session)):
            submitted[session.submit_message(request)] = time.perf_counter()
        if not submitted:
            return tally
        deltas = session.read_messages()
        now = time.perf_counter()
        for delta in deltas:
            request_id = delta.request_id
            tally.characters += len(delta.text)
            if count := len(delta.token_ids):
                tally.tokens += count
                first_seen.setdefault(request_id, now)
            if delta.HasField("summary"):
                _record(
                    tally, delta.summary, sequences, submitted.pop(request_id), first_seen.pop(request_id, now), now
                )
        if progress:
            progress(len(tally.first_token), len(requests))


def _record(tally: Tally, summary: Any, sequences: int, submitted: float, first_seen: float, ended: float) -> None:
    if summary.HasField("error"):
        raise Error.from_message(summary.error)
    tally.cached_tokens += summary.cached_tokens
    tally.drafted_tokens += summary.drafted_tokens
    tally.accepted_tokens += summary.accepted_tokens
    tally.first_token.append(first_seen - submitted)
    if (length := summary.output_tokens / sequences) > 1:
        tally.per_token.append((ended - first_seen) / (length - 1))


def _requests(model: str, vocab_size: int, workload: Workload, count: int, max_tokens: int) -> list[Request]:
    options = {"temperature": 0, "ignore_eos": True, **workload.options, "max_tokens": max_tokens}
    if "temperature" not in workload.options and {"top_k", "top_p", "min_p"} & set(options):
        options["temperature"] = 1  # or the sampling that was asked for would be off
    template = encode_request(model, [], **options)
    # Special tokens gather at both ends of a vocabulary.
    prompts = np.random.default_rng().integers(vocab_size // 20, vocab_size * 19 // 20, (count, workload.input_len))
    requests = []
    for index, prompt in enumerate(prompts):
        request = Request()
        request.CopyFrom(template)
        request.token_ids.ids.extend(prompt.tolist())
        if workload.loras:
            request.lora = workload.loras[index % len(workload.loras)]
        if workload.prompt_tables:
            request.prompt_table = workload.prompt_tables[index % len(workload.prompt_tables)]
        requests.append(request)
    return requests

"""What calls return. Each class has the fields of the message of the same name in the protos.

An enum is its value's name in lower case, a tensor is a float32 array, and options are a dict of those set.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

from enginehouse.errors import Error

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FinishReason = Literal["end", "stop", "length", "cancelled", "deadline", "tool_calls"]
ModelState = Literal["loading", "ready", "failed", "unloaded", "asleep"]


@dataclass(frozen=True)
class SourceInfo:
    location: str
    revision: str
    format: str
    architecture: str
    digest: str


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_input_len: int
    max_output_len: int
    max_seq_len: int
    max_beam_width: int
    max_num_tokens: int | None
    tokens_per_block: int | None
    max_lora_rank: int
    lora_targets: list[str]
    max_virtual_tokens: int


@dataclass(frozen=True)
class Target:
    gpu: str
    gpu_name: str
    trtllm_version: str
    tensorrt_version: str


@dataclass(frozen=True)
class ArtifactFile:
    path: str
    digest: str
    size: int


@dataclass(frozen=True)
class Verification:
    kind: str
    reason: str
    backend: str
    positions: int
    max_error: float | None
    top1_agreement: float | None
    loss: float | None
    acceptance: float | None = None


@dataclass(frozen=True)
class Artifact:
    name: str
    digest: str
    tags: list[str]
    format_version: int
    source: SourceInfo
    options: dict[str, Any]
    limits: Limits
    target: Target | None
    files: list[ArtifactFile]
    verification: Verification
    create_time: datetime
    weights_digest: str
    implementation: str = ""
    tasks: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def reference(self) -> str:
        """Names this very artifact, wherever its tags move."""
        return f"{self.name}@{self.digest}"


@dataclass(frozen=True)
class CollectGarbageResponse:
    artifacts: int
    blobs: int
    freed_bytes: int


@dataclass(frozen=True)
class Build:
    id: str
    state: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    source: str
    revision: str
    name: str
    options: dict[str, Any]
    priority: int
    artifact: Artifact | None
    error: Error | None
    cached: bool
    unapplied_options: dict[str, str]
    create_time: datetime
    end_time: datetime | None
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class BuildEvent:
    offset: int
    attempt: int
    stage: str
    message: str
    done: int
    total: int
    unit: str
    time: datetime


@dataclass(frozen=True)
class ModelStats:
    running: int
    waiting: int
    total_pages: int
    free_pages: int
    page_size: int
    steps: int
    preemptions: int
    cached_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    peak_memory_bytes: int
    host_pages: int
    used_host_pages: int
    offloaded_pages: int
    restored_pages: int


@dataclass(frozen=True)
class Canary:
    artifact: str
    options: dict[str, Any]
    traffic: float
    state: ModelState
    error: Error | None
    stats: ModelStats
    takes_adapters: bool


@dataclass(frozen=True)
class Model:
    name: str
    state: ModelState
    error: Error | None
    artifact: str
    previous_artifact: str
    options: dict[str, Any]
    backend: str
    backend_reason: str
    device: str
    limits: Limits
    defaults: dict[str, Any]
    unapplied_options: dict[str, str]
    stats: ModelStats
    vocab_size: int
    hidden_size: int
    encoder_decoder: bool
    chat: bool
    previous_options: dict[str, Any]
    device_reason: str = ""
    load_check: str = ""
    dialect: str = ""
    implementation: str = ""
    drafter: str = ""
    tasks: list[str] = field(default_factory=list)
    embedding_size: int = 0
    classes: list[str] = field(default_factory=list)
    prompts: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    canary: Canary | None = None
    asleep_in: str = ""
    awake_bytes: int = 0
    asleep_bytes: int = 0
    weights_version: str = ""


@dataclass(frozen=True)
class ModelVersion:
    version: int
    artifact: str
    options: dict[str, Any]
    load_time: datetime | None


@dataclass(frozen=True)
class Replica:
    name: str
    converged: bool
    state: ModelState
    artifact: str
    canary_artifact: str
    error: Error | None


@dataclass(frozen=True)
class WatchModelResponse:
    model: Model
    replicas: list[Replica]
    converged: bool


@dataclass(frozen=True)
class Adapter:
    model: str
    name: str
    kind: Literal["lora", "prompt_table"]
    digest: str
    version: int
    rank: int
    targets: list[str]
    virtual_tokens: int
    size: int
    residency: str
    update_time: datetime
    tenant: str = ""
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Summary:
    error: Error | None
    artifact: str
    lora: str
    prompt_table: str
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token_seconds: float
    total_seconds: float
    reasoning_tokens: int = 0
    warnings: list[str] = field(default_factory=list)
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    queue_seconds: float = 0.0
    language: str = ""
    audio_seconds: float = 0.0
    segments: list[Segment] = field(default_factory=list)
    weights_version: str = ""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    # JSON text.
    arguments: str


@dataclass(frozen=True)
class ToolCallDelta:
    index: int
    id: str
    name: str
    arguments: str
    complete: bool


@dataclass(frozen=True)
class Delta:
    """What is new in one sequence. A request's last delta has its `summary`."""

    request_id: int
    index: int
    token_ids: list[int]
    text: str
    finish_reason: FinishReason | None
    logprobs: list[TokenLogprob]
    cumulative_logprob: float | None
    score: float | None
    generation_logits: NDArray[np.float32] | None
    context_logits: NDArray[np.float32] | None
    prompt_logprobs: list[TokenLogprob]
    summary: Summary | None
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)

"""What a caller gets. Field names follow `Delta` and `Summary` in the protos."""

import weakref
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from model_executors.protocol import FinishReason, Logprob
from runtime_service.chat.replies import ToolCallDelta
from service_core.failure import Failure

Ending = FinishReason | Literal["tool_calls"]

_ENTRY_COST = 4
_BYTES_PER_COST = 512


class Logits:
    """Rows that wait on disk, so that a slow reader costs no memory. The file goes when this object does."""

    def __init__(self, path: str, count: int | None = None) -> None:
        self._path = Path(path)
        self.size = self._path.stat().st_size
        # A stop string makes the later rows void.
        self._count = count
        weakref.finalize(self, self._path.unlink, missing_ok=True)

    def rows(self) -> NDArray[np.float32]:
        rows: NDArray[np.float32] = np.load(self._path, mmap_mode="r")
        return rows[: self._count]


class Segment(msgspec.Struct, frozen=True, gc=False):
    start: float
    end: float
    text: str


class Summary(msgspec.Struct, kw_only=True, gc=False, omit_defaults=True):
    error: Failure | None = None
    artifact: str = ""
    lora: str = ""
    prompt_table: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    first_token_seconds: float = 0.0
    total_seconds: float = 0.0
    reasoning_tokens: int = 0
    warnings: tuple[str, ...] = ()
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    queue_seconds: float = 0.0
    language: str = ""
    audio_seconds: float = 0.0
    weights_version: str = ""
    segments: list[Segment] = []


class Extras(msgspec.Struct, kw_only=True):
    """What most deltas lack."""

    logprobs: list[Logprob] = []
    prompt_logprobs: list[Logprob] = []
    cumulative_logprob: float | None = None
    score: float | None = None
    generation_logits: list[Logits] = []
    context_logits: list[Logits] = []
    # Not in the protos: the answer to `Request.texts`, as float32 [texts, width].
    pooled: bytes | None = None


class Delta(msgspec.Struct, gc=False):
    """What is new in one sequence. A request's last delta, and no other, has its summary."""

    request_id: int
    index: int
    token_ids: list[int]
    text: str = ""
    finish_reason: Ending | None = None
    extras: Extras | None = None
    summary: Summary | None = None
    reasoning: str = ""
    # A call may have several pieces here: see `join_calls`.
    tool_calls: list[ToolCallDelta] | None = None
    # Not in the protos: the text of `stop` that ended the sequence.
    stop_string: str = ""

    @property
    def cost(self) -> int:
        """Roughly the microseconds that writing it in any protocol takes."""
        cost = _ENTRY_COST + len(self.token_ids) // 8
        if extras := self.extras:
            for entries in filter(None, (extras.logprobs, extras.prompt_logprobs)):
                cost += len(entries) * (_ENTRY_COST + len(entries[0].top_ids))
            cost += sum(file.size for file in extras.generation_logits + extras.context_logits) // _BYTES_PER_COST
        return cost

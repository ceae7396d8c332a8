"""What every executor takes and gives: token ids in, token ids out.

These structs also cross the pipe between the front and a worker, so they hold no tensors: arrays travel as
files.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal, Protocol

import msgspec
from msgspec import Meta

from model_executors.commands import Command, Outcome
from model_executors.options import (
    LARGE,
    BadSequence,
    Biases,
    Count,
    Fraction,
    Option,
    Positive,
    Text,
    TokenIds,
    Word,
    number,
    up_to,
)
from model_formats.text.dialects.form import ReplyForm
from service_core.digests import digest_file
from service_core.errors import DataLoss
from service_core.failure import Failure
from service_core.options.build import Limits

FinishReason = Literal["end", "stop", "length", "cancelled", "deadline"]
EarlyStopping = Literal["heuristic", "first", "never"]
Ids = tuple[int, ...]


class TensorFile(msgspec.Struct, frozen=True):
    """A safetensors file that stays in place until its requests have ended. Equal digests mean equal content."""

    digest: str
    path: str
    # The digest of the file's bytes, if it outlives its request or came from the store.
    checksum: str = ""

    @property
    def bound(self) -> bool:
        """Whether it was derived from what is stored under `digest`, and from an artifact's weights."""
        return self.checksum not in ("", self.digest)

    @contextmanager
    def reading(self) -> Iterator[Path]:
        """Read the file inside this block, which ends by checking it. A damaged one is removed, to be fetched again."""
        path = Path(self.path)
        try:
            yield path
        finally:
            if self.checksum and not _holds(path, self.checksum):
                path.unlink(missing_ok=True)
                advice = "Try again, and if the store's copy is damaged too, put it again."
                raise DataLoss("ADAPTER_DAMAGED", f"The file of adapter {self.digest} is damaged. {advice}")


def _holds(path: Path, checksum: str) -> bool:
    with suppress(FileNotFoundError):
        return digest_file(path) == checksum
    return False


class Rows(msgspec.Struct, frozen=True):
    """A `TensorFile` whose one tensor, `rows`, is `[count, width]`."""

    file: TensorFile
    count: int


class Decoding(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`GenerationOptions` of the protos, checked and with the model's defaults applied. Defaults here do nothing.

    A field's `Option` is the one declaration of that request option: see `options.py`.
    """

    max_tokens: Annotated[int, Option(Positive, "rule", from_model=True)]
    min_tokens: Annotated[int, Option(Count, "rule", from_model=True)] = 0
    # Empty under `ignore_eos`. Neither an end token nor a stop sequence is ever part of an output.
    end_ids: Annotated[Ids, Option(up_to(64, int), "rule", from_model=True, token_ids=True)] = ()
    pad_id: Annotated[int | None, Option(int, "rule", from_model=True, token_ids=True)] = None
    stop_sequences: Annotated[tuple[Ids, ...], Option(up_to(64, TokenIds), "rule", token_ids=True, in_all=1 << 16)] = ()

    # At 0, greedy: the other sampling fields then have their defaults.
    temperature: Annotated[float, Option(number(0, LARGE), "sampling", from_model=True)] = 0.0
    top_k: Annotated[int, Option(Count, "sampling", from_model=True)] = 0
    top_p: Annotated[float, Option(Fraction, "sampling", from_model=True)] = 1.0
    min_p: Annotated[float, Option(number(0, 1), "sampling", from_model=True)] = 0.0
    top_p_decay: Annotated[float, Option(Fraction, "sampling")] = 1.0
    top_p_min: Annotated[float, Option(number(0, 1), "rule")] = 0.0
    top_p_reset_id: Annotated[int | None, Option(int, "rule", token_ids=True)] = None
    seed: Annotated[int, Option(Annotated[int, Meta(ge=0)] | None, "rule")] = 0
    n: Annotated[int, Option(Positive)] = 1

    repetition_penalty: Annotated[float, Option(number(1 / LARGE, LARGE), from_model=True)] = 1.0
    presence_penalty: Annotated[float, Option(number(-LARGE, LARGE))] = 0.0
    frequency_penalty: Annotated[float, Option(number(-LARGE, LARGE))] = 0.0
    prompt_ignore_length: Annotated[int, Option(Count)] = 0
    no_repeat_ngram_size: Annotated[int, Option(Annotated[int, Meta(ge=0, le=128)], from_model=True)] = 0
    bad_sequences: Annotated[
        tuple[Ids, ...], Option(up_to(1 << 16, BadSequence), "rule", from_model=True, token_ids=True, in_all=1 << 18)
    ] = ()
    logit_bias: Annotated[tuple[tuple[int, float], ...], Option(Biases, "rule", token_ids=True)] = ()
    logits_processors: Annotated[tuple[str, ...], Option(up_to(64, Word))] = ()
    forced_first_id: Annotated[int | None, Option(int, "rule", from_model=True, token_ids=True)] = None
    forced_last_id: int | None = None

    # The widest of `beam_widths`, if those are given. Beams are never sampled.
    beam_width: Annotated[int, Option(Positive, "rule", from_model=True)] = 1
    length_penalty: Annotated[float, Option(number(-50, 50), "beams", from_model=True)] = 1.0
    early_stopping: Annotated[EarlyStopping, Option(EarlyStopping, "beams", from_model=True)] = "heuristic"
    beam_diversity_rate: Annotated[float, Option(number(0, LARGE), "beams")] = 0.0
    beam_widths: Annotated[tuple[int, ...], Option(up_to(1 << 14, Positive), "beams")] = ()

    json_schema: Annotated[str | None, Option(Text, "guide")] = None
    regex: Annotated[str | None, Option(Text, "guide")] = None
    choices: Annotated[tuple[str, ...], Option(up_to(1 << 16, Text), "guide", in_all=1 << 22)] = ()
    # A chat's tools and reasoning, if they need a grammar. It says whether one of the three above guides the answer.
    reply: ReplyForm | None = None
    draft_tokens: Annotated[Ids, Option(up_to(1 << 17, int), token_ids=True)] = ()

    logprobs: Annotated[int | None, Option(Count)] = None
    sampled_logprobs: Annotated[bool, Option(bool)] = False
    prompt_logprobs: Annotated[int | None, Option(Count)] = None
    context_logits: Annotated[bool, Option(bool)] = False
    generation_logits: Annotated[bool, Option(bool)] = False

    priority: Annotated[int, Option(Annotated[int, Meta(ge=-1000, le=1000)])] = 0
    deadline_seconds: Annotated[float | None, Option(Annotated[float, Meta(gt=0, le=1e9)])] = None
    cache_salt: Annotated[str | None, Option(Word)] = None

    @property
    def guided(self) -> bool:
        return self.json_schema is not None or self.regex is not None or bool(self.choices or self.reply)

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def edits_logits(self) -> bool:
        return self.penalises or self.steers

    @property
    def steers(self) -> bool:
        """Whether a ban, bias, forced token or processor comes between the model and the draw."""
        return bool(
            self.no_repeat_ngram_size
            or self.bad_sequences
            or self.logit_bias
            or self.logits_processors
            or (self.min_tokens and self.end_ids)
            or self.forced_first_id is not None
            or self.forced_last_id is not None
        )


class Pooling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Asks for one vector for each text, in place of tokens. The texts lie end to end in `Request.prompt`."""

    lengths: Ids = ()
    # For each text, where its tokens of the second type begin. Empty if none has any.
    second_starts: Ids = ()
    # So many of each text's first tokens are read but not pooled.
    skipped: int = 0
    # Applied to the model's vectors, in this order.
    dimensions: int | None = None
    normalize: bool = False
    sigmoid: bool = False


class Audio(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A recording, which is heard one window at a time. `Decoding` and the prompt apply to each window."""

    # [frames, mel bins]. That of a recording shorter than a window goes on with silence.
    spectrogram: Rows
    # Those of the recording itself.
    frames: int
    # The first frame that is heard.
    start: int = 0
    # The place in the prompt, after the start token, for a language that is yet to be detected.
    language_at: int | None = None
    # Without them, only the first window is heard. With them, `n` is 1 and the output is the text of `Segment`s.
    timestamps: bool = False


class Picture(msgspec.Struct, frozen=True):
    """What the model's processor made of a picture, and how many rows its tower makes of that."""

    file: TensorFile
    rows: int


class Segment(msgspec.Struct, frozen=True, array_like=True):
    # In frames.
    start: int
    end: int
    token_ids: list[int]


class Request(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: int
    # The decoder's first tokens. For an encoder-decoder model: its start token and any forced prefix.
    prompt: list[int]
    decoding: Decoding
    # Encoder-decoder models take one of these two.
    source: list[int] | None = None
    encoder_output: Rows | None = None
    lora: TensorFile | None = None
    # Goes before the source if there is one, else before the prompt. Its rows have no context logits.
    prompt_table: Rows | None = None
    # Tenants share the batch fairly, and share no cached prefix.
    tenant: str = ""
    # For a model with a pooler, which takes no other request. `max_tokens` is then 1.
    pooling: Pooling | None = None
    # For a model that hears, in place of a source.
    audio: Audio | None = None
    # In the order of their placeholder tokens. A model without those takes one, as its prompt table or encoder output.
    pictures: tuple[Picture, ...] = ()


class Logprob(msgspec.Struct, frozen=True, array_like=True):
    """Under the model's own logits, before any option changes them."""

    token_id: int
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class Details(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What most outputs lack."""

    logprobs: list[Logprob] = []
    prompt_logprobs: list[Logprob] = []
    cumulative_logprob: float | None = None
    score: float | None = None
    # Paths of float32 `.npy` files that hold further rows; the receiver deletes them. Generation logits have
    # one row for each token of this output, and context logits one for each token of `Request.prompt`.
    generation_logits: str | None = None
    context_logits: str | None = None
    # The answer to `Request.pooling`: float32 [texts, width].
    pooled: bytes | None = None
    # For `Request.audio`: the language once it is detected, and further segments.
    language: str = ""
    segments: list[Segment] = []
    # These three are of the whole request, so far.
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    # When the request left the queue, by `time.monotonic`, which a machine's processes share.
    start_time: float = 0.0
    failure: Failure | None = None


class Output(msgspec.Struct, array_like=True, gc=False):
    """What is new in one sequence. A request's last output is `final`, whether it finished or failed."""

    request_id: int
    index: int
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    final: bool = False
    details: Details | None = None


class Footprint(msgspec.Struct, frozen=True, kw_only=True):
    """A model's memory in bytes, on each of its devices. 0 is unknown."""

    # All that the device has.
    capacity: int = 0
    # The most that the model holds there, and what it keeps after `Sleep`.
    awake: int = 0
    asleep: int = 0
    # Of the host, for its weights while it sleeps. None if it takes no `Sleep`.
    host: int | None = None


class Capabilities(msgspec.Struct, frozen=True, kw_only=True):
    device: str
    # Why it is on the CPU, unless that was asked for.
    device_reason: str = ""
    # The artifact's limits, lowered to what the load options and the cache allow.
    limits: Limits
    # The fields of `Request` and `Decoding` that may differ from their defaults.
    fields: frozenset[str]
    # The highest `logprobs` and `prompt_logprobs`.
    max_top_logprobs: int
    logits_processors: frozenset[str] = frozenset()
    # Speed-only load options that were not applied, and why.
    unapplied_options: dict[str, str] = {}
    # Whether its cache is smaller than it would be with the device to itself.
    crowded: bool = False
    footprint: Footprint = Footprint()
    # The kind of drafter in use, if any.
    drafter: str = ""
    # Of the spectrograms that it takes.
    mel_bins: int = 0


class Stats(msgspec.Struct, frozen=True, kw_only=True):
    """`ModelStats` of the protos, and the digests of the adapters in each tier."""

    running: int = 0
    waiting: int = 0
    total_pages: int = 0
    free_pages: int = 0
    page_size: int = 0
    steps: int = 0
    # Asked of grammar processes, which have time limits of their own.
    awaited_masks: int = 0
    preemptions: int = 0
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    peak_memory_bytes: int = 0
    host_pages: int = 0
    used_host_pages: int = 0
    offloaded_pages: int = 0
    restored_pages: int = 0
    lora_slots: int = 0
    device_adapters: tuple[str, ...] = ()
    host_adapters: tuple[str, ...] = ()


class Executor(Protocol):
    """One thread drives an executor. An exception from any method means that it is beyond use."""

    capabilities: Capabilities

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue checked requests. One that cannot run fails alone, through `poll`."""

    def cancel(self, request_id: int, index: int | None = None) -> None:
        """End a request, or one of its sampled sequences, as `cancelled`. One that has ended is ignored."""

    def poll(self, timeout: float) -> list[Output]:
        """Run a step and return what is new; wait up to `timeout` seconds if nothing can run."""

    def perform(self, command: Command) -> Outcome:
        """One that `needs_idle` comes only once every request has had its final output."""

    def stats(self) -> Stats: ...

    def close(self) -> None: ...

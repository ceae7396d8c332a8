"""A recording is heard one window at a time. Each window is a request, which takes its turn like any other."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from model_executors.commands import Command, Outcome
from model_executors.native.speech.timestamps import TIMESTAMP_RULES, split
from model_executors.protocol import Audio, Decoding, Details, Executor, FinishReason, Output, Request, Rows, Stats
from model_formats.spec.stack import StackSpec
from model_formats.speech import FRAMES_PER_POSITION, read_speech
from service_core.errors import FailedPrecondition, InvalidArgument
from service_core.failure import Failure

# It leaves only the languages a chance, and their order as it is.
_LANGUAGE_BIAS = 100.0
# Speech takes one or two tries for each window's worth of sound.
_MOST_TRIES = 10
_LEAST_DEADLINE_SECONDS = 1e-6
_STUCK = FailedPrecondition(
    "NO_PROGRESS", "The model's timestamps hardly advance through the recording. Raise max_tokens, or loosen its bans."
)


@dataclass(slots=True)
class _Hearing:
    request: Request
    audio: Audio
    deadline: float | None
    tries_left: int
    # Of the window that is running.
    tokens: list[int] = field(default_factory=list)
    cancelled: bool = False
    ending: FinishReason = "end"


class SpeechExecutor:
    """Around an executor to which a window is a prompt table, whose rows the `Stem` computes."""

    def __init__(self, executor: Executor, folder: Path, encoder: StackSpec) -> None:
        self._executor, self._speech = executor, read_speech(folder / "tokenizer")
        self._positions, self._frames = encoder.max_positions, encoder.max_positions * FRAMES_PER_POSITION
        self._languages = {token: code for code, token in self._speech.language_ids.items()}
        self._language_bias = tuple((token, _LANGUAGE_BIAS) for token in sorted(self._languages))
        own = executor.capabilities
        if own.limits.max_input_len < self._positions:
            executor.close()
            raise InvalidArgument(
                "INVALID_LOAD_OPTIONS",
                f"The KV cache does not hold one window of {self._positions} positions. Raise kv_cache_tokens or "
                "memory_fraction.",
            )
        self.capabilities = replace(
            own,
            limits=replace(own.limits, max_virtual_tokens=0),
            fields=own.fields - {"source", "encoder_output", "prompt_table"},
            logits_processors=own.logits_processors - {TIMESTAMP_RULES},
            mel_bins=encoder.mel_bins,
        )
        self._hearings: dict[int, _Hearing] = {}

    def submit(self, requests: Sequence[Request]) -> None:
        self._executor.submit([self._begin(each, each.audio) if each.audio else each for each in requests])

    def cancel(self, request_id: int, index: int | None = None) -> None:
        if hearing := self._hearings.get(request_id):
            # Its window may have ended unseen. A request that has a next window has one sequence.
            hearing.cancelled = True
        self._executor.cancel(request_id, index)

    def poll(self, timeout: float) -> list[Output]:
        outputs = []
        for output in self._executor.poll(timeout):
            hearing = self._hearings.get(output.request_id)
            if (passed := self._take(hearing, output) if hearing else output) is not None:
                outputs.append(passed)
                if passed.final:
                    self._hearings.pop(passed.request_id, None)
        return outputs

    def perform(self, command: Command) -> Outcome:
        return self._executor.perform(command)

    def stats(self) -> Stats:
        return self._executor.stats()

    def close(self) -> None:
        self._executor.close()

    def _begin(self, request: Request, audio: Audio) -> Request:
        seconds, tries = request.decoding.deadline_seconds, _MOST_TRIES * (audio.frames // self._frames + 1)
        self._hearings[request.id] = hearing = _Hearing(request, audio, seconds and time.monotonic() + seconds, tries)
        return self._window(hearing)

    def _window(self, hearing: _Hearing) -> Request:
        request, audio = hearing.request, hearing.audio
        prompt, decoding = request.prompt, request.decoding
        if audio.language_at is not None:
            prompt = [prompt[audio.language_at - 1]]
            kept = {"priority": decoding.priority, "cache_salt": decoding.cache_salt}
            decoding = replace(Decoding(max_tokens=1, logit_bias=self._language_bias), **kept)
        elif audio.timestamps:
            decoding = replace(decoding, logits_processors=(*decoding.logits_processors, TIMESTAMP_RULES))
        if hearing.deadline:
            left = max(hearing.deadline - time.monotonic(), _LEAST_DEADLINE_SECONDS)
            decoding = replace(decoding, deadline_seconds=left)
        # The cache knows a table by its digest, so finding the language leaves the first window encoded.
        file = audio.spectrogram.file
        table = Rows(replace(file, digest=f"{file.digest} from {audio.start}"), self._positions)
        return replace(request, prompt=prompt, decoding=decoding, source=[], prompt_table=table, audio=audio)

    def _take(self, hearing: _Hearing, output: Output) -> Output | None:
        audio = hearing.audio
        if audio.language_at is None and not audio.timestamps:
            return output
        hearing.tokens += output.token_ids
        if not output.final:
            return None
        tokens, hearing.tokens, given = hearing.tokens, [], output.details or Details()
        details = Details(start_time=given.start_time, failure=given.failure)
        result = Output(output.request_id, 0, [], None, True, details)
        if given.failure or output.finish_reason in ("cancelled", "deadline") or hearing.cancelled:
            result.finish_reason = "cancelled" if hearing.cancelled else output.finish_reason
            return result
        if audio.language_at is not None:
            prompt = list(hearing.request.prompt)
            prompt[audio.language_at] = tokens[0]
            details.language = self._languages.get(tokens[0], "")
            hearing.request, hearing.audio = replace(hearing.request, prompt=prompt), replace(audio, language_at=None)
        else:
            frames = min(self._frames, audio.frames - audio.start)
            segments, settled = split(self._speech, tokens, audio.start, frames)
            details.segments = [segment for segment in segments if segment.token_ids]
            result.token_ids = [token for segment in segments for token in segment.token_ids]
            hearing.audio, hearing.tries_left = replace(audio, start=audio.start + settled), hearing.tries_left - 1
            if output.finish_reason == "length" and settled == frames:
                hearing.ending = "length"
            if hearing.audio.start >= audio.frames:
                result.finish_reason = hearing.ending
                return result
            if not hearing.tries_left:
                details.failure = Failure.of(_STUCK)
                return result
        result.final = False
        self._executor.submit([self._window(hearing)])
        return result

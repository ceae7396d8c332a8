"""A request's `audio`, and the prompt that tells Whisper what to make of it."""

import contextlib
import math

import msgspec
from msgspec.structs import replace

from model_executors import protocol
from model_formats.speech import FRAMES_PER_POSITION, FRAMES_PER_SECOND, HOP, SAMPLE_RATE, Speech
from model_formats.text.tokenizer import Tokenizer
from runtime_service.media.sound import Sounds
from runtime_service.models.instance import ModelInstance
from runtime_service.requests.inputs import Request
from runtime_service.requests.options import Options, going
from runtime_service.requests.outputs import Segment, Summary
from runtime_service.requests.prompts import Prompt, tokenize
from service_core.errors import InvalidArgument

# They are about one run of tokens, and a transcript with timestamps is put together from parts of several.
_NOT_WITH_TIMESTAMPS = (
    *("n", "logprobs", "prompt_logprobs", "context_logits", "generation_logits", "draft_tokens", "decoder_prefix"),
    *("stop_sequences", "stop_token_ids", "end_ids", "ignore_eos", "min_tokens", "forced_first_id", *going("guide")),
)
_UNSET = Options()


class Recording(msgspec.Struct, frozen=True):
    audio: protocol.Audio
    prompt: Prompt
    # What a transcript may not begin with, each after the prompt's last token.
    blanks: tuple[protocol.Ids, ...]

    def complete(self, request: protocol.Request) -> protocol.Request:
        decoding = replace(request.decoding, bad_sequences=(*request.decoding.bad_sequences, *self.blanks))
        return replace(request, audio=self.audio, decoding=decoding)


async def read_recording(
    sounds: Sounds, instance: ModelInstance, request: Request, summary: Summary, held: contextlib.ExitStack
) -> Recording:
    """Also tells `summary` what is known of the recording before it is heard."""
    speech, encoder, limits = instance.speech, instance.spec.encoder, instance.limits
    assert speech and encoder and request.audio is not None
    language = _language(speech, request.language)
    translates = speech.translates if request.translate is None else request.translate
    if translates and not speech.language_ids:
        raise InvalidArgument("INVALID_FIELD", "This model knows only English, and cannot translate.")
    window = encoder.max_positions * FRAMES_PER_POSITION
    sound = await sounds.read(request.audio, encoder.mel_bins, window, instance.scratch, held)
    frames = max(sound.samples // HOP, 1)
    if timestamps := (speech.timestamps if request.timestamps is None else request.timestamps) or frames > window:
        _check_options(request.options, window)
    decoder, language_at = [*await _earlier_text(instance, speech, request.text), instance.decoder_start_id], None
    if speech.language_ids:
        language_at = None if language else len(decoder)
        task = speech.translate_id if translates else speech.transcribe_id
        decoder += [speech.language_ids.get(language, 0), task]
    decoder += [] if timestamps else [speech.no_timestamps_id, *request.options.decoder_prefix]
    if len(decoder) >= limits.max_seq_len:
        raise InvalidArgument(
            "PROMPT_TOO_LONG",
            f"text, decoder_prefix and the special tokens are {len(decoder)} tokens; this model takes at most "
            f"{limits.max_seq_len - 1}.",
        )
    summary.language, summary.audio_seconds = language, sound.samples / SAMPLE_RATE
    summary.prompt_tokens = math.ceil(frames / window) * encoder.max_positions
    return Recording(
        protocol.Audio(spectrogram=sound.spectrogram, frames=frames, language_at=language_at, timestamps=timestamps),
        Prompt(decoder, None, min(limits.max_output_len, limits.max_seq_len - len(decoder))),
        () if timestamps else tuple((speech.no_timestamps_id, blank) for blank in speech.blank_ids),
    )


def add_heard(summary: Summary, details: protocol.Details, tokenizer: Tokenizer) -> None:
    summary.language = details.language or summary.language
    summary.segments += [
        Segment(
            each.start / FRAMES_PER_SECOND,
            each.end / FRAMES_PER_SECOND,
            tokenizer.decode([token for token in each.token_ids if token not in tokenizer.special_ids]),
        )
        for each in details.segments
    ]


def cut_segments(segments: list[Segment], stop: str) -> list[Segment]:
    """Those before the stop string, as the text is. The one that it is in keeps its times."""
    left, kept = len("".join(each.text for each in segments).partition(stop)[0]), []
    for each in segments:
        if left > 0:
            kept.append(replace(each, text=each.text[:left]))
        left -= len(each.text)
    return kept


def _language(speech: Speech, asked: str) -> str:
    """Its code, or nothing if it is to be detected."""
    if not asked:
        return speech.language or ""
    for code, name in speech.language_names.items():
        if asked.lower() in (code, name):
            return code
    known = ", ".join(sorted(speech.language_names))
    raise InvalidArgument("UNKNOWN_LANGUAGE", f"The model has no language {asked[:40]!r}. It has: {known}.")


def _check_options(options: Options, window: int) -> None:
    if given := [name for name in _NOT_WITH_TIMESTAMPS if getattr(options, name) != getattr(_UNSET, name)]:
        raise InvalidArgument(
            "INVALID_OPTIONS",
            f"{', '.join(given)} cannot be used with timestamps (which may be the model's default), nor with "
            f"audio of over {window / FRAMES_PER_SECOND:g} s.",
        )


async def _earlier_text(instance: ModelInstance, speech: Speech, text: str | None) -> list[int]:
    """Whisper was trained with at most half of its positions for this, and keeps the end of more."""
    if not text or not text.strip():
        return []
    ids = await tokenize(instance, " " + text.strip(), False)
    if max(ids, default=0) >= speech.end_id:
        raise InvalidArgument("INVALID_PROMPT", "The text that goes with audio may hold no special token.")
    return [speech.previous_id, *ids[1 - instance.spec.decoder.max_positions // 2 :]]

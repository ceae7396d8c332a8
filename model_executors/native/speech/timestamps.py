"""Whisper's timestamps: which tokens may come next, and the segments that a window's tokens make."""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from model_executors.processors import LogitsProcessor
from model_executors.protocol import Segment
from model_formats.spec.stack import ModelSpec
from model_formats.speech import FRAMES_PER_POSITION, Speech, read_speech

# No entry point's name has an equals sign.
TIMESTAMP_RULES = "=timestamps"


def speech_processors(folder: Path, spec: ModelSpec) -> dict[str, LogitsProcessor]:
    return {TIMESTAMP_RULES: partial(_apply_rules, read_speech(folder / "tokenizer"))} if spec.mel_bins else {}


def _apply_rules(speech: Speech, prompt: Sequence[int], generated: Sequence[int], logits: Tensor) -> None:
    """Text lies between two timestamps, which never go back."""
    zero = speech.no_timestamps_id + 1
    logits[speech.no_timestamps_id] = -torch.inf
    if not generated:
        logits[:zero] = -torch.inf
        if speech.latest_first_timestamp is not None:
            logits[zero + speech.latest_first_timestamp + 1 :] = -torch.inf
        return
    latest = max(generated)
    if generated[-1] < zero:
        logits[zero : latest + 1] = -torch.inf
    elif len(generated) < 2 or generated[-2] >= zero:
        logits[zero:] = -torch.inf
    else:
        logits[: speech.end_id] = logits[zero:latest] = -torch.inf
    # Together they compete with each single word.
    logits[:zero].masked_fill_(logits[zero:].logsumexp(0) > logits[:zero].max(), -torch.inf)


def split(speech: Speech, tokens: list[int], start: int, frames: int) -> tuple[list[Segment], int]:
    """The segments of a window that holds `frames` from `start` on, and how many of those frames they settle.

    A last segment that was opened and not closed is left for the next window, which begins where it does.
    """
    zero = speech.no_timestamps_id + 1

    def frame(token: int) -> int:
        return min(max(token - zero, 0) * FRAMES_PER_POSITION, frames)

    def segment(first: int, last: int, own: list[int]) -> Segment:
        return Segment(start + first, start + last, [token for token in own if token < zero])

    stamped = [token >= zero for token in tokens]
    cuts = [index for index in range(1, len(tokens)) if stamped[index - 1] and stamped[index]]
    if not cuts:
        return [segment(0, frame(max(tokens, default=0)) or frames, tokens)], frames
    closed = stamped[-2:] == [False, True]
    pieces = (tokens[a:b] for a, b in itertools.pairwise([0, *cuts, *([len(tokens)] if closed else [])]))
    segments = [segment(frame(own[0]), frame(own[-1]), own) for own in pieces]
    return segments, frames if closed else frame(tokens[cuts[-1] - 1])

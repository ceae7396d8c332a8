"""Runs prompts through an executor for their logits, as verification and the load check do."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from safetensors.numpy import save_file

from model_executors.protocol import Audio, Decoding, Executor, Output, Picture, Request, Rows, TensorFile
from model_formats.speech import FRAMES_PER_POSITION, HOP, SAMPLE_RATE, log_mel
from service_core.digests import digest_file
from service_core.store.load_sample import Probe

Logits = NDArray[np.float32]


class Answer(NamedTuple):
    generated: list[int]
    # The rows of the last positions: those of the prompt if it gave any, and then one for each generated token.
    logits: Logits
    cached_tokens: int


def run_probes(
    executor: Executor,
    probes: Sequence[tuple[Probe, Decoding]],
    feature_width: int | None,
    pictures: tuple[Picture, ...] = (),
) -> list[Answer]:
    """In one batch, on an idle executor. Each has all of `pictures`."""
    with tempfile.TemporaryDirectory() as folder:
        requests = []
        for index, (probe, decoding) in enumerate(probes):
            path, own = Path(folder, str(index)), executor.capabilities
            request = Request(id=index, prompt=probe.prompt, source=probe.source, decoding=decoding, pictures=pictures)
            if own.mel_bins:
                frames = own.limits.max_input_len * FRAMES_PER_POSITION
                rows = _as_rows(log_mel(stand_in_sound(probe)[: frames * HOP], own.mel_bins, frames), path)
                request = replace(request, audio=Audio(spectrogram=rows, frames=frames))
            elif (features := stand_in_features(probe, feature_width)) is not None:
                request = replace(request, encoder_output=_as_rows(features, path))
            requests.append(request)
        outputs = complete(executor, requests)
    return [_answer(outputs[request.id]) for request in requests]


def complete(executor: Executor, requests: Sequence[Request]) -> dict[int, list[Output]]:
    """All outputs, by request. Raises the first failure, once every request has ended."""
    executor.submit(requests)
    outputs: dict[int, list[Output]] = {request.id: [] for request in requests}
    while not all(own and own[-1].final for own in outputs.values()):
        for output in executor.poll(0.001):
            outputs[output.request_id].append(output)
    for own in outputs.values():
        if (details := own[-1].details) and details.failure:
            raise details.failure.error()
    return outputs


def stand_in_features(probe: Probe, width: int | None) -> Logits | None:
    if not probe.feature_rows or width is None:
        return None
    # numpy keeps this generator's numbers from release to release. Rounded, so that every dtype holds them exactly.
    features = np.random.RandomState(probe.feature_rows).standard_normal((probe.feature_rows, width))
    rounded: Logits = ((features * 16).round() / 16).astype(np.float32)
    return rounded


def stand_in_sound(probe: Probe) -> Logits:
    """A voice-like buzz over noise, with a syllable for each of `feature_rows`."""
    random, syllable = np.random.RandomState(probe.feature_rows), SAMPLE_RATE // 5
    pitch = np.repeat(random.uniform(90, 300, probe.feature_rows), syllable)
    loudness = np.sin(np.pi * np.arange(len(pitch)) / syllable) ** 2
    buzz = np.cumsum(pitch) / SAMPLE_RATE % 1 - 0.5
    sound: Logits = (0.5 * loudness * buzz + 0.01 * random.standard_normal(len(pitch))).astype(np.float32)
    return sound


def _as_rows(features: Logits, path: Path) -> Rows:
    save_file({"rows": features}, path)
    return Rows(TensorFile(digest_file(path), str(path)), len(features))


def _answer(outputs: list[Output]) -> Answer:
    details = [output.details for output in outputs if output.details]
    context = [_take_rows(one.context_logits) for one in details if one.context_logits]
    generation = [_take_rows(one.generation_logits) for one in details if one.generation_logits]
    # The prompt's last row is also the first generated token's.
    rows = [np.concatenate(context)[:-1], *generation] if context else generation
    return Answer(
        [token for output in outputs for token in output.token_ids],
        np.concatenate(rows) if rows else np.empty((0, 0), np.float32),
        max((one.cached_tokens for one in details), default=0),
    )


def _take_rows(path: str) -> Logits:
    rows: Logits = np.load(path)
    Path(path).unlink()
    return rows

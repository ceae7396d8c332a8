"""Each sequence's sampling options, as the draw kernel takes them."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from model_executors.native.kernels import kernels_for
from model_executors.native.kernels.draw import FLOOR
from model_executors.native.kernels.transfer import upload
from model_executors.native.sampling.top_k import is_few, rows_of, top_k
from model_executors.native.scheduling.job import Sequence

# Top-k of a large k is a sort, whose workspace is several times its input.
_TOP_K_ROWS = 256


def draw_tokens(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    draw = kernels_for(logits.device).draw
    decodings = [sequence.job.decoding for sequence in sequences]
    if not any(decoding.temperature for decoding in decodings):
        return draw(logits)
    rows = [
        (each.temperature, each.top_p if each.top_p_decay == 1 else _decayed_top_p(sequence), each.min_p, -np.inf)
        for each, sequence in zip(decodings, sequences, strict=True)
    ]
    settings = upload(rows, logits.device, np.float32)
    limited = [(row, each.top_k) for row, each in enumerate(decodings) if 0 < each.top_k < logits.shape[1]]
    # Apart, so that a small k never pays for another row's large one.
    for few in (True, False):
        alike = [(row, k) for row, k in limited if is_few(k, logits.shape[1]) == few]
        for start in range(0, len(alike), _TOP_K_ROWS):
            _set_floors(settings, logits, alike[start : start + _TOP_K_ROWS])
    return draw(logits, settings, upload(_noise_keys(sequences), logits.device))


def _decayed_top_p(sequence: Sequence) -> float:
    job, age = sequence.job, sequence.generated
    decoding = job.decoding
    if decoding.top_p_reset_id is not None:
        resets = np.flatnonzero(np.asarray(sequence.tokens[job.prompt_len :]) == decoding.top_p_reset_id)
        age -= 1 + int(resets[-1]) if len(resets) else 0
    return max(decoding.top_p * decoding.top_p_decay**age, decoding.top_p_min) if age else decoding.top_p


def _set_floors(settings: Tensor, logits: Tensor, limited: list[tuple[int, int]]) -> None:
    rows, ks = upload(limited, logits.device).unbind(1)
    best = top_k(rows_of(logits, [row for row, _ in limited]), max(k for _, k in limited))[0]
    settings[rows, FLOOR] = best.gather(1, ks[:, None] - 1)[:, 0].float()


def _noise_keys(sequences: list[Sequence]) -> NDArray[np.int64]:
    """A function of the seed, the sequence's index and the position alone."""
    seeds = np.array([sequence.job.decoding.seed for sequence in sequences], dtype=np.uint64)
    places = np.array([sequence.index << 32 | sequence.generated for sequence in sequences], dtype=np.uint64)
    return _split_mix(_split_mix(seeds) ^ places).view(np.int64)


def _split_mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)

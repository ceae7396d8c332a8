"""Each sequence's sampling options, as the draw kernel takes them."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from model_executors.native.kernels import kernels_for
from model_executors.native.kernels.draw import FLOOR, TOP_P
from model_executors.native.kernels.transfer import upload
from model_executors.native.sampling.top_k import most_by_blocks, rows_of, top_k
from model_executors.native.scheduling.job import Job, Sequence

# Top-k of a large k is a sort, whose workspace is several times its input.
_TOP_K_ROWS = 256
# A job's options are packed once, so that a step only joins them.
_PACKED = np.dtype([("settings", np.float32, 4), ("top_k", np.int64), ("seed", np.uint64), ("decays", np.int64)])


def draw_tokens(logits: Tensor, sequences: list[Sequence], keys: Tensor | None = None) -> Tensor:
    """Without `keys`, each row has the noise of its sequence's next token."""
    draw = kernels_for(logits.device).draw
    if not any(sequence.job.decoding.temperature for sequence in sequences):
        return draw(logits)
    packed = _packed(sequences)
    settings = draw_settings(logits, sequences, packed)
    if keys is None:
        keys = upload(_noise_keys(packed["seed"], _places(sequences)), logits.device)
    return draw(logits, settings, keys)


def draw_settings(logits: Tensor, sequences: list[Sequence], packed: NDArray[np.void] | None = None) -> Tensor:
    packed = _packed(sequences) if packed is None else packed
    rows, ks, vocab_size = packed["settings"].copy(), packed["top_k"], logits.shape[1]
    for row in np.flatnonzero(packed["decays"]):
        rows[row, TOP_P] = _decayed_top_p(sequences[row])
    settings = upload(rows, logits.device, np.float32)
    # Apart, so that a small k never pays for another row's large one.
    few = ks <= most_by_blocks(vocab_size)
    for limited in (np.flatnonzero((ks > 0) & few), np.flatnonzero((ks < vocab_size) & ~few)):
        for start in range(0, len(limited), _TOP_K_ROWS):
            some = limited[start : start + _TOP_K_ROWS]
            _set_floors(settings, logits, some, ks[some])
    return settings


def noise_keys(sequences: list[Sequence], ahead: range) -> NDArray[np.int64]:
    """[sequences, ahead]: for the tokens that come so many after each one's next."""
    return _noise_keys(_packed(sequences)["seed"][:, None], _places(sequences)[:, None] + np.array(ahead, np.uint64))


def _packed(sequences: list[Sequence]) -> NDArray[np.void]:
    return np.frombuffer(b"".join([each.job.draw_settings or _pack(each.job) for each in sequences]), _PACKED)


def _pack(job: Job) -> bytes:
    each = job.decoding
    fields = (each.temperature, each.top_p, each.min_p, -np.inf), each.top_k, each.seed, each.top_p_decay != 1
    job.draw_settings = np.array([fields], _PACKED).tobytes()
    return job.draw_settings


def _decayed_top_p(sequence: Sequence) -> float:
    job, age = sequence.job, sequence.generated
    decoding = job.decoding
    if decoding.top_p_reset_id is not None:
        resets = np.flatnonzero(np.asarray(sequence.tokens[job.prompt_len :]) == decoding.top_p_reset_id)
        age -= 1 + int(resets[-1]) if len(resets) else 0
    return max(decoding.top_p * decoding.top_p_decay**age, decoding.top_p_min) if age else decoding.top_p


def _set_floors(settings: Tensor, logits: Tensor, rows: NDArray[np.int64], ks: NDArray[np.int64]) -> None:
    best, _ = top_k(rows_of(logits, rows.tolist()), int(ks.max()))
    places, ranks = upload(np.stack([rows * settings.shape[1] + FLOOR, ks - 1]), logits.device)
    settings.view(-1).index_copy_(0, places, best.gather(1, ranks[:, None])[:, 0].float())


def _places(sequences: list[Sequence]) -> NDArray[np.uint64]:
    return np.array([each.index << 32 | len(each.tokens) - each.job.prompt_len for each in sequences], np.uint64)


def _noise_keys(seeds: NDArray[np.uint64], places: NDArray[np.uint64]) -> NDArray[np.int64]:
    """A function of the seed, the sequence's index and the position alone."""
    return _split_mix(_split_mix(seeds) ^ places).view(np.int64)


def _split_mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)

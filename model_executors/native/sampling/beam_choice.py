"""Ranks the continuations of all beam searches on the device, so that the next step need not wait for the host.

A search always has `beam_width` sequences, each in a row of its own. Those that it has no use for, as at its first
step, are vacant: their log probability is minus infinity, so nothing continues them.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_executors.native.kernels.draw import NOT_FINITE
from model_executors.native.kernels.transfer import upload
from model_executors.native.sampling.stops import ending_tokens
from model_executors.native.scheduling.job import Job
from model_executors.protocol import Decoding

# A beam and a token are one number, with the token in this many low bits.
_TOKEN_BITS = 32


class Choice(NamedTuple):
    """For each search: `beam_width` candidates that go on, best first, and then as many that finish.

    Where there are fewer, the log probability is minus infinity. Beams are numbered as in `Job.sequences`.
    """

    # [searches, 2 * beam_width]: the beam that a candidate continues, and its place among that beam's.
    parents: Tensor
    ranks: Tensor
    tokens: Tensor
    logprobs: Tensor
    # [searches, beam_width]: the beam that becomes each candidate that goes on. A parent becomes its best one, so no
    # beam is both copied and overwritten.
    heirs: Tensor
    # [searches]: whether a beam's logits were not finite.
    overflowed: Tensor


def candidates_needed(decoding: Decoding) -> int:
    """Of one beam's: enough to fill the search, however many of them end."""
    return decoding.beam_width + len(decoding.end_ids) + len(decoding.stop_sequences)


def choose(jobs: list[Job], tokens: Tensor, logprobs: Tensor) -> Choice:
    """The jobs are equally wide. Each of their beams has a row of `tokens` and `logprobs`, best first."""
    device, searches, beams, each = tokens.device, len(jobs), jobs[0].width, tokens.shape[1]
    so_far = upload([beam.logprob for job in jobs for beam in job.sequences], device, np.float32)[:, None]
    settings = [_settings(job) for job in jobs]
    width, considered, diversity = upload(settings, device, np.float64).split(1, 1)
    overflowed = ((tokens[:, :1] == NOT_FINITE) & (so_far > -torch.inf)).view(searches, -1).any(1)

    totals = (so_far + logprobs).nan_to_num_(-torch.inf, torch.inf, -torch.inf).view(searches, -1)
    places = torch.arange(beams * each, device=device)
    costs = places % each * diversity - totals
    ranked = costs.argsort(dim=1, stable=True)[:, : max(beams, *(most for _, most, _ in settings))]
    places = places[: ranked.shape[1]]
    totals, tokens = totals.gather(1, ranked), tokens.reshape(searches, -1).gather(1, ranked).clamp_(min=0)
    parents = ranked // each

    ends = _ends(jobs, parents, tokens)
    going_on = (totals > -torch.inf) & ~ends & (places < considered)
    going_on &= going_on.cumsum(1) <= width
    finishing = (ends & (places < width))[:, :beams]
    picked = _first(going_on)[:, :beams]
    going_on = going_on.gather(1, picked)
    heirs = _heirs(parents.gather(1, picked), going_on)

    picked = torch.cat([picked, places[:beams].expand(searches, -1)], 1)
    parents = parents.gather(1, picked)
    parents[:, :beams] = parents[:, :beams].where(going_on, heirs)
    totals = totals.gather(1, picked).masked_fill_(~torch.cat([going_on, finishing], 1), -torch.inf)
    return Choice(parents, ranked.gather(1, picked) % each, tokens.gather(1, picked), totals, heirs, overflowed)


def moves(jobs: list[Job], choice: Choice) -> Tensor:
    """[3, beams]: each heir's row, the row that it goes on from, and the position of their last computed token."""
    beams = jobs[0].width
    table = upload(
        [(job.sequences[0].generated, len(job.sequences[0].tokens) - 1, *_rows(job)) for job in jobs],
        choice.heirs.device,
    )
    generated, positions, rows = table.split([1, 1, beams], 1)
    # At the first step all beams still share the prompt's pages.
    parents = choice.parents[:, :beams].where(generated > 0, choice.heirs)
    return torch.stack([rows.gather(1, choice.heirs), rows.gather(1, parents), positions.expand(-1, beams)]).flatten(1)


def _rows(job: Job) -> list[int]:
    return [beam.row for beam in job.sequences]


def _settings(job: Job) -> tuple[int, int, float]:
    """This step's width, how many of the best candidates transformers would look at, and the diversity rate."""
    decoding = job.decoding
    widths = decoding.beam_widths or (decoding.beam_width,)
    width = widths[min(job.sequences[0].generated, len(widths) - 1)]
    considered = max(2, 1 + len(decoding.end_ids) + len(decoding.stop_sequences)) * width
    return width, considered, decoding.beam_diversity_rate


def _ends(jobs: list[Job], parents: Tensor, tokens: Tensor) -> Tensor:
    """Whether each token would end its parent."""
    beams = (beam for job in jobs for beam in job.sequences)
    pairs = [number << _TOKEN_BITS | token for number, beam in enumerate(beams) for token in ending_tokens(beam)]
    # The last is above all pairs, so every search finds a place.
    known = upload(np.sort([*pairs, np.iinfo(np.int64).max]), tokens.device)
    rows = [(number * job.width, len(job.sequences[0].tokens) + 1 >= job.max_len) for number, job in enumerate(jobs)]
    first, full = upload(rows, tokens.device).chunk(2, 1)
    asked = tokens.add(parents + first, alpha=1 << _TOKEN_BITS)
    return (known.take(torch.searchsorted(known, asked)) == asked) | (full > 0)


def _heirs(parents: Tensor, going_on: Tensor) -> Tensor:
    beams = parents.shape[1]
    order = torch.arange(beams, device=parents.device).expand_as(parents)
    best = torch.full_like(parents, beams).scatter_reduce_(1, parents, order.where(going_on, beams), "amin")
    stays = best.gather(1, parents) == order
    childless = _first(best == beams)
    return parents.where(stays, childless.gather(1, ((~stays).cumsum(1) - 1).clamp_(min=0)))


def _first(flags: Tensor) -> Tensor:
    """Each row's columns: those that are set, and then the others."""
    return (~flags).int().argsort(dim=1, stable=True)

"""What a round of drafts leaves on the device for the next step, which is launched before the host has read it."""

import torch
from torch import Tensor

from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.transfer import upload
from model_executors.native.model.group import Group
from model_executors.native.scheduling.step import PENDING


class Rounds:
    """For each row: how many drafts were accepted, and then those drafts, the token after them, and the new drafts.

    A pending chunk begins after the accepted drafts, at a later position than the host could know. A recurrent state
    has left drafts out, so with `first_drafts`, the column of its table, the chunk replays them instead.
    """

    def __init__(self, rows: int, most_drafts: int, first_drafts: Tensor | None, device: torch.device) -> None:
        self.replays = first_drafts is not None
        self._first_drafts = first_drafts
        self._table = torch.zeros(rows + 1, 2 + 2 * most_drafts, dtype=torch.int32, device=device)

    def keep(self, rows: list[int], drawn: Tensor, accepted: Tensor, drafts: Tensor) -> None:
        device, accepted = drawn.device, accepted[:, None]
        entries = torch.cat([accepted, drawn, drafts], 1)
        entries.scatter_(1, accepted + torch.arange(2, 2 + drafts.shape[1], device=device), drafts)
        self._table[:, : entries.shape[1]].index_copy_(0, upload(rows, device), entries.clamp_(min=0).int())

    def resolve(self, batch: Batch, group: Group) -> None:
        """Complete the batch's pending tokens, in place."""
        group.broadcast(self._table)
        ids, rows = batch.token_ids, batch.rows.long()
        pending = ids <= PENDING
        accepted = self._table[:, 0].index_select(0, rows) * pending
        columns = (1 + PENDING - ids) * pending
        if self._first_drafts is None:
            columns += accepted
            batch.positions.add_(accepted)
            batch.decode_lens.add_(accepted[: len(batch.decode_lens)])
        else:
            self._first_drafts.index_add_(0, rows, accepted * (ids == PENDING))
        ids.copy_(self._table.take(rows * self._table.shape[1] + columns).where(pending, ids))

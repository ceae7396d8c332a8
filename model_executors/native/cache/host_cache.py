"""The host tier's memory, and the copies between it and the device's, which on a GPU run beside the steps."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from model_executors.native.cache.tiered_pool import HostTier
from model_executors.native.kernels.transfer import upload
from model_executors.native.scheduling.step import Transfer, Transfers

# A transfer passes through the device's working memory in pieces of this size. A step's inputs can wait behind one.
_PIECE_BYTES = 2**25
# torch rounds pinned memory up to a power of two, so it is taken in slabs of this size.
_SLAB_BYTES = 2**29


class HostCache:
    """On the device a block is spread over all lanes, a few kilobytes in each, and the bus is fast only for long
    runs. So on the host a block is in one piece, and the device gathers and scatters."""

    def __init__(self, memory: Tensor, blocks: int) -> None:
        """`memory` is the device's, as [lanes, blocks, words]."""
        self.tier = HostTier(blocks, self._poll)
        self._device = memory.transpose(0, 1)
        self._shape, block_bytes = self._device.shape[1:], self._device[0].nbytes
        self._piece, self._slab = (max(1, size // block_bytes) for size in (_PIECE_BYTES, _SLAB_BYTES))
        self._slabs = [
            torch.empty(min(self._slab, blocks - first), *self._shape, dtype=memory.dtype, pin_memory=memory.is_cuda)
            for first in range(0, blocks, self._slab)
        ]
        self._running: deque[tuple[int, torch.cuda.Event]] = deque()
        self._finished = 0
        # Its kernels are short, and the bus stands still while they queue behind a step's.
        self._stream = torch.cuda.Stream(memory.device, priority=-1) if memory.is_cuda else None

    @contextmanager
    def around(self, transfers: Transfers) -> Iterator[None]:
        """Launch a step's transfers. Inside, the step copies blocks: it may write evicted ones, and read some that
        are about to be restored into."""
        self._start(transfers.evicted, to_host=True)
        self._wait(transfers.awaited)
        yield
        self._start(transfers.restored, to_host=False)
        self._start(transfers.ahead, to_host=True)
        if transfers.awaited > transfers.evicted.number:
            self._wait(transfers.awaited)

    def _start(self, transfer: Transfer, *, to_host: bool) -> None:
        if not transfer.blocks:
            return
        if self._stream is None:
            self._copy(transfer, to_host)
            self._finished = transfer.number
            return
        # Steps that were launched earlier may still write its sources, or use its targets.
        self._stream.wait_stream(torch.cuda.current_stream(self._device.device))
        with torch.cuda.stream(self._stream):
            self._copy(transfer, to_host)
        self._running.append((transfer.number, self._stream.record_event()))

    def _wait(self, number: int) -> None:
        """Have the current stream wait for the transfers up to this one."""
        self._poll()
        if events := [event for own, event in self._running if own <= number]:
            torch.cuda.current_stream(self._device.device).wait_event(events[-1])

    def _poll(self) -> int:
        while self._running and self._running[0][1].query():
            self._finished, _ = self._running.popleft()
        return self._finished

    def _copy(self, transfer: Transfer, to_host: bool) -> None:
        order = np.argsort(transfer.host_blocks)
        # A pool numbers its blocks from 1.
        places = np.take(transfer.host_blocks, order) - 1
        blocks = upload(np.take(transfer.blocks, order), self._device.device)
        for first in range(0, len(order), self._piece):
            own, at = blocks[first : first + self._piece], places[first : first + self._piece].tolist()
            piece = self._device[own].contiguous() if to_host else self._device.new_empty(len(at), *self._shape)
            breaks = (i for i in range(1, len(at)) if at[i] != at[i - 1] + 1 or not at[i] % self._slab)
            for start, stop in pairwise([0, *breaks, len(at)]):
                slab, offset = divmod(at[start], self._slab)
                on_device, on_host = piece[start:stop], self._slabs[slab][offset : offset + stop - start]
                target, source = (on_host, on_device) if to_host else (on_device, on_host)
                target.copy_(source, non_blocking=True)
            if not to_host:
                self._device[own] = piece

"""The group's operations on `torch.distributed`, kept to this machine."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from model_executors.native.model.group import Group
from model_executors.native.placement import Placement

# Neither library authenticates its peers, so their sockets stay on loopback whatever the environment says.
_LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}
_OTHER_ROUTES = ("NCCL_COMM_ID", "NCCL_OOB_NET_ENABLE", "GLOO_DEVICE_TRANSPORT")
# The server's own watch over progress decides what counts as a hang.
_PATIENCE = timedelta(days=1)


class DistributedGroup(Group):
    """A process joins one group, and stays in it to its end. `rendezvous` is a file that all ranks can open."""

    def __init__(self, rank: int, placement: Placement, rendezvous: str) -> None:
        self.rank, self.size = rank, len(placement.devices)
        self._device = torch.device(placement.devices[rank])
        self._through_host = placement.collectives == "gloo"
        os.environ.update(_LOOPBACK_ONLY)
        for name in _OTHER_ROUTES:
            os.environ.pop(name, None)
        if placement.on_gpu:
            torch.cuda.set_device(self._device)
        dist.init_process_group(
            placement.collectives,
            store=dist.FileStore(rendezvous, self.size),  # type: ignore[attr-defined,unused-ignore]
            rank=rank,
            world_size=self.size,
            timeout=_PATIENCE,
            device_id=None if self._through_host else self._device,
        )
        # NCCL takes its buffers at the first call, which must come before the cache is sized.
        self.least(0)

    def sum(self, x: Tensor) -> Tensor:
        total = (x.to("cpu", torch.float32) if self._through_host else x).contiguous()
        dist.all_reduce(total)
        return total.to(x)

    def broadcast(self, x: Tensor) -> None:
        shared = x.cpu() if self._through_host else x
        dist.broadcast(shared, src=0)
        x.copy_(shared)

    def least(self, number: int) -> int:
        value = torch.tensor([number], device="cpu" if self._through_host else self._device)
        dist.all_reduce(value, dist.ReduceOp.MIN)
        return int(value)

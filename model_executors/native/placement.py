"""How many ranks run a model, and on which devices."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from model_formats.spec.stack import ModelSpec, Sharding
from service_core.errors import FailedPrecondition, InvalidArgument, refuse_all
from service_core.options.load import LoadOptions


class Placement(msgspec.Struct, frozen=True):
    # One for each rank.
    devices: tuple[str, ...]
    collectives: Literal["nccl", "gloo"]
    # What the build's sharding asked for and does not get, and why.
    unapplied: dict[str, str] = {}
    # Empty on a GPU, and if the CPU was asked for.
    why_cpu: str = ""

    @property
    def on_gpu(self) -> bool:
        return self.devices[0] != "cpu"

    @property
    def allows_graphs(self) -> bool:
        """A graph cannot hold gloo's way through the host."""
        return self.collectives == "nccl"


def place(spec: ModelSpec, options: LoadOptions, gpus: int) -> Placement:
    """`gpus` is the number that this machine has."""
    ids, built = options.device_ids, spec.decoder.sharding
    _check_agreement(options)
    on_gpu = options.device == "cuda" or bool(ids) or (options.device == "auto" and gpus > 0)
    if ranks := options.ranks or len(ids):
        field = "device_ids" if ids else "ranks"
        refuse_all("INVALID_RANKS", f"{field}: this model cannot be split over {ranks} ranks", _misfits(spec, ranks))
        cause = f"{field} was set"
    else:
        most = min(built.tp * built.pp, max(gpus, 1)) if on_gpu else 1
        ranks = next(count for count in range(most, 0, -1) if not _misfits(spec, count))
        field, cause = "device", f"this machine has {gpus} GPU(s)" if on_gpu else "it is on the CPU"
    indices = ids or range(ranks)
    if on_gpu and max(indices) >= gpus:
        raise FailedPrecondition(
            "NO_SUCH_DEVICE", f"{field}: GPU {max(indices)} is wanted, but this machine has {gpus}."
        )
    devices = tuple(f"cuda:{index}" if on_gpu else "cpu" for index in indices)
    # NCCL refuses two ranks on one GPU.
    return Placement(
        devices, "nccl" if on_gpu and len(set(devices)) == ranks else "gloo", _unapplied(built, ranks, cause)
    )


def _check_agreement(options: LoadOptions) -> None:
    ids = options.device_ids
    if options.device == "cpu" and ids:
        raise InvalidArgument("CONFLICTING_OPTIONS", "device_ids names GPUs, but device is cpu. Leave one out.")
    if ids and options.ranks not in (None, len(ids)):
        raise InvalidArgument(
            "CONFLICTING_OPTIONS", f"ranks is {options.ranks}, but device_ids names {len(ids)}. Leave ranks out."
        )


def _misfits(spec: ModelSpec, ranks: int) -> list[str]:
    split = (replace(stack, sharding=Sharding(tp=ranks)) for stack in spec.stacks.values())
    return list(dict.fromkeys(complaint for stack in split for complaint in stack.sharding_complaints()))


def _unapplied(built: Sharding, ranks: int, cause: str) -> dict[str, str]:
    unapplied = {}
    if ranks < built.tp:
        unapplied["tp"] = f"built with tp={built.tp}, the model runs on {ranks} rank(s), since {cause}"
    if built.pp > 1:
        unapplied["pp"] = f"native has no pipeline stages; each of its {ranks} rank(s) runs all layers"
    return unapplied

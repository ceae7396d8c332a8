"""New weights for a served model, in place."""

import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, BinaryIO

import grpc

from enginehouse import shared_memory
from enginehouse.calls.base import Connections
from enginehouse.encoding import fill
from enginehouse.errors import Error, invalid
from enginehouse.state_dicts import lent_safetensors, safetensors
from enginehouse.v1.runtime_pb2 import UpdateWeightsRequest

# From the fastest.
_WAYS = ("cuda_ipc", "shared_memory", "grpc")
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class WeightUpdate:
    # What the summaries of later requests call these weights.
    version: str
    # How many stored tensors changed, and the given names that a build passes over too.
    tensors: int
    ignored: list[str]
    # How the tensors travelled to each replica, by its address.
    via: dict[str, str]


class WeightCalls(Connections):
    async def update_weights(
        self,
        name: str,
        state_dict: Mapping[str, Any],
        *,
        version: str | None = None,
        whole: bool = False,
        via: str | None = None,
    ) -> WeightUpdate:
        """Replace all or some of a served model's tensors, by its source's names, on each of this client's replicas.

        With `whole`, a missing tensor is an error. `via` insists on `cuda_ipc`, `shared_memory` or `grpc`.
        Leave the tensors unchanged until this returns.
        """
        if via not in (None, *_WAYS):
            raise invalid("INVALID_OPTION", f"via must be one of {', '.join(_WAYS)}.")
        fields = {"name": name, "version": version or uuid.uuid4().hex, "whole": whole}
        taken: dict[str, str] = {}
        failures: dict[str, Error] = {}
        with ExitStack() as held:
            files = _Files(state_dict, held)
            for address in self._runtime.addresses:
                try:
                    response, taken[address] = await self._update(address, fields, files, (via,) if via else _WAYS)
                except Error as error:
                    failures[address] = error
        if failures:
            address, first = next(iter(failures.items()))
            partly = f" That was at {address}; {', '.join(taken)} took the update." if taken else ""
            raise Error(first.code, first.reason, first.message + partly)
        return WeightUpdate(response.version, response.tensors, list(response.ignored), taken)

    async def _update(
        self, address: str, fields: Mapping[str, Any], files: "_Files", ways: tuple[str, ...]
    ) -> tuple[Any, str]:
        error = Error(
            grpc.StatusCode.FAILED_PRECONDITION, "SHARING_UNAVAILABLE", f"These tensors cannot travel by {ways[0]}."
        )
        for way in ways:
            if (messages := await self._transport.offload(files.messages, way, fields)) is None:
                continue
            try:
                call = self._runtime.start(address, "UpdateWeights", self._sendable(messages))
                return await self._transport.wait(call), way
            except grpc.RpcError as failure:
                error = Error.from_call(failure, self._runtime.describe(address))
            if error.reason != "SHARING_UNAVAILABLE":
                break
        raise error


class _Files:
    """The update as a safetensors file, made at most once in each form: gathering a `DTensor` is a collective."""

    def __init__(self, state_dict: Mapping[str, Any], held: ExitStack) -> None:
        self._state_dict, self._held = state_dict, held
        # By whether it lends the tensors. Only shared memory has a secret.
        self._made: dict[bool, tuple[BinaryIO, str] | None] = {}

    def messages(self, way: str, fields: Mapping[str, Any]) -> Iterator[UpdateWeightsRequest] | None:
        lends = way == "cuda_ipc"
        if way != "grpc" and not shared_memory.AVAILABLE:
            return None
        if lends not in self._made:
            self._made[lends] = self._make(lends)
        if (made := self._made[lends]) is None:
            return None
        (file, secret), first = made, UpdateWeightsRequest()
        fill(first.header, {**fields, "size": os.fstat(file.fileno()).st_size})
        if way == "grpc":
            return _in_pieces(first, file)
        fill(first.header.shared_memory, {"pid": os.getpid(), "descriptor": file.fileno(), "secret": secret})
        return iter([first])

    def _make(self, lends: bool) -> tuple[BinaryIO, str] | None:
        parts = lent_safetensors(self._state_dict) if lends else safetensors(self._state_dict)
        if parts is None:
            return None
        if shared_memory.AVAILABLE:
            file, secret = shared_memory.share(parts)
            return self._held.enter_context(file), secret
        file = self._held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        file.writelines(parts)
        file.flush()
        return file, ""


def _in_pieces(first: UpdateWeightsRequest, file: BinaryIO) -> Iterator[UpdateWeightsRequest]:
    """By position, since a refused call may still be reading when the next replica's begins."""
    yield first
    for offset in range(0, first.header.size, _PIECE_BYTES):
        yield UpdateWeightsRequest(data=os.pread(file.fileno(), _PIECE_BYTES, offset))

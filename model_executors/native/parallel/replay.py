"""Both ends of the leader's orders. A follower keeps no requests: it only repeats what happens on the device."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from model_executors.commands import Outcome, WeightCommand
from model_executors.native.kernels.batch import Site
from model_executors.native.rank import Rank
from model_executors.native.runner.inputs import Inputs, Ints, PageChanges, Pass, Shape
from model_executors.protocol import TensorFile
from model_formats.spec.stack import Stack
from service_core.failure import Failure
from service_core.processes.channel import Channel


class _Map(msgspec.Struct, tag=True, array_like=True):
    changes: PageChanges


class _MoveBeams(msgspec.Struct, tag=True, array_like=True):
    """The moves themselves go from device to device."""

    count: int
    last_position: int


class _Run(msgspec.Struct, tag=True, array_like=True):
    """A `Pass` whose arrays are their bytes."""

    stack: Stack
    at_least: Shape
    token_ids: bytes
    positions: bytes
    rows: bytes
    decodes: int
    tiles: list[tuple[int, int]]
    virtual: list[bytes]
    lora_slots: bytes | None
    wanted: list[int] | None
    lora_sites: frozenset[Site]
    features: bytes | None
    offsets: bytes | None


class _Fill(msgspec.Struct, tag=True, array_like=True):
    """Its answer is a `Failure`, or None."""

    slot: int
    file: TensorFile


class _Perform(msgspec.Struct, tag=True, array_like=True):
    """Its answer is an `Outcome`."""

    command: WeightCommand


class FollowerChannels:
    """The leader's end: its `Followers`."""

    def __init__(self, channels: Sequence[Channel]) -> None:
        self._channels = channels
        self._filling = threading.Lock()

    def map_pages(self, changes: PageChanges) -> None:
        if any(changes):
            self._send(_Map(changes))

    def move_beams(self, count: int, last_position: int) -> None:
        self._send(_MoveBeams(count, last_position))

    def run(self, work: Pass) -> None:
        inputs = work.inputs
        order = _Run(
            work.stack,
            work.at_least,
            inputs.token_ids.tobytes(),
            inputs.positions.tobytes(),
            inputs.rows.tobytes(),
            inputs.decodes,
            inputs.tiles,
            [_bytes(rows) for rows in inputs.virtual],
            None if inputs.lora_slots is None else inputs.lora_slots.tobytes(),
            inputs.wanted,
            work.lora_sites,
            None if work.features is None else _bytes(work.features),
            None if inputs.offsets is None else inputs.offsets.tobytes(),
        )
        self._send(order)

    def perform(self, command: WeightCommand, own: Callable[[WeightCommand], Outcome]) -> Outcome:
        # One order with an answer at a time.
        with self._filling:
            self._send(_Perform(command))
            outcomes: list[Outcome] = [own(command), *(channel.receive(Outcome) for channel in self._channels)]
        if unfinished := [one for one in outcomes if one.failure] or [one for one in outcomes if one.pending]:
            return unfinished[0]
        return msgspec.structs.replace(outcomes[0], read_artifact=any(one.read_artifact for one in outcomes))

    @contextlib.contextmanager
    def filling(self, slot: int, file: TensorFile) -> Iterator[None]:
        with self._filling:
            self._send(_Fill(slot, file))
            try:
                yield
            finally:
                failures = [channel.receive(Failure | None) for channel in self._channels]
        for failure in filter(None, failures):
            raise failure.error()

    def _send(self, order: _Map | _MoveBeams | _Run | _Fill | _Perform) -> None:
        encoded = msgspec.Raw(msgspec.msgpack.encode(order))
        for channel in self._channels:
            channel.send(encoded)


def follow(rank: Rank, leader: Channel) -> None:
    """Returns once the leader has gone."""
    kind = _Map | _MoveBeams | _Run | _Fill | _Perform
    with rank.active():
        while True:
            try:
                order = leader.receive(kind)
            except (EOFError, ConnectionError):
                return
            if isinstance(order, _Map):
                rank.runner.map_pages(order.changes)
            elif isinstance(order, _MoveBeams):
                moves = torch.empty(3, order.count, dtype=torch.int64, device=rank.device)
                rank.runner.move_beams(moves, order.last_position)
            elif isinstance(order, _Run):
                _run(rank, order)
            elif isinstance(order, _Perform):
                leader.send(rank.weights.perform(order.command))
            else:
                assert rank.lora is not None
                rank.lora.overwrite(order.slot, order.file).add_done_callback(functools.partial(_answer, leader))


def _run(rank: Rank, order: _Run) -> None:
    model = rank.model
    virtual = [_rows(data, model.dtype, model.row_width) for data in order.virtual]
    slots = None if order.lora_slots is None else _ints(order.lora_slots)
    token_ids, positions, rows = _ints(order.token_ids), _ints(order.positions), _ints(order.rows)
    inputs = Inputs(token_ids, positions, rows, order.decodes, order.tiles, virtual, slots, order.wanted)
    inputs.offsets = None if order.offsets is None else _ints(order.offsets)
    if rank.lora is not None:
        rank.lora.sites = order.lora_sites
    if order.stack == "decoder":
        rank.runner.decode(inputs, order.at_least)
        return
    width = model.spec.decoder.encoder_hidden_size or 0
    features = None if order.features is None else _rows(order.features, model.dtype, width)
    rank.runner.encode(inputs, order.at_least, features)


def _answer(leader: Channel, load: Future[Any]) -> None:
    error = load.exception()
    leader.send(None if error is None else Failure.of(error))


def _ints(data: bytes) -> Ints:
    return np.frombuffer(data, np.int32)


def _bytes(rows: Tensor) -> bytes:
    return rows.contiguous().view(torch.uint8).numpy().tobytes()


def _rows(data: bytes, dtype: torch.dtype, width: int) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype).view(-1, width)

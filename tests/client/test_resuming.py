"""Uploads and pulls over connections that break."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import enginehouse
from enginehouse import resuming
from enginehouse.files import Upload
from enginehouse.v1.common_pb2 import FileChunk
from service_core.errors import ServiceError
from service_core.rpc import incoming
from service_core.store import Store
from tests.fleet.servers import Proxy
from tests.store.contract import register, write_files
from tests.store.damage import flip
from tests.support.services import wait_until

MIB = 1 << 20
SIZES = {"a": 3 * MIB, "b/empty": 0, "c": 33 * MIB + 5, "d": 7}
SIZE = sum(SIZES.values())


class Interrupt(BaseException):
    """As Ctrl-C."""


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(resuming, "_PAUSE_SECONDS", 0.05)


@pytest.fixture
def relay(client):
    """`relay(address, life)` gives a client whose connections break after `life` bytes each, and their proxy."""
    opened = []

    def relay(address=client.builder_address, life=float("inf"), kind=enginehouse.Client):
        opened.append(proxy := Proxy(int(address.rpartition(":")[2]), life))
        return kind(*[proxy.url.removeprefix("http://")] * 2), proxy

    yield relay
    for proxy in opened:
        proxy.close()


@pytest.fixture
def contents():
    return {name: os.urandom(size) for name, size in SIZES.items()}


@pytest.fixture
def stored(client, contents, tmp_path):
    return f"model@{register(Store(str(client.home / 'store'), tmp_path / 'cache'), tmp_path / 'in', contents)}"


@pytest.fixture
def unfinished(client):
    """Gives the folders of the uploads that this test has left unfinished on the builder."""
    others = set(client.home.glob("incoming/sources/files/*"))
    return lambda: set(client.home.glob("incoming/sources/files/*")) - others


def _files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", [enginehouse.Client, enginehouse.AsyncClient])
def test_an_upload_ends_though_no_connection_lasts_for_it(client, relay, contents, unfinished, tmp_path, kind):
    write_files(tmp_path, contents)
    (flaky, proxy), seen = relay(life=16 * MIB, kind=kind), []
    outcome = flaky.upload(tmp_path, lambda *done: seen.append(done))
    source = outcome if isinstance(outcome, str) else asyncio.run(outcome)
    assert source == client.upload(tmp_path)
    assert (seen[-1], proxy.connections >= 3) == ((SIZE, SIZE), True)
    assert not unfinished()


def test_an_adapter_is_resumed_too(client, serve, relay, tmp_path):
    name, table = serve("llama", max_virtual_tokens=8).name, np.ones((4, 64), np.float32)
    np.save(tmp_path / "table.npy", table)
    os.truncate(tmp_path / "table.npy", SIZE)
    with closing(relay(client.runtime_address, life=16 * MIB)[0]) as flaky:
        resumed = flaky.put_prompt_table(name, "resumed", tmp_path / "table.npy")
    assert resumed.digest == client.put_prompt_table(name, "resumed", table).digest


@pytest.mark.parametrize("damaged", [False, True])
def test_a_later_call_resumes_an_upload_unless_its_start_differs(
    client, relay, contents, unfinished, tmp_path, monkeypatch, damaged
):
    write_files(tmp_path, contents)
    with monkeypatch.context() as patch, pytest.raises(enginehouse.Error, match="connection"):
        patch.setattr(resuming.Patience, "pause", lambda _: _value(False))
        cut, _ = relay(life=30 * MIB, kind=lambda *addresses: enginehouse.Client(*addresses, retries=0))
        cut.upload(tmp_path)
    (folder,) = wait_until(unfinished)
    wait_until((folder / "c").exists)
    if damaged:
        flip(folder / "a")
    again, proxy = relay()
    assert again.upload(tmp_path) == client.upload(tmp_path)
    assert (proxy.moved > SIZE) == damaged


async def _value(value):
    return value


def test_equal_uploads_at_once_all_succeed(client, contents, tmp_path):
    write_files(tmp_path, {"a": contents["a"]})
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(client.upload, [tmp_path] * 8))) == 1


def test_a_stalled_call_gives_way_a_blob_is_never_written_to_and_old_uploads_go(tmp_path, monkeypatch):
    upload, server = Upload({"a": b"12", "b": b"34"}), incoming.Incoming(tmp_path / "incoming", 100)

    async def send(chunks, stall=False):
        monkeypatch.setattr(incoming, "STALL_SECONDS", 0.05 if stall else 60)

        async def stream():
            for chunk in chunks:
                yield chunk
            await asyncio.sleep(60 * stall)

        try:
            async with server.receive(stream(), upload.resumable(), tmp_path / "scratch") as folder:
                return _files(folder)
        except ServiceError as error:
            return error.reason

    def begin():
        return asyncio.run(send([FileChunk(path="a", data=b"12"), FileChunk(path="b", data=b"3")], stall=True))

    assert (begin(), server.received(upload.resumable().id)) == ("UPLOAD_STALLED", 3)
    assert asyncio.run(send(upload.chunks(openings=upload.openings(3)))) == {"a": b"12", "b": b"34"}

    begin()
    os.link(next(tmp_path.glob("incoming/files/*/b")), tmp_path / "blob")
    assert asyncio.run(send(upload.chunks(openings=upload.openings(3)))) == "UPLOAD_OUT_OF_STEP"
    assert (tmp_path / "blob").read_bytes() == b"3"

    assert asyncio.run(send([FileChunk(path="a", data=b"12")])) == "UPLOAD_INCOMPLETE"
    os.utime(next(tmp_path.glob("incoming/files/*")), (0, 0))
    assert incoming.Incoming(tmp_path / "incoming", 100).received(upload.resumable().id) == 0


def test_a_pull_ends_though_no_connection_lasts_for_it(relay, stored, contents, tmp_path):
    flaky, proxy = relay(life=16 * MIB)
    flaky.pull(stored, tmp_path / "out")
    assert (_files(tmp_path / "out"), proxy.connections >= 3) == (contents, True)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a", "b", "c", "d"]


@pytest.mark.parametrize("damaged", [False, True])
def test_a_later_call_resumes_a_pull_unless_its_start_differs(client, relay, stored, contents, tmp_path, damaged):
    def interrupt(done, total):
        if done > 30 * MIB:
            raise Interrupt

    with pytest.raises(Interrupt):
        client.pull(stored, tmp_path / "out", progress=interrupt)
    (staging,) = (tmp_path / "out").iterdir()
    if damaged:
        flip(staging / "a")
    again, proxy = relay()
    again.pull(stored, tmp_path / "out")
    assert (_files(tmp_path / "out"), staging.exists()) == (contents, False)
    assert proxy.moved > SIZE if damaged else proxy.moved < 7 * MIB

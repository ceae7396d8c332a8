"""PostgreSQL and SeaweedFS on loopback, and a proxy with which a test can cut the store off."""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import urllib.request
from contextlib import suppress
from pathlib import Path

import psycopg

from service_core.processes.fork_server import die_with_parent
from tests.support.services import wait_until

HOST = "127.0.0.1"
BUCKET = "fleet"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_REGION": "us-east-1"}
# The kernel gives out ports from 32768 on, so no other socket gets one of these while its server starts or restarts.
# Test processes that run side by side begin at different ones.
_ports = itertools.count(10_000 + os.getpid() % 400 * 50)


def free_ports(count):
    return list(itertools.islice(filter(_is_free, _ports), count))


def _is_free(port):
    with suppress(OSError), socket.create_server((HOST, port)):
        return True
    return False


def _program(name):
    # Debian keeps PostgreSQL's programs off the PATH.
    path = os.pathsep.join([os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))])
    found = shutil.which(name, path=path)
    assert found, f"The fleet tests need `{name}` on the PATH; .ci/run shows how to install it."
    return found


def _start(command, folder, user=None):
    with (folder / "log").open("ab") as log:
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, user=user, preexec_fn=die_with_parent)


class Postgres:
    def __init__(self, folder):
        self._folder = folder
        (self._port,) = free_ports(1)
        # It refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(folder, self._user)
        options = ["--no-sync", "--auth=trust", "--username=enginehouse", "--encoding=UTF8", "--locale=C"]
        assert self._start("initdb", *options).wait() == 0, (folder / "log").read_text()
        self.start()

    def start(self):
        self._process = self._start("postgres", "-h", HOST, "-p", str(self._port), "-k", self._folder)
        wait_until(self._answers, timeout=300, interval=0.2)

    def crash(self):
        """An immediate shutdown, which the next start must recover from."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def new_database(self, name):
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(psycopg.sql.SQL("CREATE DATABASE {}").format(psycopg.sql.Identifier(name)))
        return self._url(name)

    def _url(self, database):
        return f"postgresql://enginehouse:secret-word@{HOST}:{self._port}/{database}"

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with suppress(psycopg.OperationalError), psycopg.connect(self._url("postgres")):
            return True
        return False

    def _start(self, program, *arguments):
        return _start([_program(program), "-D", self._folder / "data", *arguments], self._folder, self._user)


class Seaweed:
    def __init__(self, folder):
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = ports["s3.port"]
        key = {"accessKey": CREDENTIALS["AWS_ACCESS_KEY_ID"], "secretKey": CREDENTIALS["AWS_SECRET_ACCESS_KEY"]}
        identities = [
            {"name": "tests", "credentials": [key], "actions": ["Admin"]},
            {"name": "anonymous", "actions": ["Admin"]},
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        flags = ports | {
            "dir": folder,
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 64,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        self._process = _start(
            [_program("weed"), "server", *(f"-{name}={value}" for name, value in flags.items())], folder
        )

    def wait_until_ready(self):
        wait_until(lambda: self._put(BUCKET, b""), timeout=300, interval=0.5)
        wait_until(lambda: self._put(f"{BUCKET}/ready", b"x" * 4096), timeout=300, interval=0.5)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _put(self, path, data):
        assert self._process.poll() is None, "SeaweedFS has exited"
        request = urllib.request.Request(f"http://{HOST}:{self.port}/{path}", data, method="PUT")
        with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30):
            return True
        return False


class Proxy:
    """Drops every connection while `allowance`, the bytes that the server may still send, is used up.

    It also drops each connection that has carried `life` bytes one way.
    """

    def __init__(self, port, life=float("inf")):
        self._life = life
        self.connections = self.moved = 0
        self.allowance = float("inf")
        self.sent = 0
        self._port = port
        self._listener = socket.create_server((HOST, 0))
        self.url = f"http://{HOST}:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=[self._listener.accept()[0]], daemon=True).start()

    def _relay(self, client):
        self.connections += 1
        with client, socket.create_connection((HOST, self._port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=[client, server, False], daemon=True).start()
            self._pump(server, client, True)

    def _pump(self, source, sink, counted):
        life = self._life
        with suppress(OSError):
            while (data := source.recv(1 << 18)) and self.allowance > 0 and life > 0:
                life -= len(data)
                self.moved += len(data)
                if counted:
                    self.sent += len(data)
                    self.allowance -= len(data)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

"""Run the services as child processes on this machine."""

import importlib.util
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import grpc

from enginehouse.client import Client, Job
from enginehouse.endpoint import FilePath
from enginehouse.errors import Error
from enginehouse.interpreter import module_command
from enginehouse.shared_queue import join_queue, setting_values
from enginehouse.values import Artifact, BuildEvent

Role = Literal["builder", "runtime"]
Settings = Mapping[str, Any]

_STOP_SECONDS = 45
# These describe a deployment's ports and credentials, which private services must not take over.
_DEPLOYMENT_SUFFIXES = ("_LISTEN", "_TLS_CERT", "_TLS_KEY", "_TLS_CLIENT_CA", "_TOKENS_FILE")


def server_environment(environment: Mapping[str, str] | None = None) -> dict[str, str]:
    """The variables with which to run a server's module. Raises if the servers are not installed."""
    spec = importlib.util.find_spec("service_core")
    if spec is None or spec.origin is None:
        message = "This needs the servers, and only `enginehouse-client` is installed. Install `enginehouse` instead."
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, "SERVERS_NOT_INSTALLED", message)
    # `python -m` would import from the current folder, which may be a downloaded model's, with code in it.
    in_checkout = Path(spec.origin).resolve().parents[1] == Path.cwd().resolve()
    return {**(os.environ if environment is None else environment), **({} if in_checkout else {"PYTHONSAFEPATH": "1"})}


def home_folder(home: FilePath | None = None) -> Path:
    return Path(home or os.environ.get("ENGINEHOUSE_HOME") or "~/.enginehouse").expanduser().absolute()


class Service:
    """A server process. It holds a pipe from this process, and stops when that closes, however this one ends."""

    def __init__(
        self, role: Role, settings: Settings, log: Path | None = None, environment: Mapping[str, str] | None = None
    ) -> None:
        """`settings` become flags. Without `log`, the server writes to this process's standard error."""
        self.role = role
        self.log = log
        self.address = ""
        self.addresses: dict[str, str] = {}
        environment = server_environment(environment)
        with ExitStack() as stack:
            locks = stack.enter_context(join_queue(settings, environment)) if role == "builder" else []
            stream = stack.enter_context(log.open("ab")) if log else None
            self._log_start = stream.tell() if stream else 0
            self.process = subprocess.Popen(
                [*module_command(f"{role}_service", environment), "--stop-with-stdin", *_flags(settings)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stream,
                env=environment,
                pass_fds=locks,
                start_new_session=True,  # Ctrl-C is for the caller, who decides whether to stop
            )

    def wait_until_ready(self) -> None:
        for line in self.process.stdout or ():
            if line.startswith(b'{"listening"'):
                others = json.loads(line)
                self.address = others.pop("listening")
                self.addresses = {self.role: self.address, **others}
                return
        self.process.wait()
        said = self.log.read_bytes()[self._log_start :].decode(errors="replace").strip() if self.log else ""
        cause = f": {said.splitlines()[-1]} (see {self.log})" if said else f" (exit status {self.process.returncode})."
        raise Error(grpc.StatusCode.UNAVAILABLE, "START_FAILED", f"The {self.role} did not start{cause}")

    def ask_to_stop(self) -> None:
        if self.process.stdin:
            self.process.stdin.close()

    def stop(self) -> None:
        self.ask_to_stop()
        try:
            self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.process.kill()
            self.process.wait()
            if self.process.stdout:
                self.process.stdout.close()


def stop_all(services: Sequence[Service]) -> None:
    with ExitStack() as stack:
        for service in services:
            service.ask_to_stop()
            stack.callback(service.stop)


def start_all(
    settings: Mapping[Role, Settings], logs: Path | None = None, environment: Mapping[str, str] | None = None
) -> list[Service]:
    """Start the services side by side, and return when all listen. If one fails, none is left."""
    services: list[Service] = []
    try:
        for role, own in settings.items():
            services.append(Service(role, own, logs / f"{role}.log" if logs else None, environment))
        for service in services:
            service.wait_until_ready()
    except BaseException:
        stop_all(services)
        raise
    return services


class LocalClient(Client):
    """A client that owns its two services, and stops them when it is closed."""

    def __init__(self, home: Path, builder: Service, runtime: Service) -> None:
        super().__init__(builder.address, runtime.address, tls=False)
        self.home = home
        self.builder = builder
        self.runtime = runtime
        self._scratch = ExitStack()

    def close(self) -> None:
        super().close()
        with self._scratch:
            stop_all([self.builder, self.runtime])


def local(
    home: FilePath | None = None, *, builder: Settings | None = None, runtime: Settings | None = None, **settings: Any
) -> LocalClient:
    """Start both services on free loopback ports, with their state in `home`, and return a client for them.

    Other keywords are settings of both servers; `builder` and `runtime` hold those of one. Logs go to `home/logs`.
    """
    environment = {
        name: value
        for name, value in server_environment().items()
        if not (name.startswith("ENGINEHOUSE_") and name.endswith(_DEPLOYMENT_SUFFIXES))
    }
    folder = home_folder(home)
    try:
        (folder / "logs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"Cannot use {folder} as the state folder: {error.strerror}."
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, "START_FAILED", message) from None
    shared = {"home": folder, "listen": "127.0.0.1:0", "allowed_roots": "/", **settings}
    roles: dict[Role, Settings] = {"builder": {**shared, **(builder or {})}, "runtime": {**shared, **(runtime or {})}}
    return LocalClient(folder, *start_all(roles, folder / "logs", environment))


def throwaway(home: FilePath | None, **settings: Any) -> LocalClient:
    """As `local`, with a queue that ends with the client: no other builder takes its builds, and it takes none."""
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="enginehouse-queue-"))
        client = local(home, builder={"queue": f"sqlite:///{scratch}/queue.sqlite", "worker": True}, **settings)
        client._scratch.push(stack.pop_all())
    return client


def wait_or_cancel(job: Job, on_event: Callable[[BuildEvent], object]) -> Artifact:
    """For a private builder, which would otherwise go on with an interrupted build."""
    try:
        return job.wait(on_event)
    except (KeyboardInterrupt, SystemExit):
        job.cancel()
        raise


def _flags(settings: Settings) -> list[str]:
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            flags += [f"--{flag}={item}" for item in setting_values(value)]
    return flags

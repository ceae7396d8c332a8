"""What a `model_dir` holds: one model with its adapters, and the services that build and run it."""

import contextlib
import hashlib
import logging
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc

from enginehouse.endpoint import FilePath
from enginehouse.errors import Error
from enginehouse.launch import LocalClient, throwaway, wait_or_cancel
from enginehouse.values import Artifact, BuildEvent

MODEL = "model"
_HOME = "enginehouse"
_repositories: "weakref.WeakValueDictionary[Path, Repository]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


def adapter_name(kind: str, key: str) -> str:
    """NeMo takes any text as a task's name, and an adapter's name has rules. Digits are left to LoRA uids."""
    if re.fullmatch(r"[A-Za-z][A-Za-z0-9._-]{0,127}", key):
        return key
    return f"{kind}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"


class Repository:
    """Its services start on first use, and stop when the last exporter on the folder has gone."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._client: LocalClient | None = None
        self.on_event: Callable[[BuildEvent], object] = _log

    @staticmethod
    def of(model_dir: FilePath) -> "Repository":
        home = Path(model_dir).expanduser().resolve() / _HOME
        with _lock:
            repository = _repositories.get(home)
            # Scripts often delete the folder before they export again.
            if repository is None or (repository._client and not home.exists()):
                repository = _repositories[home] = Repository(home)
            return repository

    @property
    def client(self) -> LocalClient:
        with _lock:
            if self._client is None:
                # All state stays in the folder, whatever fleet the environment's variables describe.
                self._client = throwaway(self._home, store=self._home / "store", runtime={"pool": "default"})
                self._close_client = weakref.finalize(self, self._client.close)
            return self._client

    def close(self) -> None:
        """Frees the model's memory. The store keeps the model and its adapters."""
        with _lock:
            if self._client is not None:
                self._close_client()
                self._client = None

    def artifact(self) -> Artifact | None:
        with _unless_missing():
            return self.client.get_artifact(MODEL) if self._home.exists() else None
        return None

    def publish(self, source: FilePath, replace: bool, options: dict[str, Any]) -> Artifact:
        """The earlier model and its adapters go only once the new one is built and verified."""
        if not replace and self.artifact():
            message = f"{self._home.parent} already holds a model. Set delete_existing_files=True to replace it."
            raise Error(grpc.StatusCode.ALREADY_EXISTS, "MODEL_EXISTS", message)
        artifact = wait_or_cancel(self.client.build(source, MODEL, **options), self.on_event)
        with _unless_missing():
            self.client.unload(MODEL, adapters="drop")
        self.client.collect_garbage()
        return artifact

    def has_adapter(self, name: str) -> bool:
        return any(adapter.name == name for adapter in self.client.list_adapters(MODEL))


def _log(event: BuildEvent) -> None:
    if event.message:
        logging.getLogger(__name__).info("%s: %s", event.stage, event.message)


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except Error as error:
        if error.code is not grpc.StatusCode.NOT_FOUND:
            raise

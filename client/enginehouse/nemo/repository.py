"""What a `model_dir` holds: one model with its adapters, and the services that build and run it."""

import contextlib
import hashlib
import logging
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import grpc

from enginehouse.endpoint import FilePath
from enginehouse.errors import Error
from enginehouse.launch import LocalClient, throwaway, wait_or_cancel
from enginehouse.state_dicts import write_state_dict
from enginehouse.values import Artifact, BuildEvent, Model

MODEL = "model"
_HOME = "enginehouse"
# A build can take weights that are refused for these reasons.
_NEEDS_BUILD = ("NOT_UPDATABLE", "TIED_WEIGHTS", "OUT_OF_MEMORY", "CANARY_IN_PROGRESS")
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
        # The weights of the last refit in place, until they are an artifact.
        self._unpublished = home / "refit.safetensors"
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
        self._unpublished.unlink(missing_ok=True)
        with _unless_missing():
            self.client.unload(MODEL, adapters="drop")
        self.client.collect_garbage()
        return artifact

    def refit(self, state_dict: Mapping[str, Any]) -> None:
        """In place, if that gives what a build would. The weights are saved too, so that the folder has them."""
        model = self.client.get_model(MODEL)
        if not (_updates_as_it_builds(model, self.client.get_artifact(model.artifact)) and self._update(state_dict)):
            self._rebuild(state_dict)

    def load(self, **options: Any) -> Model:
        """With the weights of the last refit, which become an artifact now if they are none yet."""
        model = self.client.load(MODEL, adapters="keep", **options)
        if self._unpublished.exists():
            self._rebuild(self._unpublished)
            return self.client.get_model(MODEL)
        return model

    def _update(self, state_dict: Mapping[str, Any]) -> bool:
        with tempfile.TemporaryDirectory(dir=self._home, prefix=".refit-") as scratch:
            write_state_dict(state_dict, Path(scratch))
            try:
                self.client.update_weights(MODEL, state_dict, whole=True)
            except Error as error:
                if error.reason not in _NEEDS_BUILD:
                    raise
                return False
            Path(scratch, "model.safetensors").replace(self._unpublished)
        return True

    def _rebuild(self, weights: Mapping[str, Any] | Path) -> None:
        self.client.refit(MODEL, weights, adapters="keep")
        self._unpublished.unlink(missing_ok=True)
        self.client.collect_garbage()

    def has_adapter(self, name: str) -> bool:
        return any(adapter.name == name for adapter in self.client.list_adapters(MODEL))


def _updates_as_it_builds(model: Model, artifact: Artifact) -> bool:
    """A build calibrates FP8 again, and derives some adapters from its weights."""
    calibrated = artifact.options.get("quantization") == "fp8" or artifact.options.get("kv_cache_quantization")
    adapted = artifact.limits.max_lora_rank or artifact.limits.max_virtual_tokens
    return model.backend == "native" and not (calibrated or adapted)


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

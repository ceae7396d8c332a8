"""The backends that run an artifact, behind one protocol. A new one is a folder and a row of `BACKENDS`."""

from pathlib import Path

from msgspec.structs import replace

from model_executors.backend import Backend
from model_executors.native.backend import Native
from model_executors.protocol import Executor
from model_executors.trtllm.backend import Trtllm
from service_core.errors import InvalidArgument, refuse_all
from service_core.options.build import Limits
from service_core.options.load import LoadOptions

# In the order in which `auto` tries them.
BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (Trtllm(), Native())}
# Runs every conversion on any machine, so it is the one that proves a conversion right.
REFERENCE_BACKEND = Native.name


def candidates(name: str) -> list[Backend]:
    """The backends that a `backend` option allows."""
    if name != "auto" and name not in BACKENDS:
        names = ", ".join(["auto", *sorted(BACKENDS)])
        raise InvalidArgument("INVALID_FIELD", f"backend cannot be {name!r:.80}: choose from {names}.")
    return [backend for backend in BACKENDS.values() if name in ("auto", backend.name)]


def open_executor(backend: str, folder: Path, limits: Limits, options: LoadOptions) -> Executor:
    """Load the artifact laid out in `folder`."""
    row = BACKENDS[backend]
    refused = [f"{name}: {why}" for name, why in row.unclaimed(options, speed_only=False).items()]
    refuse_all("INVALID_LOAD_OPTIONS", f"The {backend} backend cannot load this", refused)
    executor = row.open(folder, limits, options)
    unapplied = row.unclaimed(options, speed_only=True) | executor.capabilities.unapplied_options
    executor.capabilities = replace(executor.capabilities, unapplied_options=unapplied)
    return executor

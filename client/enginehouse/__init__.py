"""Build checkpoints into verified artifacts, and generate from them, over gRPC."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from enginehouse.calls.builds import AsyncJob
    from enginehouse.client import AsyncClient, Client, Job, Session
    from enginehouse.endpoint import Tls
    from enginehouse.errors import Error
    from enginehouse.launch import local
    from enginehouse.results import Result, Sequence
    from enginehouse.session import AsyncSession
    from enginehouse.values import Adapter, Artifact, Build, BuildEvent, Delta, Model, Summary, ToolCall

__all__ = [
    "Adapter",
    "Artifact",
    "AsyncClient",
    "AsyncJob",
    "AsyncSession",
    "Build",
    "BuildEvent",
    "Client",
    "Delta",
    "Error",
    "Job",
    "Model",
    "Result",
    "Sequence",
    "Session",
    "Summary",
    "Tls",
    "ToolCall",
    "local",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Import on first use, so that `--help` and users of the bare stubs do not pay for the SDK."""
        for module_name in ("errors", "values", "results", "client", "launch") if name in __all__ else ():
            module = importlib.import_module(f"enginehouse.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
        raise AttributeError(f"module 'enginehouse' has no attribute {name!r}")

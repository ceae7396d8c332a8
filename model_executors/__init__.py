"""The backends that run an artifact, behind one protocol."""

from pathlib import Path

from model_executors.protocol import Executor
from service_core.options.build import Backend, Limits
from service_core.options.load import LoadOptions


def open_executor(backend: Backend, folder: Path, limits: Limits, options: LoadOptions) -> Executor:
    """Load the artifact laid out in `folder`. The imports wait until now, since each brings in torch."""
    if backend == "trtllm":
        from model_executors.trtllm.ranks import open_ranks

        return open_ranks(folder, limits, options)
    from model_executors.native.opening import open_native

    return open_native(folder, limits, options)

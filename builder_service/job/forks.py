"""Where a build's children come from."""

import os
from pathlib import Path

from service_core.processes.children import Child, ForkServer

PREPARE, PIPELINE = "builder_service.job.prepare", "builder_service.job.pipeline"

# What each would otherwise import on first use.
_LAZY_IMPORTS = {PREPARE: ["huggingface_hub.hf_api"], PIPELINE: ["builder_service.job.preload"]}


class Forks:
    """Two fork servers, so that a build from the cache never waits for torch to be imported."""

    def __init__(self) -> None:
        # Libraries ask for GPUs as they are imported, and asking CUDA itself would leave it unusable after a fork.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        # Progress goes out as events; bars would only fill the output that a failed build keeps.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        self._servers = {module: ForkServer([module, *lazy]) for module, lazy in _LAZY_IMPORTS.items()}

    async def start(self, module: str, output: Path) -> Child:
        return await self._servers[module].start(f"{module}:main", log_file=output)

    def close(self) -> None:
        for server in self._servers.values():
            server.close()

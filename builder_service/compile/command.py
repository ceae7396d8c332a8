"""Runs TensorRT-LLM's programs, with their output as the build's log."""

import collections
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from builder_service.compile.flags import Flags, as_arguments
from model_formats.trtllm.config import CONFIG_FILE
from service_core.errors import FailedPrecondition, ResourceExhausted
from service_core.processes.children import describe_exit
from service_core.textfiles import read_json

_QUOTED_LINES = 20
_CACHE = "timing.cache"


def run_trtllm_build(
    checkpoint: Path, output: Path, flags: Flags, timing_cache: Path, log: Callable[[str], None]
) -> None:
    """Builds that run side by side each work on a copy of the timing cache, and the last to end replaces it."""
    timing_cache.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=timing_cache.parent) as scratch:
        copy = Path(scratch, _CACHE)
        if timing_cache.exists():
            shutil.copyfile(timing_cache, copy)
        # The build turns this key into an object that it then fails to copy.
        view = view_without("runtime_defaults", checkpoint, Path(scratch, "checkpoint"))
        paths: Flags = {
            "checkpoint_dir": str(view),
            "output_dir": str(output.absolute()),
            "input_timing_cache": _CACHE if copy.exists() else None,
            "output_timing_cache": _CACHE,
        }
        # As a module it is surely the installation whose versions the manifest records, whatever is on PATH.
        run_module("trtllm-build", "tensorrt_llm.commands.build", as_arguments(paths | flags), Path(scratch), log)
        if copy.exists():
            copy.replace(timing_cache)


def view_without(key: str, folder: Path, view: Path) -> Path:
    """Fill `view` with links to a model's files, and with its config less one key."""
    view.mkdir(parents=True)
    for file in folder.iterdir():
        if file.name != CONFIG_FILE:
            (view / file.name).symlink_to(file.absolute())
    config = read_json(folder / CONFIG_FILE)
    config.pop(key, None)
    (view / CONFIG_FILE).write_text(json.dumps(config), encoding="utf-8")
    return view.absolute()


def run_module(label: str, module: str, arguments: list[str], scratch: Path, log: Callable[[str], None]) -> None:
    log(" ".join([label, *arguments]))
    tail: collections.deque[str] = collections.deque(maxlen=_QUOTED_LINES)
    with subprocess.Popen(
        [sys.executable, "-u", "-m", module, *arguments],
        cwd=scratch,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in filter(None, map(str.rstrip, process.stdout or ())):
                tail.append(line)
                log(line)
        except BaseException:
            process.kill()
            raise
    if not process.returncode:
        return
    report = "\n".join([f"{label} {describe_exit(process.returncode)}. Its last lines:", *tail])
    if "outofmemory" in report.lower().replace(" ", ""):
        advice = "Lower max_batch_size, max_input_len or max_num_tokens, or raise tp."
        raise ResourceExhausted("COMPILE_OUT_OF_MEMORY", f"{report}\n{advice}")
    raise FailedPrecondition("COMPILE_FAILED", report)

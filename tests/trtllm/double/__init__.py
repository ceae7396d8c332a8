"""A strict stand-in for TensorRT-LLM 1.2, its GPUs and `mpirun`.

`site` goes on the Python path and `bin` on PATH. With ENGINEHOUSE_TEST_TRTLLM=real, neither does.
"""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

HERE = Path(__file__).parent
REAL = os.environ.get("ENGINEHOUSE_TEST_TRTLLM") == "real"
# TensorRT may compute float32 products in TF32.
TOLERANCE = 2e-2 if REAL else 1e-4
double_only = pytest.mark.skipif(REAL, reason="arranges what only the double lets a test arrange")

_modules = {}


def environment(**settings):
    """`settings` are the double's own: gpus, capability, memory_mib, free_mib, version, broken, build_error."""
    if REAL:
        return {}
    paths = [str(HERE / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "PYTHONPATH": os.pathsep.join(paths),
        "PATH": os.pathsep.join([str(HERE / "bin"), os.environ["PATH"]]),
        **{f"DOUBLE_{name.upper()}": str(value) for name, value in settings.items()},
    }


@contextlib.contextmanager
def installed(**settings):
    """For this process and those that it starts meanwhile. Keep it short: other tests must not see the double."""
    if REAL:
        yield
        return
    sys.modules.update(_modules)
    try:
        with (
            mock.patch.dict(os.environ, environment(**settings)),
            mock.patch("sys.path", [str(HERE / "site"), *sys.path]),
        ):
            yield
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] in ("tensorrt", "tensorrt_llm")]:
            _modules[name] = sys.modules.pop(name)

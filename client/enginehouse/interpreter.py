"""Starts Python so that it imports nothing from the current folder, which may be a downloaded model's."""

import os
import sys
from collections.abc import Mapping

FORGET_CURRENT_FOLDER = "import sys; sys.path[:] = filter(None, sys.path)"


def module_command(module: str, environment: Mapping[str, str] = os.environ) -> list[str]:
    """`python -m`, honouring PYTHONSAFEPATH on Python 3.10 too."""
    if sys.version_info >= (3, 11) or not environment.get("PYTHONSAFEPATH"):
        return [sys.executable, "-m", module]
    run = f"import runpy; runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    return [sys.executable, "-c", f"{FORGET_CURRENT_FOLDER}; {run}"]

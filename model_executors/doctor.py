"""`enginehouse doctor`: what this machine can build and serve."""

import argparse
import json
import platform
import sys
from importlib import metadata
from typing import Any

import msgspec

from model_executors import BACKENDS, REFERENCE_BACKEND
from service_core.hardware.machine import this_machine
from service_core.hardware.target import target_of

_PACKAGES = ("enginehouse", "torch", "triton", "transformers", "tokenizers", "numpy", "grpcio")


def report() -> dict[str, Any]:
    machine = this_machine()
    findings = {name: backend.examine(machine) for name, backend in BACKENDS.items()}
    return {
        "python": platform.python_version(),
        "packages": {name: _version(name) for name in _PACKAGES},
        "gpus": msgspec.to_builtins(machine.gpus),
        "target": msgspec.to_builtins(target_of(machine)),
        "backends": {name: {"available": runs, "detail": detail} for name, (runs, detail) in sorted(findings.items())},
        "auto": next((name for name, (runs, _) in findings.items() if runs), REFERENCE_BACKEND),
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _as_text(found: dict[str, Any]) -> str:
    gpus = [f"{gpu['name']} ({gpu['capability']}, {gpu['memory_bytes'] / 2**30:.0f} GiB)" for gpu in found["gpus"]]
    rows = [
        ("Python", found["python"]),
        *((name, version or "not installed") for name, version in found["packages"].items()),
        *([(f"GPU {index}", gpu) for index, gpu in enumerate(gpus)] or [("GPU", "none")]),
        *(
            (name, f"{'yes' if backend['available'] else 'no'}: {backend['detail']}")
            for name, backend in found["backends"].items()
        ),
        ("backend=auto", found["auto"]),
    ]
    return "\n".join(f"{name:<14}{value}" for name, value in rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="enginehouse doctor", description="Report what this machine can do.")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--require", choices=sorted(BACKENDS), help="exit with 1 unless this backend can run")
    arguments = parser.parse_args()
    found = report()
    print(json.dumps(found) if arguments.json else _as_text(found))
    return 0 if found["backends"][arguments.require or REFERENCE_BACKEND]["available"] else 1


if __name__ == "__main__":
    sys.exit(main())

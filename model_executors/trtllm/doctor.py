"""`enginehouse doctor`: what this machine can build and serve."""

import argparse
import json
import platform
import sys
from importlib import metadata
from typing import Any

import msgspec

from service_core.hardware.machine import this_machine
from service_core.hardware.target import target_of

_PACKAGES = ("enginehouse", "torch", "triton", "transformers", "tokenizers", "numpy", "grpcio")


def report() -> dict[str, Any]:
    machine = this_machine()
    target = target_of(machine)
    trtllm = machine.diagnosis or f"builds and serves engines for {target}"
    if target and not machine.mpirun:
        trtllm += "; engines of several ranks need mpirun on PATH"
    return {
        "python": platform.python_version(),
        "packages": {name: _version(name) for name in _PACKAGES},
        "gpus": msgspec.to_builtins(machine.gpus),
        "target": msgspec.to_builtins(target),
        "backends": {
            "native": _native(has_gpu=bool(machine.gpus)),
            "trtllm": {"available": target is not None, "detail": trtllm},
        },
        "auto": "trtllm" if target else "native",
    }


def _native(*, has_gpu: bool) -> dict[str, Any]:
    try:
        import torch
    except (ImportError, OSError) as error:
        return {"available": False, "detail": f"torch does not load: {error}"}
    if torch.cuda.is_available():
        detail = "runs on the GPU" if _version("triton") else "needs Triton for the GPU (pip install triton)"
    elif has_gpu:
        cause = f"its CUDA {torch.version.cuda} finds no usable driver" if torch.version.cuda else "it has no CUDA"
        detail = f"runs on the CPU alone, because torch cannot use the GPU: {cause}"
    else:
        detail = "runs on the CPU"
    return {"available": True, "detail": detail}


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
    parser.add_argument("--require", choices=["native", "trtllm"], help="exit with 1 unless this backend can run")
    arguments = parser.parse_args()
    found = report()
    print(json.dumps(found) if arguments.json else _as_text(found))
    return 0 if found["backends"][arguments.require or "native"]["available"] else 1


if __name__ == "__main__":
    sys.exit(main())

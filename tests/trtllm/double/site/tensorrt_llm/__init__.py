"""The double's package. It imports torch only where the caller needs it."""

import importlib
import os

if problem := os.environ.get("DOUBLE_BROKEN"):
    raise ImportError(problem)

__version__ = os.environ.get("DOUBLE_VERSION", "1.2.1")
print(f"[TensorRT-LLM] TensorRT LLM version: {__version__}")


def __getattr__(name):
    if name not in ("AutoModelForCausalLM", "Mapping"):
        raise AttributeError(name)
    return getattr(importlib.import_module("tensorrt_llm._double.converter"), name)

"""Kernels for x86 processors, which LLVM compiles when a model is loaded. `llvmlite` brings it as a wheel."""

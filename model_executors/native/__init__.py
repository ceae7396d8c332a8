"""Our own executor: PyTorch, Triton kernels and CUDA graphs, or the CPU."""

"""The kernels for CUDA devices. `dispatch` gathers them as `Kernels`."""

"""Our own executor: PyTorch, Triton kernels and CUDA graphs, or the CPU.

A load begins in `backend` and `opening`. `devices` and `placement` say where the model runs, each device gets a `rank`,
and `capabilities` reports what the loaded model can do.

A request then goes through the step loop in `executor`: `intake` gathers what it needs, `scheduling` plans each step,
`runner` launches the `model` on its `kernels` and `cache`, and `sampling` draws the tokens and writes the outputs.
"""

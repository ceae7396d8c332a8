"""The compile stage: TensorRT engines from a checkpoint, by `trtllm-build`."""

"""Triton's gRPC protocol (KServe v2), with the tensors of NeMo's exporter and of the TensorRT-LLM ensemble."""

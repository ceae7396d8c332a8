"""TensorRT engines in TensorRT-LLM 1.2's C++ executor."""

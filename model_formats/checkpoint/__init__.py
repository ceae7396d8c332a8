"""The TensorRT-LLM checkpoint format. Only `reader` and `writer` import torch."""

"""NeMo's exporter, on Enginehouse: `from enginehouse.nemo import TensorRTLLM`."""

from enginehouse.nemo.exporter import TensorRTLLM

__all__ = ["TensorRTLLM"]

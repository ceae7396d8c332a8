"""TensorRT-LLM's `config.json`, of checkpoints and of engines. Imports no torch."""

"""TensorRT-LLM's converter reads a config through transformers, and no checkpoint's own code is ever run."""

from service_core.errors import InvalidArgument


def require_known_type(model_type: str) -> None:
    # Only now, since the import takes seconds and few builds get here.
    import transformers

    if model_type not in transformers.CONFIG_MAPPING:
        raise InvalidArgument(
            "UNKNOWN_ARCHITECTURE",
            f"Neither our converter nor transformers {transformers.__version__} knows the model type "
            f"{model_type!r:.80}, so TensorRT-LLM's converter would need the checkpoint's own code, which is never "
            "run. Convert it yourself, and import the TensorRT-LLM checkpoint.",
        )

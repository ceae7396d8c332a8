"""NeMo's YAML files."""

from collections.abc import Mapping
from typing import Any

NEMO1_CONFIG = "model_config.yaml"
NEMO2_CONFIG = "context/model.yaml"


def section(mapping: Mapping[str, Any], key: str) -> dict[str, Any]:
    """A nested mapping without its nulls, which NeMo reads as defaults."""
    value = mapping.get(key)
    return {str(k): entry for k, entry in value.items() if entry is not None} if isinstance(value, dict) else {}


def class_name(value: Any) -> str:
    """The last part of a `_target_`, which is only ever treated as a string."""
    return str(value.get("_target_") if isinstance(value, dict) else value).rpartition(".")[2]

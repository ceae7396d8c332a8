"""Their names. This module imports no torch."""

import re
from collections.abc import Sequence

# The list of modules, the model's settings, and the names that its first module's have had.
MODULES_FILE = "modules.json"
SENTENCE_SETTINGS = "config_sentence_transformers.json"
MODULE_SETTINGS = tuple(
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
)
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_MODULE_FOLDER = r"[0-9][^/]*_[^/]*"


def wanted_module_files(names: Sequence[str]) -> list[str]:
    """A module's folder is named like `2_Dense`."""

    def in_folders(file: str) -> list[str]:
        return [name for name in names if re.fullmatch(f"{_MODULE_FOLDER}/{re.escape(file)}", name)]

    settings = [name for name in names if name in (MODULES_FILE, SENTENCE_SETTINGS, *MODULE_SETTINGS)]
    weights: list[str] = next(filter(None, map(in_folders, MODULE_WEIGHTS)), [])
    return settings + in_folders("config.json") + weights

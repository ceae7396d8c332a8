"""Which of the files at a location an adapter needs."""

from model_formats.sentence.files import MODULES_FILE, wanted_module_files

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
PACKED_WEIGHTS, PACKED_CONFIG = "model.lora_weights.npy", "model.lora_config.npy"


def wanted_adapter_files(names: list[str]) -> list[str]:
    """A trainer's folder also holds optimizer state and checkpoints, and a hub repository may hold a whole model."""
    if PEFT_CONFIG in names:
        return [PEFT_CONFIG, *[name for name in PEFT_WEIGHTS if name in names][:1]]
    if configs := [name for name in names if name.endswith(f"/{PEFT_CONFIG}")]:
        return configs
    if "config.json" in names:
        return [name for name in names if name.endswith((".nemo", ".npy", ".json"))]
    return names


def wanted_put_files(names: list[str]) -> list[str]:
    """With what sentence-transformers saved beside the adapter, which is compared with the model."""
    if PEFT_CONFIG not in names or MODULES_FILE not in names:
        return wanted_adapter_files(names)
    return [*wanted_adapter_files(names), *wanted_module_files(names), *{"tokenizer.json"}.intersection(names)]

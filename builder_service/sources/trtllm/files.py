"""The files of a TensorRT-LLM checkpoint or engine that was made elsewhere: a folder, or a qnemo archive."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from model_formats.checkpoint.spec_file import SPEC_FILE
from model_formats.nemo.archive import Archive, is_tar, open_archive
from service_core.errors import InvalidArgument

_MARKERS = ("rank0.safetensors", "rank0.engine")


@dataclass(frozen=True)
class Files:
    root: Archive
    # By the keys of `ModelSpec.stacks`.
    stacks: dict[str, Archive]

    @property
    def compiled(self) -> bool:
        return all("rank0.engine" in stack.names for stack in self.stacks.values())

    def model_configs(self) -> dict[str, dict[str, Any]]:
        """An engine's config holds its checkpoint's."""
        configs = {name: stack.json("config.json") for name, stack in self.stacks.items()}
        return {name: config.get("pretrained_config", config) for name, config in configs.items()}


def find_files(path: Path) -> Files | None:
    """None if `path` is of some other format."""
    if path.is_dir() and len(packed := list(path.glob("*.qnemo"))) == 1 and not (path / "config.json").exists():
        path = packed[0]
    if path.is_dir():
        if not any((path / stack / marker).exists() for stack in ("", "decoder") for marker in _MARKERS):
            return None
    elif path.suffix == ".nemo" or not is_tar(path):
        return None
    root = open_archive(path)
    if not any(prefix + marker in root.names for prefix in ("", "decoder/") for marker in _MARKERS):
        return None
    _refuse_two_layouts(root)
    if any(stack + SPEC_FILE in root.names and f"{stack}config.json" not in root.names for stack in ("", "decoder/")):
        raise InvalidArgument(
            "UNSUPPORTED_CONFIG",
            f"{root.label} is from an artifact that TensorRT-LLM's format cannot describe, so it cannot be imported. "
            "Build from the original model.",
        )
    if "decoder/config.json" not in root.names:
        return Files(root, {"": root})
    return Files(
        root, {name: root.under(name) for name in ("encoder", "decoder") if f"{name}/config.json" in root.names}
    )


def _refuse_two_layouts(root: Archive) -> None:
    alone = [marker for marker in _MARKERS if marker in root.names]
    paired = [f"{stack}/{name}" for stack in ("decoder", "encoder") for name in (*_MARKERS, "config.json")]
    if alone and (found := [name for name in paired if name in root.names]):
        raise InvalidArgument(
            "AMBIGUOUS_SOURCE",
            f"{root.label} holds two models: a decoder-only one ({alone[0]}) and an encoder-decoder one ({found[0]}). "
            "Give each a folder of its own.",
        )

"""A stack's `spec.json`, which is all that an executor knows of its model, and the export beside it."""

import json
from pathlib import Path
from typing import Any

import msgspec

from model_formats.spec.base import Strict
from model_formats.spec.stack import ModelSpec, StackSpec
from model_formats.spec.weight_formats import Matrix, WeightFormat
from model_formats.trtllm.config import CONFIG_FILE, exportable, from_config, to_config
from model_formats.trtllm.keys import Config
from service_core.errors import FailedPrecondition
from service_core.textfiles import read_json

SPEC_FILE = "spec.json"
# Raised only when a known field changes its meaning. A new field needs none: older readers refuse it.
SPEC_VERSION = 1


class _SpecFile(Strict, frozen=True):
    version: int
    stack: StackSpec


def read_spec(checkpoint: Path) -> ModelSpec:
    """`checkpoint` holds one stack, or the subfolders `decoder` and perhaps `encoder`."""
    if not (checkpoint / "decoder").is_dir():
        return ModelSpec(decoder=read_stack_spec(checkpoint))
    encoder = read_stack_spec(checkpoint / "encoder") if (checkpoint / "encoder").is_dir() else None
    return ModelSpec(decoder=read_stack_spec(checkpoint / "decoder"), encoder=encoder)


def read_stack_spec(folder: Path) -> StackSpec:
    """An artifact of release 0.1 has only TensorRT-LLM's config."""
    if not (folder / SPEC_FILE).exists():
        return from_config(read_json(folder / CONFIG_FILE))
    values = read_json(folder / SPEC_FILE)
    if (version := values.get("version")) != SPEC_VERSION:
        raise _too_new(f"it has version {version}, and this Enginehouse reads up to {SPEC_VERSION}")
    try:
        return msgspec.convert(values, _SpecFile).stack
    except msgspec.ValidationError as error:
        raise _too_new(str(error)) from None


def write_stack_spec(folder: Path, spec: StackSpec, extra_config: Config | None = None) -> None:
    """Also write TensorRT-LLM's config, if it can say the whole spec. Release 0.1 refuses a stack without one."""
    folder.mkdir(parents=True, exist_ok=True)
    _write_json(folder / SPEC_FILE, _plain(_SpecFile(version=SPEC_VERSION, stack=spec)))
    if exportable(spec):
        _write_json(folder / CONFIG_FILE, to_config(spec, extra_config))
    else:
        (folder / CONFIG_FILE).unlink(missing_ok=True)


def _plain(value: Any) -> Any:
    """Defaults are left out, so that an older reader refuses only the models that use what it lacks."""
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if not isinstance(value, msgspec.Struct):
        return value
    config = value.__struct_config__
    plain = {config.tag_field: config.tag} if config.tag_field else {}
    for field in msgspec.structs.fields(value):
        item = getattr(value, field.name)
        if item != field.default or isinstance(item, Matrix | WeightFormat):
            plain[field.name] = _plain(item)
    return plain


def _write_json(path: Path, values: Any) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def _too_new(problem: str) -> FailedPrecondition:
    return FailedPrecondition(
        "FORMAT_TOO_NEW", f"The artifact's {SPEC_FILE} cannot be used: {problem}. Upgrade Enginehouse."
    )

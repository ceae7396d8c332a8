"""The weights and training options in a fairseq checkpoint, whichever way its release stored them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from model_formats.tensor_files import LazyTensor
from model_formats.tensor_files.buffers import map_file
from model_formats.tensor_files.pickles import Record
from model_formats.tensor_files.torch_file import named_tensors, read_torch_file
from service_core.errors import InvalidArgument

# Options, meters and optimizer state. They are recorded, never built.
_INERT = (
    "argparse.Namespace",
    "fairseq",
    "omegaconf",
    "collections",
    "typing",
    "pathlib",
    "numpy.dtype",
    "numpy.ndarray",
    "numpy.core.multiarray",
    "numpy._core.multiarray",
    *(
        f"builtins.{name}"
        for name in ("dict", "list", "tuple", "set", "int", "long", "float", "bool", "str", "unicode")
    ),
)
_SIDES = ("encoder", "decoder")
# The options that hold lists or mappings which are read.
_NESTED = ("lang_pairs", "langs", "langtoks", "langtoks_specs")


@dataclass(frozen=True)
class Checkpoint:
    # Under the flat names of fairseq's command line: `encoder_embed_dim`, `source_lang`...
    options: dict[str, Any]
    tensors: dict[str, LazyTensor]


def find_checkpoint(folder: Path) -> Path:
    found = sorted(folder.glob("*.pt"))
    for path in (folder / "model.pt", folder / "checkpoint_best.pt"):
        if path in found:
            return path
    if len(found) != 1:
        raise InvalidArgument(
            "NO_WEIGHTS",
            f"{folder.name} has {', '.join(path.name for path in found) or 'no .pt file'}. "
            "Name the checkpoint to build model.pt; an ensemble cannot be served.",
        )
    return found[0]


def read_checkpoint(path: Path) -> Checkpoint:
    state = read_torch_file(map_file(path), path.name, _INERT)
    if not isinstance(state, dict) or not (options := _options(state)):
        raise InvalidArgument(
            "INVALID_CONFIG", f"{path.name} is not a fairseq checkpoint: it needs `model`, and `args` or `cfg`."
        )
    return Checkpoint(options, named_tensors(state.get("model"), path.name))


def _options(state: dict[str, Any]) -> dict[str, Any]:
    options = _flat_options(state)
    return options | {key: _nested(options[key], depth=2) for key in _NESTED if key in options}


def _nested(value: Any, depth: int) -> Any:
    value = _unwrapped(value)
    if depth and isinstance(value, dict):
        return {key: _nested(entry, depth - 1) for key, entry in value.items()}
    return [_nested(entry, depth - 1) for entry in value] if depth and isinstance(value, list | tuple) else value


def _flat_options(state: dict[str, Any]) -> dict[str, Any]:
    if options := _mapping(state.get("args")):
        return options
    sections = _mapping(state.get("cfg"))
    model, task = _mapping(sections.get("model")), _mapping(sections.get("task"))
    nested = {f"{side}_{key}": value for side in _SIDES for key, value in _mapping(model.get(side)).items()}
    tokenizer = _mapping(sections.get("tokenizer"))
    names = {"arch": model.get("_name"), "task": task.get("_name"), "tokenizer": tokenizer.get("_name")}
    names |= {"bpe": _mapping(sections.get("bpe")).get("_name")}
    names |= {key: value for key, value in tokenizer.items() if key.startswith("moses_")}
    merged: dict[str, Any] = {}
    for section in (names, task, nested, model):
        # Hydra leaves `${...}` where one section borrows from another.
        merged |= {key: value for key, value in section.items() if value is not None and not _is_reference(value)}
    return merged


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(("${", "???"))


def _mapping(value: Any) -> dict[str, Any]:
    """A dict, an argparse Namespace or an OmegaConf node as a dict of its values that are set."""
    value = _unwrapped(value)
    items = ((key, _unwrapped(entry)) for key, entry in value.items()) if isinstance(value, dict) else ()
    return {key: entry for key, entry in items if isinstance(key, str) and entry is not None}


def _unwrapped(value: Any) -> Any:
    if not isinstance(value, Record):
        return value
    if not isinstance(value.state, dict):
        # A member of one of fairseq's string enums.
        return value.args[0] if len(value.args) == 1 else value
    if not value.name.startswith("omegaconf."):
        return value.state
    inner = value.state.get("_content", value.state.get("_val"))
    if isinstance(inner, Record):
        return inner.state if isinstance(inner.state, dict) else next(iter(inner.args), None)
    return inner

"""The weight files of a Hugging Face folder: safetensors before `.bin`, in one file or in shards."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from builder_service.sources import WEIGHT_FILES, find_weights, is_shard
from model_formats.tensor_files import LazyTensor, open_tensors
from model_formats.training_leftovers import is_value_head, without_wrappers
from service_core.errors import InvalidArgument, NotFound, refuse_all
from service_core.textfiles import read_json

T = TypeVar("T")


def open_model_weights(folder: Path) -> tuple[dict[str, LazyTensor], list[str]]:
    """The tensors that generation needs, and notes for the user."""
    tensors = open_weights(folder, open_tensors)
    heads = sorted(filter(is_value_head, tensors))
    notes = [f"The value head ({', '.join(heads[:4])}) serves only training, and is left out."] if heads else []
    return {name: tensor for name, tensor in tensors.items() if name not in heads}, notes


def open_weights(folder: Path, open_file: Callable[[Path], Mapping[str, T]]) -> dict[str, T]:
    """Under the names that the model itself gives them."""
    # A dangling link is listed too, and so reported as a missing file, not passed over.
    if found := find_weights({path.name for path in folder.glob("*")}):
        path, shards = folder / found[0], found[1]
        return without_wrappers(_open_shards(path, shards, open_file) if shards else open_file(path))
    expected = ", ".join(name for name, _ in WEIGHT_FILES)
    raise NotFound("WEIGHTS_NOT_FOUND", f"The source has a config.json but no weights. Expected one of {expected}.")


def _open_shards(index: Path, pattern: str, open_file: Callable[[Path], Mapping[str, T]]) -> dict[str, T]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise InvalidArgument("FILE_MALFORMED", f"{index.name} has no weight_map from tensor names to files.")
    files = sorted(set(places.values()))
    present = {path.name for path in index.parent.iterdir() if path.is_file()}
    complaints = [_why_absent(file, pattern) for file in files if file not in present]
    refuse_all("FILE_NOT_FOUND", f"The shards that {index.name} names cannot be read", complaints)
    tensors: dict[str, T] = {}
    for file in files:
        # Where two shards have a tensor, the index says which one counts.
        shard = open_file(index.parent / file)
        tensors |= {name: tensor for name, tensor in shard.items() if name not in tensors or places.get(name) == file}
    return tensors


def _why_absent(file: str, pattern: str) -> str:
    if Path(file).name != file:
        return f"{file} is not in the same folder"
    if is_shard(file, pattern):
        return f"{file} is missing"
    return f"{file} is not named like a shard, so it is not read; call it {pattern.replace('*', 'model-1')} or the like"

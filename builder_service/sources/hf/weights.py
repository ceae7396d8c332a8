"""The weight files of a Hugging Face folder: safetensors before `.bin`, in one file or in shards."""

from pathlib import Path

from builder_service.sources import WEIGHT_FILES
from model_formats.tensor_files import LazyTensor, open_tensors
from service_core.errors import InvalidArgument, NotFound, refuse_all
from service_core.textfiles import read_json


def open_weights(folder: Path) -> dict[str, LazyTensor]:
    for name, shards in WEIGHT_FILES:
        # A dangling link is reported as a missing file, not passed over.
        if (folder / name).exists() or (folder / name).is_symlink():
            return _open_shards(folder / name) if shards else open_tensors(folder / name)
    expected = ", ".join(name for name, _ in WEIGHT_FILES)
    raise NotFound("WEIGHTS_NOT_FOUND", f"The source has a config.json but no weights. Expected one of {expected}.")


def _open_shards(index: Path) -> dict[str, LazyTensor]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise InvalidArgument("FILE_MALFORMED", f"{index.name} has no weight_map from tensor names to files.")
    files = sorted(set(places.values()))
    complaints = [
        f"{file} is missing" if Path(file).name == file else f"{file} is not in the same folder"
        for file in files
        if Path(file).name != file or not (index.parent / file).is_file()
    ]
    refuse_all("FILE_NOT_FOUND", f"The shards that {index.name} names cannot be read", complaints)
    tensors: dict[str, LazyTensor] = {}
    for file in files:
        # Where two shards have a tensor, the index says which one counts.
        shard = open_tensors(index.parent / file)
        tensors |= {name: tensor for name, tensor in shard.items() if name not in tensors or places.get(name) == file}
    return tensors

"""Reads an adapter in whichever format it comes."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from model_formats.adapters import nemo, nemo_lora, packed, peft
from model_formats.adapters.binding import BaseWeights
from model_formats.adapters.files import PEFT_CONFIG
from model_formats.adapters.fit import some
from model_formats.adapters.hf_module_paths import place_by_path
from model_formats.adapters.lora import Lora, read_lora
from model_formats.adapters.peft_experts import is_one_expert
from model_formats.adapters.peft_paths import place, unknown_paths
from model_formats.adapters.peft_selection import is_head, is_table
from model_formats.adapters.pooler_maps import take_pooler_maps
from model_formats.adapters.sentence import require_same_modules, require_same_special_tokens
from model_formats.adapters.stored import Header, read_header
from model_formats.adapters.tables import PromptTable, read_rows
from model_formats.spec.stack import ModelSpec
from model_formats.tensor_files import LazyTensor, open_tensors
from model_formats.text.framing import Framing
from service_core.errors import DataLoss, InvalidArgument, NotFound
from service_core.options.adapters import Kind
from service_core.textfiles import refuse_lfs_pointer


def import_lora(
    path: Path, spec: ModelSpec, base: BaseWeights | None = None, tower: bool = False, framing: Framing | None = None
) -> Lora:
    """An adapter that can be served beside the base weights. Given those, its copies of their tables are left out.

    `tower` says whether the model has a vision tower, and `framing` is that of one with a pooler.
    """
    path = find_adapter(path)
    if peft.detect(path):
        adapter = peft.read_lora(path)
        if tower and adapter.left_in_tower:
            raise InvalidArgument(
                "UNUSED_TENSOR",
                f"The adapter changes the vision tower ({some(adapter.left_in_tower)}), which takes no served adapter. "
                "Merge it into the weights instead: build with merge_lora.",
            )
        if framing and spec.decoder.pooler:
            require_same_modules(path, spec.decoder.pooler, framing, base["decoder"] if base else {})
            require_same_special_tokens(path, framing)
        maps = take_pooler_maps(adapter, spec.decoder.pooler) if spec.decoder.pooler else {}
        own_paths = spec.decoder.hf_model is not None
        _require_servable(adapter, base, [] if own_paths else unknown_paths(adapter.linears))
        return {**(place_by_path(adapter, spec) if own_paths else place(adapter, spec)), **maps}
    if spec.decoder.hf_model and not _stored_header(path, "lora"):
        raise InvalidArgument("UNKNOWN_FORMAT", "With implementation=transformers, a LoRA adapter is a PEFT folder.")
    if packed.detect(path):
        return packed.read_lora(path, spec)
    if _stored_header(path, "lora"):
        return _read_stored_lora(path)
    if nemo.detect(path):
        return nemo_lora.read_lora(path, spec)
    raise InvalidArgument(
        "UNKNOWN_FORMAT", f"This is no LoRA adapter. Give a PEFT folder (with {PEFT_CONFIG}) or a .nemo file."
    )


def import_table(path: Path, task: str = "") -> PromptTable:
    tables = _read_tables(find_adapter(path))
    names = list(tables)
    if task in tables:
        return tables[task]
    if not task and len(tables) == 1:
        return tables[names[0]]
    if not task:
        raise InvalidArgument("TASK_REQUIRED", f"The file holds {len(names)} tables: {some(names)}. Choose with task.")
    if task not in map(str, range(len(names))):
        raise NotFound("TASK_NOT_FOUND", f"The file has no task {task!r}, only: {some(names)}.")
    return tables[names[int(task)]]


def find_adapter(path: Path) -> Path:
    """A folder that is not itself an adapter stands for the one adapter file in it."""
    if not path.is_dir() or peft.detect(path):
        return path
    if below := sorted(config.parent.name for config in path.glob(f"*/{PEFT_CONFIG}")):
        raise InvalidArgument("UNKNOWN_FORMAT", f"The adapters are in subfolders: {some(below)}. Give one of those.")
    # Beside a model's config, such files are the model's weights.
    suffixes = (".nemo", ".npy", *(() if (path / "config.json").exists() else (".safetensors", ".pt")))
    files = [file for file in path.iterdir() if file.suffix in suffixes and not file.name.startswith(".")]
    return files[0] if len(files) == 1 else path


def _require_servable(adapter: peft.PeftLora, base: BaseWeights | None, unknown: list[str]) -> None:
    dora = (path for path, module in adapter.linears.items() if module.magnitude is not None)
    unused = [
        *(name for name, tensor in adapter.others.items() if not (base and _is_unchanged_table(name, tensor, base))),
        *(f"{path}.lora_embedding_A" for path in adapter.embeddings),
        *(f"{path}.lora_B.bias" for path in adapter.bias_shifts),
        *(f"{path}.lora_magnitude_vector" for path in dora if is_one_expert(path)),
        *(f"{path}.lora_A.weight" for path in unknown),
    ]
    if unused:
        raise InvalidArgument(
            "UNUSED_TENSOR",
            f"The adapter holds {some(sorted(unused))}, and only low-rank changes to attention and MLP matrices can "
            "be served beside a base model. Merge it into the weights instead: build with merge_lora.",
        )


def _is_unchanged_table(name: str, tensor: LazyTensor, base: BaseWeights) -> bool:
    """PEFT saves the embedding and the head whenever it cannot tell that they are the base model's."""
    if not is_table(name) or not name.endswith(".weight"):
        return False
    stack = base.get("encoder" if "encoder." in name else "decoder", {})
    own = stack.get("head.weight" if is_head(name) else "embedding.weight")
    return own is not None and tensor.is_copy_of(own)


def _stored_header(path: Path, kind: Kind) -> Header | None:
    try:
        header = read_header(path)
    except DataLoss:
        return None
    if header.label.kind != kind:
        raise InvalidArgument("WRONG_ADAPTER_KIND", f"This adapter's kind is {header.label.kind}, and not {kind}.")
    return header


def _read_stored_lora(path: Path) -> Lora:
    """Any file can carry our label, so its tensors are checked like those of other formats."""
    try:
        lora = read_lora(path)
    except (KeyError, IndexError, ValueError, RuntimeError) as error:
        raise InvalidArgument("INVALID_ADAPTER", f"{path.name} is not a stored LoRA adapter: {error!r}") from None
    if bad := [str(key) for key, module in lora.items() if not module.is_well_formed or module.gain is not None]:
        raise InvalidArgument("INVALID_ADAPTER", f"In {path.name}, the tensors of {some(bad)} do not agree.")
    return lora


def _read_tables(path: Path) -> Mapping[str, PromptTable]:
    if peft.detect(path):
        return {"0": peft.read_table(path)}
    if (header := _stored_header(path, "prompt_table")) and header.spans.keys() == {"rows"} and header.dtype == "F32":
        return {"0": PromptTable(read_rows(path), header.label.positioned)}
    if path.suffix == ".npy":
        return _tasks_of(_read_npy(path))
    if nemo.detect(path):
        return nemo.read_tables(path)
    if path.is_dir():
        raise InvalidArgument(
            "UNKNOWN_FORMAT", "This is no prompt table. Give a PEFT folder, or a .nemo, .npy or safetensors file."
        )
    arrays = {name: peft.read_finite(tensor, name).numpy() for name, tensor in sorted(open_tensors(path).items())}
    if len(arrays) == 1 and (array := next(iter(arrays.values()))).ndim == 3:
        return _tasks_of(array)
    return {name: PromptTable(array) for name, array in arrays.items()}


def _read_npy(path: Path) -> NDArray[np.float32]:
    with path.open("rb") as file:
        refuse_lfs_pointer(file.read(64), path.name)
    try:
        # Mapping checks the stated shape against the file's size before anything is allocated.
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError) as error:
        raise InvalidArgument("FILE_MALFORMED", f"{path.name} is not a whole .npy array of numbers: {error}") from None
    if array.dtype.kind != "f":
        raise InvalidArgument("INVALID_ADAPTER", f"{path.name} holds {array.dtype}, and not floating-point values.")
    return np.array(array, np.float32)


def _tasks_of(array: NDArray[np.float32]) -> dict[str, PromptTable]:
    """In TensorRT-LLM's `[tasks, virtual tokens, hidden size]`, zero rows pad the shorter tasks."""
    if array.ndim != 3 or not len(array):
        return {"0": PromptTable(array)}
    lengths = [len(np.trim_zeros(rows.any(axis=1), "b")) for rows in array]
    return {str(task): PromptTable(array[task, :length]) for task, length in enumerate(lengths)}

"""A model that is being trained, as the folder that a build reads."""

import json
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from enginehouse.errors import invalid


def state_dict_of(model: Any) -> Any:
    if isinstance(model, Sequence):
        if len(model) != 1:
            raise invalid("INVALID_STATE_DICT", "A model in several pipeline chunks must be gathered first.")
        model = model[0]
    return model.state_dict() if hasattr(model, "state_dict") else model


def write_config(config: Any, folder: Path) -> None:
    """Takes a config of transformers, or NeMo's `model.cfg` as a mapping."""
    plain = _plain(config.to_dict() if hasattr(config, "to_dict") else config)
    if not isinstance(plain, dict):
        raise invalid("INVALID_CONFIG", "model_config must be NeMo's model config or one of transformers.")
    # JSON is also YAML.
    name = "model_config.yaml" if "encoder_seq_length" in plain or "model_type" not in plain else "config.json"
    (folder / name).write_text(json.dumps(plain, default=str), encoding="utf-8")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(entry) for key, entry in value.items()}
    return [_plain(entry) for entry in value] if isinstance(value, Sequence) and not isinstance(value, str) else value


def write_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Takes a path, a tokenizer of transformers or SentencePiece, or NeMo's wrapper of either."""
    if isinstance(tokenizer, str | Path):
        if Path(tokenizer).is_dir():
            shutil.copytree(
                tokenizer,
                folder,
                ignore=shutil.ignore_patterns("*.safetensors", "*.bin", "*.index.json"),
                dirs_exist_ok=True,
            )
        else:
            shutil.copyfile(tokenizer, folder / f"tokenizer{Path(tokenizer).suffix}")
    elif hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(str(folder))
    elif hasattr(tokenizer, "serialized_model_proto"):
        (folder / "tokenizer.model").write_bytes(tokenizer.serialized_model_proto())
    elif hasattr(tokenizer, "tokenizer"):
        write_tokenizer(tokenizer.tokenizer, folder)
    else:
        raise invalid("INVALID_TOKENIZER", f"A {type(tokenizer).__name__} cannot be saved; pass the tokenizer's path.")


@contextmanager
def on_rank(rank: int | None) -> Iterator[bool]:
    """Whether this process is `rank` of a torch.distributed job, or in no such job. The others wait for it."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or rank is None or not (distributed.is_available() and distributed.is_initialized()):
        yield True
        return
    try:
        yield distributed.get_rank() == rank
    finally:
        distributed.barrier()

"""NeMo's adapter files (`.nemo` archives, unpacked ones, and NeMo 2 folders), and the p-tuning tables in them."""

import re
from pathlib import Path

from model_formats.adapters.tables import PromptTable
from model_formats.nemo.archive import Archive, is_tar, open_archive
from model_formats.nemo.documents import NEMO1_CONFIG, NEMO2_CONFIG
from model_formats.nemo.ranks import rank_files
from model_formats.nemo.weights import read_weights
from service_core.errors import InvalidArgument

_TABLE = re.compile(
    r"(?:.*\.)?(?:prompt_table\.(?P<task>[^.]+)\.prompt_embeddings\.weight|ptuning_adapter\.inference_table)"
)
# NeMo's own name for the table of a checkpoint that has only one.
_ONLY_TASK = "taskname"


def detect(path: Path) -> bool:
    if path.is_dir():
        markers = (NEMO1_CONFIG, NEMO2_CONFIG, "model_weights.ckpt", "mp_rank_00")
        return any((path / marker).exists() for marker in markers)
    return path.suffix == ".nemo" or is_tar(path)


def read_tables(path: Path) -> dict[str, PromptTable]:
    """By task. The other tensors are the encoder that training used to compute the tables."""
    archive = open_archive(path)
    stages = rank_files(archive)
    # Every rank of the first stage has the whole table.
    first_rank = archive.under(stages[0][0].rpartition("/")[0]) if stages and "/" in stages[0][0] else archive
    tables = {}
    for name, tensor in read_weights(first_rank).tensors.items():
        if match := _TABLE.fullmatch(name):
            rows = tensor.read().float()
            if not rows.any():
                raise _invalid(
                    archive, f"has only zeros in {name}. NeMo fills it in a validation pass; save after one."
                )
            tables[match["task"] or _ONLY_TASK] = PromptTable(rows.numpy().copy(), positioned=False)
    if not tables:
        raise _invalid(archive, "holds no p-tuning table. Is it a base model or a LoRA adapter?")
    return tables


def _invalid(archive: Archive, problem: str) -> InvalidArgument:
    return InvalidArgument("INVALID_ADAPTER", f"{archive.label} {problem}")

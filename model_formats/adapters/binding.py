"""Derives from a stored adapter what depends on one artifact's weights."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from model_formats.adapters.lora import read_lora, write_lora
from model_formats.adapters.modules import lora_targets
from model_formats.adapters.stored import read_header
from model_formats.adapters.tables import PromptTable, read_rows, write_table
from model_formats.checkpoint.reader import open_stack
from model_formats.checkpoint.spec_file import read_spec
from model_formats.spec.stack import Stack
from model_formats.tensor_files import LazyTensor
from service_core.errors import InvalidArgument

BaseWeights = Mapping[Stack, Mapping[str, LazyTensor]]


def open_base(checkpoint: Path) -> BaseWeights:
    folders = read_spec(checkpoint).stacks
    return {"encoder" if folder == "encoder" else "decoder": open_stack(checkpoint / folder) for folder in folders}


def bind(stored: Path, checkpoint: Path, bound: Path) -> None:
    """For an adapter whose header says that it `needs_binding`."""
    spec, stacks = read_spec(checkpoint), open_base(checkpoint)
    if read_header(stored).label.kind == "lora":
        lora, targets = read_lora(stored), lora_targets(spec)
        weighed = {key: m for key, m in lora.items() if m.magnitude is not None}
        lora |= {key: m.bound_to(_weight(stacks[key.stack], targets[key].tensor)) for key, m in weighed.items()}
        write_lora(bound, lora)
        return
    # The model will add its positions to every row, so take them out beforehand.
    rows = read_rows(stored)
    positions = stacks.get("encoder", stacks["decoder"])["position_embedding.weight"][: len(rows)]
    write_table(bound, PromptTable(rows - positions.read().float().numpy()))


def _weight(tensors: Mapping[str, LazyTensor], name: str) -> Tensor:
    if f"{name}.weight_scales" in tensors:
        raise InvalidArgument(
            "ADAPTER_DOES_NOT_FIT",
            f"DoRA needs the values of {name}, which this artifact stores as packed codes. Build with merge_lora, or "
            "with quantization none, fp8, int8 or int4.",
        )
    weight = tensors[f"{name}.weight"].read().float()
    scale = tensors.get(f"{name}.weight_scale")
    return weight if scale is None else weight * scale.read()

"""LoRA adapters in memory, and their way to and from the stored form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from model_formats.adapters.modules import ModuleKey
from model_formats.adapters.stored import FORMAT_VERSION, Header, Label, read_header
from model_formats.spec.attention import AttentionBlock
from service_core.errors import InvalidArgument

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@dataclass(frozen=True)
class LoraModule:
    """Changes the weight `W` to `W + b @ a`; with DoRA, each row of that is then rescaled.

    For routed experts, `a` and `b` have a middle axis of experts, and there is no DoRA.
    """

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], times the adapter's scale; multiply in float32
    magnitude: Tensor | None = None  # [outputs]: DoRA's row lengths, as trained
    gain: Tensor | None = None  # [outputs]: in the bound form, the factor that gives a row that length

    @property
    def is_well_formed(self) -> bool:
        if self.a.ndim not in (2, 3) or self.a.shape[:-1] != self.b.shape[:0:-1]:
            return False
        return self.magnitude is None or self.magnitude.shape == self.b.shape[:-1] == (len(self.b),)

    def rows(self, index: Tensor | slice) -> "LoraModule":
        """The adapter of some of the outputs of a fused module."""
        magnitude = None if self.magnitude is None else self.magnitude[index]
        return LoraModule(self.a, self.b[index], magnitude)

    def bound_to(self, weight: Tensor) -> "LoraModule":
        if self.magnitude is None:
            return self
        lengths = torch.addmm(weight.float(), self.b.float(), self.a.float()).norm(dim=1)
        return replace(self, magnitude=None, gain=self.magnitude.float() / lengths)


Lora = Mapping[ModuleKey, LoraModule]


def qkv_rows(attention: AttentionBlock, groups: int = 1) -> Sequence[Tensor]:
    """The rows of q, k and v in a fused matrix that has `groups` runs of queries, then keys, then values."""
    queries, keys = attention.query_size, attention.kv_size
    runs = torch.arange(queries + 2 * keys).view(groups, -1)
    return [part.flatten() for part in runs.split([queries // groups, keys // groups, keys // groups], dim=1)]


def write_lora(path: Path, lora: Lora) -> None:
    """Equal adapters give equal files, in the smallest dtype that loses nothing."""
    tensors = {
        f"{key}.{part}": tensor
        for key, m in lora.items()
        for part, tensor in (("down", m.a), ("up", m.b.transpose(0, -1)), ("magnitude", m.magnitude), ("gain", m.gain))
        if tensor is not None
    }
    tensors = {name: tensor.float() for name, tensor in tensors.items()}
    label = Label(format_version=FORMAT_VERSION, kind="lora", peak=_peak(tensors))
    dtype = next(d for d in _DTYPES.values() if all(t.to(d).float().equal(t) for t in tensors.values()))
    packed = {
        name: tensor.to(dtype, memory_format=torch.contiguous_format, copy=True).contiguous()
        for name, tensor in tensors.items()
    }
    save_file(packed, path, label.metadata())


def _peak(tensors: Mapping[str, Tensor]) -> float:
    if not tensors:
        raise InvalidArgument("INVALID_ADAPTER", "The adapter changes no module: it holds no LoRA tensors.")
    peaks = []
    for name, tensor in tensors.items():
        if not tensor.numel():
            raise InvalidArgument("INVALID_ADAPTER", f"{name} is empty; a rank must be at least 1.")
        peaks.append(tensor.abs().max())
        if not peaks[-1].isfinite():
            raise InvalidArgument("INVALID_ADAPTER", f"{name} holds NaN or infinite values.")
    return float(max(peaks))


def read_values(path: Path, header: Header) -> Tensor:
    """All of a stored file's values, flat, in one read that does not hold the GIL."""
    values = torch.empty(header.length, dtype=_DTYPES[header.dtype])
    with path.open("rb") as file:
        file.seek(header.data_offset)
        file.readinto(values.view(torch.uint8).numpy().data)
    return values


def read_lora(path: Path) -> dict[ModuleKey, LoraModule]:
    """A stored or a bound file, in its own dtype."""
    header = read_header(path)
    values = read_values(path, header)
    lora = {}
    for key, spans in sorted(header.all_modules().items()):
        parts = {part: values[span.start : span.stop].view(span.shape) for part, span in spans.items()}
        lora[key] = LoraModule(parts["down"], parts["up"].transpose(0, -1), parts.get("magnitude"), parts.get("gain"))
    return lora

"""The stored form of adapters: safetensors files that know nothing of backend, dtype or sharding.

A LoRA file holds, for each module, tensors named `<stack>.<layer>.<module>.<part>`, all of one dtype:

    down [rank, inputs]    up [rank, outputs], with the scale folded in    magnitude [outputs], DoRA only

so that the module adds `x @ down.T @ up`. Executors take the form that is *bound* to one artifact, where `gain`
(the magnitude over the row norms of the adapted weight) replaces `magnitude`. A file without DoRA is both.
For routed experts, `down` and `up` have an axis of experts after the rank.

A prompt table's file holds `rows` [virtual tokens, hidden size], in float32. It too is its own bound form, unless it
was trained without the learned positions that the model adds.
"""

import math
from pathlib import Path
from typing import NamedTuple, cast

import msgspec

from model_formats.adapters.modules import POOLER, POOLER_LORA, ModuleKey
from model_formats.spec.stack import ModelSpec, Stack
from service_core.errors import DataLoss, FailedPrecondition
from service_core.options.adapters import Kind

FORMAT_VERSION = 1

# One key, because safetensors writes several in no fixed order, and equal content must give equal digests.
_METADATA_KEY = "enginehouse"
_ITEM_SIZES = {"F32": 4, "F16": 2, "BF16": 2}


class Label(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    format_version: int
    kind: Kind
    # The largest absolute value in the file.
    peak: float
    # Prompt tables: False if the rows were trained without the model's learned positions added to them.
    positioned: bool = True

    def metadata(self) -> dict[str, str]:
        return {_METADATA_KEY: msgspec.json.encode(self).decode()}


class Span(NamedTuple):
    """Where a tensor lies among the file's values, counted in values."""

    start: int
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


class Header(msgspec.Struct, frozen=True):
    """A stored file without its values, which form one flat array from byte `data_offset` on."""

    label: Label
    dtype: str
    data_offset: int
    spans: dict[str, Span]

    @property
    def length(self) -> int:
        return max(span.stop for span in self.spans.values())

    def modules(self) -> dict[ModuleKey, dict[str, Span]]:
        """Those of `all_modules` that lie in the layers."""
        return {key: parts for key, parts in self.all_modules().items() if key.module not in (POOLER, POOLER_LORA)}

    def all_modules(self) -> dict[ModuleKey, dict[str, Span]]:
        """A LoRA file's spans, by module and part."""
        modules: dict[ModuleKey, dict[str, Span]] = {}
        for name, span in self.spans.items():
            stack, layer, module, part = name.split(".")
            modules.setdefault(ModuleKey(cast(Stack, stack), int(layer), module), {})[part] = span
        return modules

    def needs_binding(self, spec: ModelSpec) -> bool:
        if self.label.kind == "prompt_table":
            return not self.label.positioned and (spec.encoder or spec.decoder).learned_positions
        return any(name.endswith(".magnitude") for name in self.spans)


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            raw = msgspec.json.decode(file.read(min(size, path.stat().st_size)), type=dict[str, msgspec.Raw])
        label = _read_label(msgspec.json.decode(raw.pop("__metadata__"))[_METADATA_KEY])
        entries = {name: msgspec.json.decode(entry, type=_Entry) for name, entry in raw.items()}
        (dtype,) = {entry.dtype for entry in entries.values()}
        item_size = _ITEM_SIZES[dtype]
        spans = {name: Span(e.data_offsets[0] // item_size, e.shape) for name, e in entries.items()}
        header = Header(label, dtype, 8 + size, spans)
        if path.stat().st_size != header.data_offset + header.length * item_size:
            raise ValueError("its size does not match its header")
    except (OSError, KeyError, TypeError, ValueError, msgspec.DecodeError) as error:
        raise DataLoss(
            "ADAPTER_DAMAGED", f"The stored adapter {path.name} cannot be read ({error}). Put it again."
        ) from error
    return header


def _read_label(text: str) -> Label:
    version = msgspec.json.decode(text)["format_version"]
    if version > FORMAT_VERSION:
        raise FailedPrecondition(
            "FORMAT_TOO_NEW",
            f"The adapter has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade Enginehouse.",
        )
    return msgspec.json.decode(text, type=Label)

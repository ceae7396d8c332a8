"""What every source format hands to the converter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from builder_service.sources.quantized.matrix import Quantized
from builder_service.sources.text_references import TextReferences
from model_formats.families.rules import Stack
from model_formats.generation_defaults import GenerationDefaults
from model_formats.tensor_files import LazyTensor


@dataclass(frozen=True, kw_only=True)
class Source:
    """A checkpoint that has been opened but not read.

    Each stack's spec holds the source's own dtype, and default sharding; the converter applies the options.
    """

    # "hf", "nemo", "fairseq", "trtllm" or "random".
    format: str
    decoder: Stack
    encoder: Stack | None = None
    tensors: Mapping[str, LazyTensor]
    # The packed originals of some of those, which the converter keeps unless the options ask for something else.
    quantized: Quantized | None = None
    # Shell patterns for tensors that no rule reads and that cannot change the result. Others fail the build.
    ignored: Sequence[str] = ()
    generation: GenerationDefaults
    # Fills an existing folder with `tokenizer.json`, `tokenizer_config.json` and any chat template.
    write_tokenizer: Callable[[Path], None]
    # For a model that takes pictures: adds its tower to a checkpoint folder, from `tensors` as they are by then.
    write_tower: Callable[[Path, Mapping[str, LazyTensor]], None] | None = None
    # What verification compares that tokenizer with.
    text_references: TextReferences = field(default_factory=TextReferences)
    # The source's own config files, by name. The artifact keeps them under `source/`, to be built from again.
    configs: Mapping[str, str] = field(default_factory=dict)
    # The default of `max_virtual_tokens`, for a model that is of no use without a prompt table.
    virtual_tokens: int = 0
    # Reasons to refuse the build, which the converter raises together with its own.
    complaints: Sequence[str] = ()
    # What the user should know although the build goes on.
    notes: Sequence[str] = ()

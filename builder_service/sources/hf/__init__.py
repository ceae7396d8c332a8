"""A Hugging Face model folder."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from builder_service.sources import find_weights
from builder_service.sources.base import Source
from builder_service.sources.end_tokens import with_turn_end
from builder_service.sources.hf.adapter_tokenizer import load_adapter_tokenizer
from builder_service.sources.hf.generation import read_generation
from builder_service.sources.hf.tokenizer import load_tokenizer
from builder_service.sources.hf.tokenizer_files import find_tokenizer, tokenizer_complaints
from builder_service.sources.hf.weights import open_model_weights
from builder_service.sources.quantized.reading import read_quantized
from builder_service.sources.vocabulary.converted import Converted
from model_formats.families.hf_config import HfConfig, Tensors
from model_formats.families.passed_over import own_code_notes
from model_formats.families.registry import map_model
from service_core.errors import InvalidArgument, NotFound
from service_core.options.build import BuildOptions, Dtype
from service_core.textfiles import read_json, read_text

_CONFIG_FILES = ("config.json", "generation_config.json")
_DTYPES: dict[str, Dtype] = {
    **dict.fromkeys(("float32", "fp32", "float"), "float32"),
    **dict.fromkeys(("float16", "fp16", "half"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
}


def open_source(folder: Path, options: BuildOptions, generates: bool = True) -> Source:
    config = HfConfig(_read_config(folder))
    stored, weight_notes = open_model_weights(folder)
    tensors, quantized, notes = read_quantized(folder, config, stored)
    mapped, model_type = map_model(config, tensors, options.implementation), config.values["model_type"]
    generation, generation_notes = read_generation(folder, config)
    location, tokenizer_notes = find_tokenizer(folder, options)
    dtype = _dtype(config, stored)
    if mapped.decoder.spec.hf_model:
        notes.append("The implementation is transformers: the library's own modules compute the model.")
    if options.model_type and options.model_type.lower() != model_type:
        notes.append(
            f"model_type={options.model_type} is not used: config.json says that this is a {model_type} model."
        )
    if (folder / "adapter_config.json").exists() and not options.merge_lora:
        notes.append("The PEFT adapter beside the weights is not applied. To apply it, set merge_lora to the source.")
    source = Source(
        format="hf",
        decoder=mapped.decoder.with_spec(dtype=dtype),
        encoder=mapped.encoder and mapped.encoder.with_spec(dtype=dtype),
        tensors=tensors,
        quantized=quantized,
        ignored=mapped.ignored,
        generation=generation,
        write_tokenizer=lambda target: load_tokenizer(location).write(target),
        configs={name: read_text(folder / name) for name in _CONFIG_FILES if (folder / name).exists()},
        virtual_tokens=mapped.virtual_tokens,
        complaints=[*dict.fromkeys(config.complaints), *tokenizer_complaints(location)],
        notes=[*weight_notes, *notes, *mapped.notes, *own_code_notes(config), *generation_notes, *tokenizer_notes],
    )
    if source.complaints:
        return source  # A build that will be refused need not wait for its tokenizer.
    is_adapters = location != folder and not options.tokenizer
    return _with_tokenizer(
        source, load_adapter_tokenizer(location, folder, generates) if is_adapters else load_tokenizer(location)
    )


def _with_tokenizer(source: Source, tokenizer: Converted) -> Source:
    generation, notes = with_turn_end(source.generation, tokenizer)
    return replace(
        source,
        generation=generation,
        write_tokenizer=tokenizer.write,
        text_references=tokenizer.references,
        notes=[*source.notes, *notes, *tokenizer.notes],
    )


def _read_config(folder: Path) -> dict[str, object]:
    if (folder / "config.json").exists() and not _is_adapter(folder):
        return read_json(folder / "config.json")
    if (folder / "adapter_config.json").exists():
        base = read_json(folder / "adapter_config.json").get("base_model_name_or_path") or "unknown"
        raise InvalidArgument(
            "SOURCE_IS_ADAPTER",
            f"The source is a PEFT adapter, not a model. Build its base model ({base}) with max_lora_rank, or "
            "max_virtual_tokens for a prompt table, then add the adapter with put_lora or put_prompt_table; or build "
            "the base model with merge_lora set to this folder.",
        )
    if folder.is_file():
        raise InvalidArgument("UNKNOWN_FORMAT", f"{folder.name} is one file of a model. Give the folder that holds it.")
    inner = [
        str(path.parent.relative_to(folder))
        for glob in ("*", "snapshots/*")
        for path in folder.glob(f"{glob}/config.json")
    ]
    advice = f" Did you mean its subfolder {' or '.join(sorted(inner)[:5])}?" if inner else ""
    raise NotFound("UNKNOWN_FORMAT", f"The source has no config.json, and is no NeMo or fairseq checkpoint.{advice}")


def _is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists() and not find_weights({path.name for path in folder.glob("*")})


def _dtype(config: HfConfig, tensors: Tensors) -> Dtype:
    """The config's, as for transformers; otherwise that of most weights."""
    counts: Counter[str] = Counter()
    for tensor in tensors.values():
        counts[str(tensor.dtype)] += tensor.nbytes
    names = [config.values.get("dtype"), config.values.get("torch_dtype"), *(name for name, _ in counts.most_common())]
    known = (_DTYPES.get(str(name).lower().removeprefix("torch.")) for name in names)
    return next(filter(None, known), "float32")

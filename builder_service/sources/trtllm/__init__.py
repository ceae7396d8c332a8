"""A TensorRT-LLM checkpoint that was converted elsewhere. It is read like any source, so it can be sharded anew."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from builder_service.sources.base import Source
from builder_service.sources.trtllm.companions import find_companions
from builder_service.sources.trtllm.files import find_files
from builder_service.sources.trtllm.packed import in_floats, merge_packed
from model_formats.checkpoint.reader import merge_ranks
from model_formats.families.rules import Stack
from model_formats.nemo.archive import Archive
from model_formats.spec.stack import Sharding, StackSpec
from model_formats.tensor_files import LazyTensor
from model_formats.tensor_files.safetensors_file import read_safetensors
from model_formats.trtllm.config import from_config
from model_formats.trtllm.tensor_names import stage_tensors
from service_core.errors import InvalidArgument
from service_core.options.build import BuildOptions

# The names that encoder-decoder checkpoints had up to release 0.18.
_OLD_NAMES = {
    r"^(encoder|decoder)_layers\.": "transformer.layers.",
    r"^embedding\.embedding_layernorm\.": "transformer.ln_embed.",
    r"^embedding\.": "transformer.",
    r"^final_layernorm\.": "transformer.ln_f.",
}
# What follows from the config or from other tensors, and ModelOpt's parts of `kv_cache_scaling_factor`.
_DERIVED = ("*embed_positions*", "*rotary_inv_freq*", "*.kv_cache_rcp_scaling_factor", "*.[kv]_cache_scaling_factor")


def detect(path: Path) -> bool:
    return find_files(path) is not None


def open_source(path: Path, options: BuildOptions) -> Source:
    files = find_files(path)
    if files is None or files.compiled:
        raise InvalidArgument("SOURCE_IS_ENGINE", "An engine holds no weights to convert. Give its checkpoint.")
    configs = files.model_configs()
    companions = find_companions(files.root, options.tokenizer, [*configs.values()][-1])
    stacks = {}
    tensors: dict[str, LazyTensor] = {}
    for name, archive in files.stacks.items():
        config = companions.with_windows(configs[name])
        spec, found = _open_stack(config, archive)
        stacks[name] = Stack(
            replace(spec, sharding=Sharding()), {key: f"{name}/{key}" for key in found}, _kept_keys(config)
        )
        tensors |= {f"{name}/{key}": tensor for key, tensor in found.items()}
    decoder = [*stacks.values()][-1]
    return Source(
        format="trtllm",
        decoder=decoder,
        encoder=stacks.get("encoder"),
        tensors=tensors,
        generation=companions.generation,
        write_tokenizer=companions.tokenizer.write,
        text_references=companions.tokenizer.references,
        complaints=[]
        if decoder.spec.causal
        else ["this is an encoder alone; give the folder that also holds decoder/"],
        notes=[*companions.notes, *_sharding_notes([*configs.values()][-1], options)],
    )


def _open_stack(config: Mapping[str, Any], archive: Archive) -> tuple[StackSpec, dict[str, LazyTensor]]:
    """With any tensors that have no place under their stored names, so that the converter names them."""
    if floats := in_floats(config):
        spec, merged, unknown = merge_packed(floats, config, archive)
        return spec, merged | {name: tensor for name, tensor in unknown.items() if not _is_derived(name)}
    spec = from_config(config)
    known = {name for stage in range(spec.sharding.pp) for name in stage_tensors(spec, stage)}
    surplus = {}

    def open_rank(file: str) -> dict[str, LazyTensor]:
        stored = read_safetensors(archive.data(file), archive.describe(file))
        # Where a file has a tensor under both names, the new one counts.
        tensors = {_new_name(name): tensor for name, tensor in stored.items()} | stored
        for name in stored:
            if _new_name(name) not in known and not _is_derived(name):
                surplus[name] = stored[name]
        return tensors

    return spec, merge_ranks(spec, open_rank) | surplus


def _is_derived(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _DERIVED)


def _new_name(name: str) -> str:
    for old, new in _OLD_NAMES.items():
        name = re.sub(old, new, name)
    return name


def _kept_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """The class reads these, and a spec does not determine them."""
    return {key: config[key] for key in ("model_type", "gpt_variant") if config.get(key)}


def _sharding_notes(config: Mapping[str, Any], options: BuildOptions) -> list[str]:
    given = (in_floats(config) or from_config(config)).sharding
    if (given.tp, given.pp) == (options.tp, options.pp):
        return []
    return [
        f"The checkpoint has tp={given.tp} and pp={given.pp}; the artifact has tp={options.tp} and pp={options.pp}."
    ]

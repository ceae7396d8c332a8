"""A Hugging Face folder whose model embeds or classifies, with or without sentence-transformers' files."""

import dataclasses
import fnmatch
import json
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from builder_service.sources import hf
from builder_service.sources.base import Source
from builder_service.sources.hf.tokenizer_files import SETTINGS, find_tokenizer
from builder_service.sources.hf.weights import open_weights
from builder_service.sources.pooled.tokenizing import read_framed_modules, restore_settings
from model_formats.adapters.sentence import require_same_modules
from model_formats.families.bert import ENCODERS, unplaced_id
from model_formats.families.hf_config import HfConfig, Mapped
from model_formats.families.poolers import LANGUAGE_HEADS, architecture, is_classifier, pooled, with_pooler
from model_formats.generation_defaults import GenerationDefaults
from model_formats.sentence.files import wanted_module_files
from model_formats.sentence.modules import lists_pooling
from model_formats.spec.pooler import Pooler
from model_formats.tensor_files import open_tensors
from model_formats.text.framing import Framing, write_framing
from service_core.errors import InvalidArgument
from service_core.locations.paths import list_files
from service_core.options.build import BuildOptions
from service_core.textfiles import read_json, read_text

# An encoder of these classes was trained for no task of its own, or for ours.
_PLAIN_ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_BODIES = ("model.*", "transformer.*", "gpt_neox.*", "backbone.*", "language_model.model.*", "decoder.block.*")
_TOKENIZER_SETTINGS = ("model_max_length", "model_input_names", "truncation_side")


def detect(folder: Path, options: BuildOptions) -> bool:
    if not (folder / "config.json").is_file():
        return False
    config = HfConfig(read_json(folder / "config.json"))
    if config.get("model_type", str, "") in ENCODERS or is_classifier(config):
        return True
    if options.task:
        return options.task != "generate"
    if architecture(config).endswith("T5EncoderModel"):
        return True
    return lists_pooling(folder) and not _has_language_head(folder, config)


def _has_language_head(folder: Path, config: HfConfig) -> bool:
    """Such a model generates unless the build says otherwise, as in release 0.1, which had no `task`.

    A tied head is not stored. The weights of a model that had one lie under the name of its body.
    """
    names = open_weights(folder, open_tensors)
    tied = architecture(config).endswith(_GENERATORS) and config.values.get("tie_word_embeddings") is not False
    patterns = (*LANGUAGE_HEADS, *(_BODIES if tied else ()))
    return any(fnmatch.filter(names, pattern) for pattern in patterns)


def with_task_note(generator: Source, folder: Path, options: BuildOptions) -> Source:
    note = "The source has a language head, so it is built to generate. To follow its modules.json, set task=embed."
    wanted = not options.task and lists_pooling(folder)
    return dataclasses.replace(generator, notes=[*generator.notes, note]) if wanted else generator


def open_source(folder: Path, options: BuildOptions) -> Source:
    if options.implementation == "transformers":
        raise InvalidArgument("INVALID_OPTIONS", "A model that embeds or classifies needs implementation=tuned.")
    source = hf.open_source(folder, replace(options, implementation="tuned"), generates=False)
    config = HfConfig(read_json(folder / "config.json"))
    mapped = pooled(Mapped(decoder=source.decoder, encoder=source.encoder, ignored=tuple(source.ignored)), config)
    spec, tokenizer = mapped.decoder.spec, source.text_references.pretrained
    assert spec.pooler
    restored = restore_settings(tokenizer, find_tokenizer(folder, options)[0]) if tokenizer else []
    modules = read_framed_modules(folder, config, spec.pooler, tokenizer)
    pooler = replace(modules.pooler, usual_length=_usual_length(modules.pooler, tokenizer))
    framing = _with_special_tokens(modules.framing, tokenizer, spec.token_types) if tokenizer else modules.framing
    framing = replace(framing, unplaced_id=unplaced_id(config))
    if pooler.labels and spec.causal:
        framing = replace(framing, pad_id=config.section("text_config").get("pad_token_id", int, None))
        framing = replace(framing, pad_id=config.get("pad_token_id", int, framing.pad_id))
    if options.merge_lora and not config.complaints:
        require_same_modules(Path(options.merge_lora), pooler, framing, modules.pooler_tensors())

    def write_tokenizer(target: Path) -> None:
        source.write_tokenizer(target)
        write_framing(target, framing)
        # A refit builds again from the artifact's own tokenizer.
        kept = {name: getattr(tokenizer, name) for name in _TOKENIZER_SETTINGS}
        (target / SETTINGS).write_text(json.dumps(read_json(target / SETTINGS) | kept, indent=2, sort_keys=True))

    complaints = [*source.complaints, *config.complaints]
    name = architecture(config)
    if not (spec.causal or options.task or modules.given or not name or name.endswith(_PLAIN_ENCODERS)):
        complaints.append(f"the head of {name} is not supported; to embed with its encoder, set task=embed")
    own = wanted_module_files(list_files(folder)) if modules.given else []
    notes = [note for note in source.notes if "generation setting" not in note] + restored
    if not (pooler.labels or modules.given):
        notes.append(f"The source has no modules.json to say how it is pooled, so {pooler.modes[0]} pooling is used.")
    return dataclasses.replace(
        source,
        decoder=with_pooler(mapped.decoder, pooler, modules.rules),
        encoder=None,
        tensors={**source.tensors, **modules.tensors},
        ignored=mapped.ignored,
        generation=GenerationDefaults(),
        write_tokenizer=write_tokenizer,
        configs={**source.configs, **{name: read_text(folder / name) for name in own if name.endswith(".json")}},
        complaints=list(dict.fromkeys(complaints)),
        notes=notes,
    )


def _usual_length(pooler: Pooler, tokenizer: Any) -> int | None:
    """A tokenizer that has no limit states an enormous one."""
    stated = getattr(tokenizer, "model_max_length", None)
    return pooler.usual_length or (int(stated) if isinstance(stated, int | float) and 1 <= stated < 2**24 else None)


def _with_special_tokens(framing: Framing, tokenizer: Any, token_types: int) -> Framing:
    """Learnt from what the tokenizer makes of one word, and of two."""
    backend = tokenizer.backend_tokenizer
    single, pair = backend.encode("a"), backend.encode("a", "b")
    if {0, 1} - set(pair.sequence_ids):
        raise InvalidArgument("INVALID_TOKENIZER", "The source's tokenizer makes no tokens of plain letters.")
    before, after = _around(single, 1)
    opening, between, closing = _around(pair, 2)
    framing = replace(framing, single=(before, after), pair=(opening, between, closing))
    if token_types > 1 and "token_type_ids" in tokenizer.model_input_names and any(pair.type_ids):
        first_end = pair.sequence_ids.index(1) - len(between)
        framing = replace(framing, first_type_tokens=pair.type_ids.index(1) - first_end)
    return replace(framing, cuts_left=tokenizer.truncation_side == "left")


def _around(encoding: Any, texts: int) -> list[tuple[int, ...]]:
    parts: list[list[int]] = [[] for _ in range(texts + 1)]
    place = 0
    for token, text in zip(encoding.ids, encoding.sequence_ids, strict=True):
        if text is None:
            parts[place].append(token)
        else:
            place = text + 1
    return [tuple(part) for part in parts]

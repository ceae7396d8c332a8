"""How a model's texts were tokenized in its training, where the loaded tokenizer alone would get that wrong."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from builder_service.sources.hf.tokenizer_ends import follow_setting
from builder_service.sources.hf.tokenizer_files import read_settings
from builder_service.sources.text_references import unless_refused
from model_formats.families.hf_config import HfConfig
from model_formats.sentence.modules import Modules, read_modules
from model_formats.spec.pooler import Pooler
from model_formats.text.framing import Framing
from service_core.processes.bounded import call_bounded

# transformers 5 saves it under another name.
_EARLIER_GENERIC_CLASS = "PreTrainedTokenizerFast"
_RENDERING_SECONDS = 10


def restore_settings(tokenizer: Any, location: Path) -> list[str]:
    """Applies to `tokenizer` what transformers 5 no longer reads in the files of version 4, and gives notes.

    A pooled model depends on each of these: without its end token, E5-Mistral would pool the last word.
    """
    settings = read_settings(location)
    if settings.get("tokenizer_class") == _EARLIER_GENERIC_CLASS and "model_input_names" not in settings:
        tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    return follow_setting(tokenizer, settings, "eos")


def read_framed_modules(folder: Path, config: HfConfig, pooler: Pooler, tokenizer: Any) -> Modules:
    modules = read_modules(folder, config, pooler)
    if pooler.labels and tokenizer:
        modules.framing = _with_pair_template(modules.framing, tokenizer, config.complaints)
    return modules


def _with_pair_template(framing: Framing, tokenizer: Any, complaints: list[str]) -> Framing:
    """For a classifier. A template that writes a query and a document, and no user's message, is a reranker's own."""

    def writes(*inputs: tuple[str, str | None]) -> bool:
        chats = [framing.messages("", first, second) for first, second in inputs]
        texts = unless_refused(lambda: {tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats})
        return len(texts or ()) == len(chats)

    def probe() -> list[bool]:
        return [writes(("a", None), ("b", None)), writes(("a", "b"), ("c", "b"), ("a", "c"))]

    written = call_bounded(probe, list[bool], _RENDERING_SECONDS) if tokenizer.chat_template else None
    single, pair = written or (False, False)
    if framing.as_chat and not pair:
        complaints.append(
            "the Transformer module reads pairs as chats, and there is no chat template that writes the messages of "
            "both roles, query and document"
        )
    return replace(framing, as_chat=True, only_pairs=True) if pair and not single else framing

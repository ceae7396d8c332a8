"""How a model's texts were tokenized in its training, where the loaded tokenizer alone would get that wrong."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from builder_service.sources.hf.tokenizer_files import SETTINGS
from builder_service.sources.text_references import unless_refused
from model_formats.families.hf_config import HfConfig
from model_formats.text.framing import Framing
from service_core.processes.bounded import call_bounded
from service_core.textfiles import read_json

# In transformers 4, these put tokens around a text as their settings say, whatever `tokenizer.json` does.
_FRAMED_BY_SETTINGS = tuple(f"{name}Tokenizer" for name in ("CodeLlama", "Cohere", "Gemma", "GPTNeoX", "Llama"))
# transformers 5 saves it under another name.
_EARLIER_GENERIC_CLASS = "PreTrainedTokenizerFast"
_RENDERING_SECONDS = 10


def restore_settings(tokenizer: Any, location: Path) -> list[str]:
    """Applies to `tokenizer` what transformers 5 no longer reads in the files of version 4, and gives notes.

    A pooled model depends on each of these: without its end token, E5-Mistral would pool the last word.
    """
    file = location / SETTINGS
    settings = HfConfig(read_json(file) if file.is_file() else {}, label=SETTINGS)
    name = settings.get("tokenizer_class", str, "")
    if name == _EARLIER_GENERIC_CLASS and "model_input_names" not in settings.values:
        tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    # A class of the model's own is not run, and has the setting in order to read it.
    is_read = name.removesuffix("Fast") in _FRAMED_BY_SETTINGS or settings.values.get("auto_map")
    if not is_read or tokenizer.eos_token_id is None:
        return []
    ids = tokenizer.backend_tokenizer.encode("a").ids
    added = tokenizer.eos_token_id in ids[-1:]
    if settings.flag("add_eos_token", added) == added:
        return []
    # Either setting writes both ends anew.
    tokenizer.add_bos_token, tokenizer.add_eos_token = tokenizer.bos_token_id in ids[:1], not added
    return [f"{SETTINGS} sets add_eos_token={not added}, against tokenizer.json. It is followed, as in transformers 4."]


def with_pair_template(framing: Framing, tokenizer: Any, complaints: list[str]) -> Framing:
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

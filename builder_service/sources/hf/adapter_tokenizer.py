"""A merged adapter's tokenizer was saved for training, and may lack what the model's own has for serving."""

from dataclasses import replace
from pathlib import Path

from builder_service.sources.hf.tokenizer import load_tokenizer
from builder_service.sources.hf.tokenizer_files import tokenizer_complaints
from builder_service.sources.vocabulary.converted import Converted


def load_adapter_tokenizer(adapter: Path, model: Path, generates: bool) -> Converted:
    """A model that embeds or classifies reads a text as it did in training, with any end token."""
    own = load_tokenizer(adapter)
    has_template, ends_prompts = "chat_template" in own.config, generates and _ends_prompts(own)
    if (has_template and not ends_prompts) or tokenizer_complaints(model):
        return own
    base, notes = load_tokenizer(model), list(own.notes)
    if not has_template and (template := base.config.get("chat_template")):
        own.config["chat_template"] = own.references.pretrained.chat_template = template
        notes.append("The adapter has no chat template, so the model's is kept.")
    if ends_prompts and not _ends_prompts(base):
        own.frame_prompts(first=next(iter(own.tokenizer.encode("").ids[:-1]), None))
        notes.append("The adapter's tokenizer ends each text with eos_token, as for training. Prompts do not get it.")
    return replace(own, notes=notes)


def _ends_prompts(converted: Converted) -> bool:
    """An empty text would not do: some models begin a text with the same token."""
    letter = converted.tokenizer.encode("a")
    return bool(letter.special_tokens_mask[-1:] == [1] and letter.ids[-1] == converted.id_of("eos"))

"""A chat fine-tune often ends its turns with a new token, while its configs keep the base model's."""

import tempfile
from pathlib import Path

from msgspec.structs import replace

from builder_service.sources.vocabulary.converted import Converted
from model_formats.generation_defaults import GenerationDefaults
from model_formats.text.chat_template import ChatTemplate
from service_core.processes.bounded import call_bounded

_ANSWER = "That is all"
_CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _ANSWER}]
_RENDERING_SECONDS = 2


def with_turn_end(defaults: GenerationDefaults, tokenizer: Converted) -> tuple[GenerationDefaults, list[str]]:
    """The defaults, which also stop where the chat template ends an answer, and notes for the user."""
    if not defaults.end_ids:
        return defaults, []
    notes, name = [], tokenizer.tokenizer.id_to_token
    if (end := _turn_end(tokenizer)) is not None and end not in defaults.end_ids:
        defaults = replace(defaults, end_ids=(*defaults.end_ids, end))
        notes.append(
            f"The chat template ends an answer with {name(end)} (id {end}), which the model's eos_token_id lacks. "
            "Generation stops there too."
        )
    if (end := tokenizer.id_of("eos")) is not None and end not in defaults.end_ids:
        notes.append(
            f"The tokenizer's eos_token is {name(end)} (id {end}), but generation stops at the model's eos_token_id, "
            f"{list(defaults.end_ids)}. If it should stop there too, add it to generation_config.json."
        )
    return defaults, notes


def _turn_end(tokenizer: Converted) -> int | None:
    with tempfile.TemporaryDirectory() as no_files:
        template = ChatTemplate.find(Path(no_files), tokenizer.config)
    if template is None:
        return None

    def after_answer() -> str:
        _, answer, rest = template.render(_CHAT, {"add_generation_prompt": False}).rpartition(_ANSWER)
        return rest.lstrip()[:200] if answer else ""

    rest = call_bounded(after_answer, str, _RENDERING_SECONDS) or ""
    added = tokenizer.tokenizer.get_added_tokens_decoder()
    ends = [token for token, entry in added.items() if entry.special and rest.startswith(entry.content)]
    return max(ends, key=lambda token: len(added[token].content), default=None)

"""`add_bos_token` and `add_eos_token`, which transformers 5 drops beside a tokenizer.json."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tokenizers import processors

from builder_service.sources.hf.tokenizer_files import SETTINGS
from builder_service.sources.text_references import unless_refused

# In transformers 4, for which their files were written, these classes put the settings above tokenizer.json.
_FOLLOWING_CLASSES = re.compile(r"(Llama|CodeLlama|Gemma|Cohere|GPTNeoX)Tokenizer(Fast)?")


def follow_setting(loaded: Any, settings: Mapping[str, Any], end: Literal["bos", "eos"]) -> list[str]:
    """Has `loaded` put that token around a text if `settings` say so. Returns notes for the user."""
    # A class of the model's own is not run, and has the setting in order to read it. Older files list only that class.
    own = settings.get("auto_map")
    own = own.get("AutoTokenizer") if isinstance(own, Mapping) else own
    is_read = _FOLLOWING_CLASSES.fullmatch(str(settings.get("tokenizer_class"))) or own
    wanted = settings.get(f"add_{end}_token")
    if not (is_read and isinstance(wanted, bool)) or getattr(loaded, f"{end}_token_id") is None:
        return []
    if not (letter := unless_refused(lambda: loaded.backend_tokenizer.encode("a"))):
        return []
    added = {
        "bos": letter.special_tokens_mask[0] == 1 and letter.ids[0] == loaded.bos_token_id,
        "eos": letter.special_tokens_mask[-1] == 1 and letter.ids[-1] == loaded.eos_token_id,
    }
    if added[end] == wanted:
        return []
    added[end] = wanted
    _write_ends(loaded, [name for name in added if added[name]])
    return [f"{SETTINGS} sets add_{end}_token={wanted}, against tokenizer.json. It is followed, as in transformers 4."]


def _write_ends(loaded: Any, ends: Sequence[str]) -> None:
    """As those classes do. In transformers 4 no other has a setter for it."""

    def around(text: str, token_type: int) -> list[str]:
        return [f"{part}:{token_type}" for part in ("bos", text, "eos") if part in (*ends, text)]

    loaded.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=around("$A", 0),
        pair=around("$A", 0) + around("$B", 1),
        special_tokens=[
            {"id": end, "ids": [getattr(loaded, f"{end}_token_id")], "tokens": [getattr(loaded, f"{end}_token")]}
            for end in ends
        ],
    )

"""`add_bos_token` and `add_eos_token`, which transformers 5 drops beside a tokenizer.json."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from builder_service.sources.hf.tokenizer_files import SETTINGS
from builder_service.sources.text_references import unless_refused

# In transformers 4, for which their files were written, these classes put the settings above tokenizer.json.
_FOLLOWING_CLASSES = re.compile(r"(Llama|CodeLlama|Gemma|Cohere|GPTNeoX)Tokenizer(Fast)?")


def follow_setting(loaded: Any, settings: Mapping[str, Any], end: Literal["bos", "eos"]) -> list[str]:
    """Has `loaded` put that token around a text if `settings` say so. Returns notes for the user."""
    # A class of the model's own is not run, and has the setting in order to read it.
    is_read = _FOLLOWING_CLASSES.fullmatch(str(settings.get("tokenizer_class"))) or settings.get("auto_map")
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
    # Either setting writes both ends anew.
    added[end] = wanted
    loaded.add_bos_token, loaded.add_eos_token = added["bos"], added["eos"]
    return [f"{SETTINGS} sets add_{end}_token={wanted}, against tokenizer.json. It is followed, as in transformers 4."]

"""How a fairseq model's training text was cut into words. Most checkpoints do not say, but their dictionaries show."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_SUBWORDS = ("subword_nmt", "fastbpe", "sentencepiece")
# Only Moses writes these.
_ESCAPES = {"&apos;", "&apos;s", "&quot;", "&amp;", "&#91;", "&#124;"}
_DASH = "@-@"


class Words(NamedTuple):
    # The key `moses` of the source's and the target's tokenizer_config.json; empty without Moses.
    moses: list[dict[str, Any]]
    note: str
    complaints: list[str]


def choose_words(options: Mapping[str, Any], dictionaries: Sequence[Sequence[str]], requested: str | None) -> Words:
    recorded, subwords = options.get("tokenizer"), options.get("bpe", _SUBWORDS[0])
    complaints = []
    if subwords not in _SUBWORDS:
        complaints.append(f"bpe={subwords} is not supported; these are: {', '.join(_SUBWORDS)}")
    if not requested and recorded not in (None, "moses", "space"):
        complaints.append(f"tokenizer={recorded} is not supported; set word_tokenizer=space and split prompts yourself")
    symbols = {symbol.removeprefix("▁") for dictionary in dictionaries for symbol in dictionary}
    escape, split_dashes = not _ESCAPES.isdisjoint(symbols), _DASH in symbols
    if (requested or recorded or ("moses" if escape or split_dashes else "space")) != "moses":
        note = "Text is cut into words at white space only. For a model trained with Moses, set word_tokenizer=moses."
        return Words([], note, complaints)
    if recorded == "moses":
        escape, split_dashes = not options.get("moses_no_escape"), not options.get("moses_no_dash_splits")
    moses = [
        {"language": str(options.get(key, "en")), "split_dashes": split_dashes, "escape": escape}
        for key in ("source_lang", "target_lang")
    ]
    note = (
        f"Moses tokenizes prompts as {moses[0]['language']} and detokenizes results as {moses[1]['language']}. "
        "To send and receive tokenized text, set word_tokenizer=space."
    )
    return Words(moses, note, complaints)

"""Moses' rules for cutting text into words and joining them again, on which many fairseq models were trained."""

_DASH = "@-@"


class Moses:
    """Takes the key `moses` of a `tokenizer_config.json`."""

    def __init__(self, language: str, split_dashes: bool, escape: bool) -> None:
        # Slow to import, and few models need it.
        from sacremoses import MosesDetokenizer, MosesTokenizer

        self._language = language
        self._options = {"aggressive_dash_splits": split_dashes, "escape": escape}
        self._tokenizer, self._detokenizer = MosesTokenizer(language), MosesDetokenizer(language)
        self._plain_detokenizer = MosesDetokenizer("")

    def tokenize(self, text: str) -> str:
        return str(self._tokenizer.tokenize(text, return_str=True, **self._options))

    def detokenize(self, words: list[str]) -> str:
        try:
            return str(self._detokenizer.detokenize(words))
        except TypeError:
            # One of the library's Czech rules crashes whenever it applies.
            return str(self._plain_detokenizer.detokenize(words))

    def settled(self, words: list[str]) -> int:
        """How many of these words give a text that later ones cannot change. The last word may be unfinished."""
        # A Czech rule looks at the end of the whole text.
        count = 0 if self._language == "cs" else max(0, len(words) - 2)
        while count and _DASH in words[count - 1 : count + 1]:
            count -= 1
        return count

"""BPE over bytes: GPT-2's vocabulary and merges, and the tiktoken ranks of NeMo and of Moonshot."""

import base64
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from builder_service.sources.vocabulary.converted import Converted, implied_merges, invalid_tokenizer, library_errors

_GPT2_END = "<|endoftext|>"
# Ids that no token has. `tokenizers` lists them all when it saves.
_MAX_GAPS = 2**16
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_TIKTOKEN_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TIKTOKEN_SPECIALS = ("<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>")
_UPPER_NOT_HAN, _LOWER_NOT_HAN = (rf"[{letters}&&[^\p{{Han}}]]" for letters in (_UPPER, _LOWER))
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_MOONSHOT_WORDS = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER_NOT_HAN}*{_LOWER_NOT_HAN}+{_CONTRACTION}"
    rf"|{_LEAD}{_UPPER_NOT_HAN}+{_LOWER_NOT_HAN}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MOONSHOT_SPECIALS = 256


class TiktokenOptions(msgspec.Struct, frozen=True):
    """NeMo's arguments, with its defaults. The special tokens take the first ids."""

    pattern: str = _TIKTOKEN_WORDS
    vocab_size: int = 2**17
    num_special_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**16)] = 1000
    special_tokens: Sequence[str] | None = None


class _Rank(msgspec.Struct):
    rank: int
    token_bytes: bytes


def _byte_characters() -> dict[int, str]:
    """GPT-2's spelling of bytes: printable ones stand for themselves, the rest follow from U+0100."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: chr(256 + index) for index, byte in enumerate(others)}


def convert_tiktoken(text: str, label: str, options: TiktokenOptions) -> Converted:
    specials = list(options.special_tokens or _TIKTOKEN_SPECIALS)
    if not len(specials) <= options.num_special_tokens < options.vocab_size:
        raise invalid_tokenizer(label, "it must have room for the special tokens that are named, and for others")
    try:
        entries = msgspec.json.decode(text, type=list[_Rank])[: options.vocab_size - options.num_special_tokens]
    except (msgspec.DecodeError, RecursionError) as error:
        raise invalid_tokenizer(label, f"it is not a list of tiktoken ranks ({error})") from None
    specials += [f"<SPECIAL_{token}>" for token in range(len(specials), options.num_special_tokens)]
    tokenizer = _from_ranks(entries, label, options.pattern, first=specials)
    return Converted(tokenizer, {"bos_token": "<s>", "eos_token": "</s>", "split_special_tokens": True})


def convert_moonshot(text: str, label: str, added: Mapping[int, AddedToken]) -> Tokenizer:
    """Of Kimi and Moonlight. Each line is a piece in base64 and its rank; the `added` tokens have ids past those."""
    try:
        lines = (line.split() for line in text.splitlines() if line)
        entries = [_Rank(int(rank), base64.b64decode(piece, validate=True)) for piece, rank in lines]
    except ValueError as error:
        raise invalid_tokenizer(label, f"it is not a list of tiktoken ranks ({error})") from None
    first = len(entries)
    if any(not first <= token < first + _MAX_GAPS for token in added):
        raise invalid_tokenizer(label, f"the ids of its added tokens must follow its {first} ranks")
    ids = range(first, max([first + _MOONSHOT_SPECIALS - 1, *added]) + 1)
    last = [added[token] if token in added else _special(f"<|reserved_token_{token}|>") for token in ids]
    return _from_ranks(entries, label, _MOONSHOT_WORDS, last=last)


def _from_ranks(
    entries: Sequence[_Rank], label: str, pattern: str, first: Sequence[str] = (), last: Sequence[AddedToken] = ()
) -> Tokenizer:
    """The special tokens `first` get the ids before the ranks, and `last` those after them."""
    spelling = _byte_characters()
    ranks = {entry.token_bytes.decode("latin-1").translate(spelling): entry.rank for entry in entries}
    if list(ranks.values()) != list(range(len(entries))) or sum(len(piece) == 1 for piece in ranks) != 256:
        raise invalid_tokenizer(label, "its ranks must count up from 0, without repeats, and include all 256 bytes")
    pieces = [*first, *ranks, *(token.content for token in last)]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    if len(vocabulary) < len(pieces):
        raise invalid_tokenizer(label, "a special token is spelt like another token")
    with library_errors(label):
        merges = implied_merges(ranks, lambda left, right: (ranks[left + right], ranks[left], ranks[right]))
        tokenizer = _byte_level(vocabulary, merges, first, ignore_merges=True)
        tokenizer.add_tokens(list(last))
        tokenizer.pre_tokenizer = word_cutter(pattern)
    return tokenizer


def word_cutter(pattern: str) -> pre_tokenizers.PreTokenizer:
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def convert_gpt2(vocabulary: dict[str, Any], merges: str, label: str) -> Converted:
    lines = [line for line in merges.split("\n") if line and not line.startswith("#version")]
    specials = [_GPT2_END] if _GPT2_END in vocabulary else []
    ids = {token for token in vocabulary.values() if type(token) is int and 0 <= token < len(vocabulary) + _MAX_GAPS}
    if len(ids) < len(vocabulary):
        raise invalid_tokenizer(label, "its ids must count up from 0, without repeats")
    with library_errors(label):
        tokenizer = _byte_level(vocabulary, [tuple(line.split()) for line in lines], specials)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return Converted(tokenizer, {"bos_token": _GPT2_END, "eos_token": _GPT2_END} if specials else {})


def _byte_level(
    vocabulary: dict[str, Any], merges: Sequence[tuple[str, ...]], specials: Sequence[str], **options: bool
) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, **options))
    tokenizer.add_special_tokens([_special(token) for token in specials])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _special(content: str) -> AddedToken:
    return AddedToken(content, normalized=False, special=True)

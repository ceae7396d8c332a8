"""BPE over bytes: GPT-2's vocabulary and merges, and NeMo's tiktoken ranks."""

from collections.abc import Sequence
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
    spelling = _byte_characters()
    ranks = {entry.token_bytes.decode("latin-1").translate(spelling): entry.rank for entry in entries}
    if list(ranks.values()) != list(range(len(entries))) or sum(len(piece) == 1 for piece in ranks) != 256:
        raise invalid_tokenizer(label, "its ranks must count up from 0, without repeats, and include all 256 bytes")
    specials += [f"<SPECIAL_{token}>" for token in range(len(specials), options.num_special_tokens)]
    vocabulary = {piece: token for token, piece in enumerate([*specials, *ranks])}
    if len(vocabulary) < len(specials) + len(ranks):
        raise invalid_tokenizer(label, "a special token is spelt like another token")
    with library_errors(label):
        merges = implied_merges(ranks, lambda left, right: (ranks[left + right], ranks[left], ranks[right]))
        tokenizer = _byte_level(vocabulary, merges, specials, ignore_merges=True)
        words = pre_tokenizers.Split(Regex(options.pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    return Converted(tokenizer, {"bos_token": "<s>", "eos_token": "</s>", "split_special_tokens": True})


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
    tokenizer.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in specials])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer

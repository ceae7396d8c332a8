"""fairseq's dictionaries, joined with the BPE codes or the SentencePiece model that made their pieces."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from builder_service.sources.fairseq.languages import file_named
from builder_service.sources.vocabulary.converted import Converted, invalid_tokenizer
from builder_service.sources.vocabulary.sentencepiece import renumber_sentencepiece
from model_formats.tensor_files.buffers import map_file
from service_core.errors import InvalidArgument
from service_core.textfiles import read_text

PAD, END, UNKNOWN = 1, 2, 3
_RESERVED = ("<s>", "<pad>", "</s>", "<unk>")
_OVERWRITE = " #fairseq:overwrite"
_WORD_END = "</w>"
_SEGMENTER_NAMES = ("bpecodes", "code", "codes", "sentencepiece.bpe.model", "*.codes", "*code*.txt", "*.model")


def find_dictionaries(folder: Path, options: Mapping[str, Any]) -> list[Path]:
    """The source's and the target's."""
    languages = [options.get("source_lang"), options.get("target_lang")]
    named = [
        file_named(options, "fixed_dictionary", folder)
        or file_named(options, key, folder)
        or folder / f"dict.{language}.txt"
        for key, language in zip(("source_dict", "target_dict"), languages, strict=True)
    ]
    present = sorted(folder.glob("*dict*.txt"))
    if all(file in folder.iterdir() and file.is_file() for file in named):
        return named
    # M2M-100 comes with the model's dictionary and a shorter one for preparing data.
    joined = sorted(folder.glob("model_dict*.txt")) or sorted(folder.glob("dict*.txt"))
    is_joined = options.get("share_all_embeddings") or options.get("fixed_dictionary")
    if is_joined and len({file.read_bytes() for file in joined}) == 1:
        return [joined[0], joined[0]]
    wanted = " and ".join(file.name for file in named) if all(languages) else "a source_lang and a target_lang"
    raise InvalidArgument(
        "FILE_NOT_FOUND",
        f"The checkpoint needs {wanted}; {folder.name} has {', '.join(f.name for f in present) or 'no dictionary'}. "
        "Copy the dictionaries from the data-bin folder that it was trained on.",
    )


def read_dictionary(path: Path) -> list[str]:
    """Each id's symbol. One that a later line overwrites keeps its id, under a name that no text spells."""
    symbols = list(_RESERVED)
    ids = {symbol: token for token, symbol in enumerate(symbols)}
    for number, line in enumerate(read_text(path).rstrip().split("\n"), 1):
        symbol, _, count = line.rstrip().removesuffix(_OVERWRITE).rpartition(" ")
        if not symbol or not count.lstrip("-").isdigit():
            raise invalid_tokenizer(path.name, f"line {number} is {line[:60]!r}, not a symbol, a space and a count")
        if symbol in ids and not line.rstrip().endswith(_OVERWRITE):
            raise invalid_tokenizer(path.name, f"line {number} repeats {symbol!r} without{_OVERWRITE}")
        symbols.append(symbol)
        if symbol in ids:
            unreachable = len(symbols) - 1 if symbol in _RESERVED else ids[symbol]
            symbols[unreachable] = f"<overwritten {unreachable}>"
        ids[symbol] = len(symbols) - 1
    return symbols


def find_segmenter(place: Path) -> Path | None:
    """The BPE codes or the SentencePiece model in a folder, or the file itself."""
    if not place.is_dir():
        return place
    for pattern in _SEGMENTER_NAMES:
        found = sorted(path for path in place.glob(pattern) if path.is_file())
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise InvalidArgument("TOKENIZER_NEEDED", f"Set `tokenizer` to the source language's file, one of {names}.")
        if found:
            return found[0]
    return None


def is_sentencepiece(segmenter: Path | None) -> bool:
    return segmenter is not None and segmenter.suffix in (".model", ".spm")


def convert_dictionary(symbols: Sequence[str], segmenter: Path | None, marks: Collection[str] = ()) -> Converted:
    """`marks` are the symbols that name a language or the like, and are no text."""
    if segmenter is None:
        tokenizer = _whole_words(symbols)
    elif is_sentencepiece(segmenter):
        tokenizer = renumber_sentencepiece(bytes(map_file(segmenter)), segmenter.name, symbols, UNKNOWN)
    else:
        tokenizer = _subwords(symbols, _read_codes(segmenter), marks)
    # `<unk>` is left out: fairseq prints it, so that a reader sees that something is missing.
    specials = [*symbols[:UNKNOWN], *marks]
    tokenizer.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in specials])
    roles = {f"{role}_token": tokenizer.id_to_token(token) for token, role in enumerate(("bos", "pad", "eos", "unk"))}
    converted = Converted(tokenizer, {**roles, "dictionary_size": len(symbols), "split_special_tokens": True})
    converted.frame_prompts(last=END)
    return converted


def _whole_words(symbols: Sequence[str]) -> Tokenizer:
    if any(symbol.endswith("@@") or symbol.startswith("▁") for symbol in symbols):
        raise InvalidArgument(
            "TOKENIZER_NEEDED",
            "The dictionary holds subword pieces, but the folder has neither `bpecodes` nor `sentencepiece.bpe.model`. "
            "Add the file that prepared the training text, or set `tokenizer` to it.",
        )
    if 2 * sum(symbol.isdigit() for symbol in symbols) > len(symbols):
        raise invalid_tokenizer("The dictionary", "it holds the ids of GPT-2's BPE, which is not supported")
    tokenizer = Tokenizer(models.WordLevel({symbol: token for token, symbol in enumerate(symbols)}, symbols[UNKNOWN]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def _read_codes(path: Path) -> list[tuple[str, str]]:
    """subword-nmt writes a version line and pairs; fastBPE writes pairs with their counts."""
    lines = read_text(path).rstrip(" \t\n").split("\n")
    header = lines[0].startswith("#version:")
    merges = []
    for number, line in enumerate(lines[header:], 1 + header):
        fields = line.strip(" ").split(" ")
        if len(fields) not in (2, 3):
            raise invalid_tokenizer(path.name, f"line {number} is {line[:60]!r}, not a pair of pieces")
        if fields[1] == _WORD_END:
            raise invalid_tokenizer(path.name, "codes of subword-nmt version 0.1 are not supported")
        merges.append((fields[0], fields[1]))
    return list(dict.fromkeys(merges))


def _subwords(symbols: Sequence[str], merges: Sequence[tuple[str, str]], marks: Collection[str]) -> Tokenizer:
    """The dictionary marks pieces that go on (`do@@`); the codes and `tokenizers` mark those that end a word."""
    pieces = [
        symbol[:-2] if symbol.endswith("@@") else symbol if symbol in marks else symbol + _WORD_END
        for symbol in symbols[UNKNOWN:]
    ]
    steps = (piece for left, right in merges for piece in (left, right, left + right))
    vocabulary = {piece: token for token, piece in enumerate(dict.fromkeys([*symbols[:UNKNOWN], *pieces, *steps]))}
    if any(vocabulary[piece] != token for token, piece in enumerate(pieces, UNKNOWN)):
        raise invalid_tokenizer("The dictionary", "two of its symbols stand for the same piece")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=pieces[0], end_of_word_suffix=_WORD_END))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.decoder = decoders.BPEDecoder(_WORD_END)
    return tokenizer

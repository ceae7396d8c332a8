"""SentencePiece models, BPE and unigram."""

from collections.abc import Iterable, Sequence
from typing import Any

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from builder_service.sources.text_references import TextReferences, sentencepiece_codec
from builder_service.sources.vocabulary.converted import Converted, implied_merges, invalid_tokenizer, library_errors
from builder_service.sources.vocabulary.sentencepiece_model_pb2 import Model, Normalizer, Piece, Trainer
from service_core.textfiles import refuse_lfs_pointer

_SPACE = "▁"
# A unigram score so low that any other spelling of the text wins.
_NEVER = -1e4


def convert_sentencepiece(data: bytes, label: str) -> Converted:
    processor, model = _load(data, label)
    with library_errors(label):
        tokenizer = _tokenizer(model, [piece.piece for piece in model.pieces], processor.unk_id())
    special = [piece.piece for piece in model.pieces if piece.type in (Piece.CONTROL, Piece.UNKNOWN)]
    tokenizer.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in special])
    roles = {role: getattr(processor, f"{role}_id")() for role in ("bos", "eos", "unk", "pad")}
    config = {f"{role}_token": processor.id_to_piece(token) for role, token in roles.items() if token >= 0}
    references = TextReferences(files=((label, sentencepiece_codec(data, tokenizer)),))
    # As in SentencePiece, a prompt that spells `<s>` is only text.
    return Converted(tokenizer, {**config, "split_special_tokens": True}, references)


def renumber_sentencepiece(data: bytes, label: str, symbols: Sequence[str], unknown: int) -> Tokenizer:
    """The model's pieces with the ids of `symbols`. Pieces that it lacks get the ids after its end."""
    _, model = _load(data, label)
    with library_errors(label):
        return _tokenizer(model, list(dict.fromkeys([*symbols, *(piece.piece for piece in model.pieces)])), unknown)


def _load(data: bytes, label: str) -> tuple[Any, Model]:
    refuse_lfs_pointer(data, label)
    try:
        processor = sentencepiece.SentencePieceProcessor()
        processor.load_from_serialized_proto(data)
        model = Model.FromString(data)
        if not all(isinstance(piece.piece, str) for piece in model.pieces):
            raise ValueError("a piece is not UTF-8")
    except Exception as error:  # Each library has its own errors, which differ between versions.
        raise invalid_tokenizer(label, f"it is not a whole SentencePiece model ({error})") from None
    if model.trainer_spec.model_type not in (Trainer.BPE, Trainer.UNIGRAM):
        raise invalid_tokenizer(label, "only the bpe and unigram types of SentencePiece are supported")
    if model.trainer_spec.treat_whitespace_as_suffix or not model.normalizer_spec.escape_whitespaces:
        raise invalid_tokenizer(label, "only models that mark a space at the start of a piece are supported")
    if model.denormalizer_spec.precompiled_charsmap:
        raise invalid_tokenizer(label, "denormalization rules are not supported")
    return processor, model


def _tokenizer(model: Model, symbols: Sequence[str], unknown: int) -> Tokenizer:
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == Piece.NORMAL}
    whole = [piece.piece for piece in model.pieces if piece.type == Piece.USER_DEFINED]
    known = set("".join(scores))
    fallback = model.trainer_spec.byte_fallback
    if model.trainer_spec.model_type == Trainer.UNIGRAM:
        # Here a user-defined piece competes with the others, at a bonus, unless nothing else could spell it.
        scores |= {piece: 0.1 * (len(piece.encode()) - 1) for piece in whole}
        whole = [piece for piece in whole if not known.issuperset(piece)]
        core = models.Unigram([(symbol, scores.get(symbol, _NEVER)) for symbol in symbols], unknown, fallback)
    else:
        core = models.BPE(
            {symbol: token for token, symbol in enumerate(symbols)},
            implied_merges(scores, lambda left, right: (-scores[left + right], -len(left), -len(right))),
            unk_token=symbols[unknown],
            fuse_unk=True,
            byte_fallback=fallback,
            ignore_merges=bool(whole),
        )
    tokenizer = Tokenizer(core)
    tokenizer.normalizer = _normalizer(model.normalizer_spec)
    tokenizer.pre_tokenizer = _boundaries(whole, known, symbols)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if model.normalizer_spec.add_dummy_prefix or model.normalizer_spec.remove_extra_whitespaces:
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _boundaries(whole: Sequence[str], known: set[str], symbols: Sequence[str]) -> Any:
    """Cuts the text only where no piece of SentencePiece's could reach across."""
    # User-defined pieces are not added tokens, because the text after one of those gets a space put before it.
    patterns = ["|".join(map(_escaped, sorted(whole, key=len, reverse=True)))] if whole else []
    if not known.issuperset("".join(symbols)):
        # Otherwise the text `<s>` would become that token when the model has no piece for `<`.
        not_whole = f"(?!{patterns[0]})" if whole else ""
        patterns.append(f"(?:{not_whole}[^{_escaped(sorted(known))}])+")
    return pre_tokenizers.Split(Regex("|".join(patterns)), "isolated") if patterns else None


def _escaped(characters: Iterable[str]) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in characters)


def _normalizer(spec: Normalizer) -> Any:
    steps = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
        steps.append(normalizers.Replace(Regex(rf"\A |[ {_SPACE}]+\z"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])

"""Converted tokenizers against the libraries that they come from."""

import base64
import io
import json

import pytest
import sentencepiece
import tiktoken
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from builder_service.sources.fairseq.dictionaries import convert_dictionary, read_dictionary
from builder_service.sources.vocabulary.byte_level import TiktokenOptions, convert_gpt2, convert_tiktoken
from builder_service.sources.vocabulary.sentencepiece import convert_sentencepiece
from service_core.errors import ServiceError
from tests.formats.texts import awkward_texts, corpus

LLAMA_LIKE = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
SENTENCEPIECE_OPTIONS = {
    "defaults": {},
    "llama": {**LLAMA_LIKE, "split_digits": True, "allow_whitespace_only_pieces": True},
    "nemotron": {**LLAMA_LIKE, "user_defined_symbols": ["<extra_id_1>", "\n", "\n\n"], "pad_id": 3},
    "gemma": {**LLAMA_LIKE, "add_dummy_prefix": False, "user_defined_symbols": ["▁▁", "▁▁▁"]},
    "across words": {"split_by_whitespace": False, "bos_id": -1, "control_symbols": ["<mask>"]},
}


def train_sentencepiece(model_type, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*corpus(), "</s> <unk>  <s>    x"]),
        model_writer=model,
        model_type=model_type,
        vocab_size=150 + 256 * options.get("byte_fallback", 0),
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return model.getvalue()


def trained_byte_bpe():
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(corpus(), vocab_size=400, show_progress=False)
    return tokenizer


def tiktoken_ranks():
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    merged = [piece for piece, _ in sorted(trained_byte_bpe().get_vocab().items(), key=lambda item: item[1])][256:]
    return [bytes([byte]) for byte in range(256)] + [bytes(map(byte_of.get, piece)) for piece in merged]


def tiktoken_json(pieces):
    entries = enumerate(base64.b64encode(piece).decode() for piece in pieces)
    return json.dumps([{"rank": rank, "token_bytes": text, "token_str": None} for rank, text in entries])


def as_served(converted, folder):
    """Encode and decode as the files in an artifact prescribe."""
    converted.write(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    tokenizer.encode_special_tokens = config.get("split_special_tokens", False)
    size = config.get("dictionary_size", tokenizer.get_vocab_size())
    return lambda text: [token if token < size else 3 for token in tokenizer.encode(text).ids], tokenizer.decode


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
@pytest.mark.parametrize("name", SENTENCEPIECE_OPTIONS)
def test_sentencepiece(model_type, name, tmp_path):
    model = train_sentencepiece(model_type, **SENTENCEPIECE_OPTIONS[name])
    original = sentencepiece.SentencePieceProcessor(model_proto=model)
    encode, decode = as_served(convert_sentencepiece(model, "model"), tmp_path)
    for text in awkward_texts():
        ids = original.encode(text)
        assert encode(text) == ids, repr(text)
        if original.unk_id() not in ids:
            assert decode([*ids, original.eos_id()]) == original.decode(ids), repr(text)


def test_transformers_reads_a_converted_tokenizer(tmp_path):
    model = train_sentencepiece("bpe", **LLAMA_LIKE)
    converted = convert_sentencepiece(model, "model")
    converted.frame_prompts(first=1)
    converted.write(tmp_path)
    original = sentencepiece.SentencePieceProcessor(model_proto=model)
    text = " the <s> café  😀"
    assert AutoTokenizer.from_pretrained(tmp_path).encode(text) == [1, *original.encode(text)]


def test_tiktoken(tmp_path):
    pieces, options = tiktoken_ranks(), TiktokenOptions()
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    original = tiktoken.Encoding("test", pat_str=options.pattern, mergeable_ranks=ranks, special_tokens={})
    converted = convert_tiktoken(tiktoken_json(pieces), "ranks", options)
    encode, decode = as_served(converted, tmp_path)
    assert (converted.id_of("bos"), converted.id_of("eos")) == (1, 2)
    for text in awkward_texts():
        ids = [rank + 1000 for rank in original.encode(text)]
        assert encode(text) == ids, repr(text)
        assert decode([1, 999, *ids]) == text


def test_gpt2_vocabulary_and_merges(tmp_path):
    original = trained_byte_bpe()
    original.save_model(str(tmp_path))
    vocabulary = json.loads((tmp_path / "vocab.json").read_text())
    encode, decode = as_served(convert_gpt2(vocabulary, (tmp_path / "merges.txt").read_text(), "gpt2"), tmp_path)
    for text in awkward_texts():
        assert encode(text) == original.encode(text).ids
        assert decode(encode(text)) == text


def write_dictionary(path, pieces):
    """Of two thirds of the pieces, so that some are unknown, as with a dictionary for one of two languages."""
    kept = [piece for index, piece in enumerate(sorted(set(pieces))) if index % 3]
    path.write_text("".join(f"{piece} 1\n" for piece in [*kept, "madeupword0000"]))
    return {piece: token for token, piece in enumerate(kept, 4)}


@pytest.mark.parametrize("library", ["subword-nmt", "fastBPE"])
def test_fairseq_subwords(library, tmp_path):
    codes = io.StringIO()
    pytest.importorskip("subword_nmt.learn_bpe").learn_bpe(io.StringIO("\n".join(corpus())), codes, 60)
    original = pytest.importorskip("subword_nmt.apply_bpe").BPE(io.StringIO(codes.getvalue()))
    counted = "".join(f"{line} 7\n" for line in codes.getvalue().splitlines()[1:])
    (tmp_path / "bpecodes").write_text(counted if library == "fastBPE" else codes.getvalue())
    ids = write_dictionary(tmp_path / "dict.txt", original.segment(" ".join(corpus())).split())
    converted = convert_dictionary(read_dictionary(tmp_path / "dict.txt"), tmp_path / "bpecodes")
    encode, decode = as_served(converted, tmp_path)
    for text in awkward_texts():
        pieces = original.segment_tokens(text.split())
        assert encode(text) == [*(ids.get(piece, 3) for piece in pieces), 2], repr(text)
        printed = " ".join(piece if piece in ids else "<unk>" for piece in pieces)
        assert decode(encode(text)) == f"{printed} ".replace("@@ ", "").rstrip()


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_fairseq_sentencepiece_takes_the_ids_of_the_dictionary(model_type, tmp_path):
    model = tmp_path / "sentencepiece.bpe.model"
    model.write_bytes(train_sentencepiece(model_type))
    original = sentencepiece.SentencePieceProcessor(model_file=str(model))
    ids = write_dictionary(tmp_path / "dict.txt", original.encode(" ".join(corpus()), out_type=str))
    encode, decode = as_served(convert_dictionary(read_dictionary(tmp_path / "dict.txt"), model), tmp_path)
    for text in awkward_texts():
        pieces = original.encode(text, out_type=str)
        assert encode(text) == [*(ids.get(piece, 3) for piece in pieces), 2], repr(text)
        printed = "".join(piece if piece in ids else "<unk>" for piece in pieces)
        assert decode(encode(text)).strip() == printed.replace("▁", " ").strip()


def test_dictionary_lines(tmp_path):
    path = tmp_path / "dict.txt"
    path.write_bytes("\ufeffa 5\r\nb c 4\r\n\u2028 1\r\na 3 #fairseq:overwrite\r\n\r\n".encode())
    assert read_dictionary(path)[4:] == ["<overwritten 4>", "b c", "\u2028", "a"]
    encode, _ = as_served(convert_dictionary(read_dictionary(path), None), tmp_path)
    assert encode("a z") == [7, 3, 2]
    for text, problem in [("a 1\nb\n", "line 2"), ("a 1\na 1\n", "repeats 'a'")]:
        path.write_text(text)
        with pytest.raises(ServiceError, match=problem):
            read_dictionary(path)


@pytest.mark.parametrize(
    "convert",
    [
        lambda: convert_sentencepiece(b"", "file"),
        lambda: convert_sentencepiece(train_sentencepiece("bpe")[:300], "file"),
        lambda: convert_sentencepiece(train_sentencepiece("char"), "file"),
        lambda: convert_tiktoken('{"a": 1}', "file", TiktokenOptions()),
        lambda: convert_tiktoken(tiktoken_json([b"a", b"b"]), "file", TiktokenOptions()),
        lambda: convert_gpt2({"a": 0}, "a b\n", "file"),
    ],
)
def test_unusable_tokenizers_are_named(convert):
    with pytest.raises(ServiceError) as caught:
        convert()
    assert caught.value.reason == "INVALID_TOKENIZER"

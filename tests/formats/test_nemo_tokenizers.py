"""Finding the tokenizer that a NeMo checkpoint or its user names."""

import shutil

import pytest
from tokenizers import Tokenizer

from service_core.errors import ServiceError
from tests.formats import nemo_writer as nemo
from tests.formats.nemo_writer import SAMPLES, converted
from tests.formats.test_vocabulary import tiktoken_json, tiktoken_ranks, trained_byte_bpe

HF_TOKENIZER = SAMPLES / "llama" / "nemo2" / "context" / "nemo_tokenizer"
HASH = "0123456789abcdef" * 2
TEXT, IDS = "the old dog", [265, 327, 261, 337]


@pytest.fixture
def encode(tmp_path):
    def encode(path, text=TEXT, **options):
        converted(path, **options)[0].source.write_tokenizer(tmp_path)
        return Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids

    return encode


def sample(tmp_path, **tokenizer):
    return nemo.unpacked_sample("llama/torch_dist.nemo", tmp_path / "model", tokenizer=tokenizer)


@pytest.mark.parametrize(
    "reference", ["/artifacts/tokenizer.model", f"/gone/{HASH}_tokenizer.model", "C:\\x\\tokenizer.model"]
)
def test_stale_paths_match_on_the_ending(reference, encode, tmp_path):
    folder = sample(tmp_path, library="sentencepiece", model=reference)
    (folder / "other.model").write_text("not this one")
    assert encode(folder) == [1, *IDS]


def test_only_llama_and_its_kin_get_a_bos_token(encode):
    assert encode(SAMPLES / "llama" / "zarr.nemo", model_type="Mistral") == [1, *IDS]
    assert encode(SAMPLES / "llama" / "zarr.nemo", model_type="gptnext") == IDS
    assert encode(SAMPLES / "llama" / "nemo2", model_type="gptnext") == IDS


def test_special_tokens_of_the_config_get_the_next_ids(encode, tmp_path):
    tokens = {"special_tokens": {"eos_token": "<end>"}, "additional_special_tokens": ["<turn>"]}
    folder = sample(tmp_path, library="sentencepiece", model="tokenizer.model", **tokens)
    assert encode(folder, f"<turn>{TEXT}<end>") == [1, 421, *IDS, 420]
    assert converted(folder)[0].generation.end_ids == (420,)


def test_gpt2_files(encode, tmp_path):
    files = {"vocab_file": f"nemo:{HASH}-vocab.json", "merge_file": f"nemo:{HASH}-merges.txt"}
    folder, original = sample(tmp_path, library="megatron", type="GPT2BPETokenizer", **files), trained_byte_bpe()
    original.save_model(str(folder), HASH)
    assert encode(folder, model_type="gpt") == original.encode(TEXT).ids


def test_tiktoken_in_a_nemo2_folder(encode, tmp_path):
    settings = {"_target_": "nemo.TiktokenTokenizer", "vocab_file": "ranks.json", "num_special_tokens": 10}
    folder = nemo.nemo2_sample(tmp_path / "model", {"tokenizer": settings})
    (folder / "context" / "ranks.json").write_text(tiktoken_json(tiktoken_ranks()))
    assert encode(folder, "$") == [1, 10 + ord("$")]


def test_sentencepiece_in_a_nemo2_folder(encode, tmp_path):
    settings = {"_target_": "nemo.SentencePieceTokenizer", "model_path": "my.model"}
    folder = nemo.nemo2_sample(tmp_path / "model", {"tokenizer": settings})
    shutil.copy(HF_TOKENIZER / "tokenizer.model", folder / "context" / "my.model")
    assert encode(folder) == [1, *IDS]


@pytest.mark.parametrize("name", ["", "tokenizer.json", "tokenizer.model"])
def test_the_user_names_a_tokenizer_that_the_archive_lacks(name, encode, tmp_path):
    folder = sample(tmp_path, library="huggingface", type="someone/model")
    next(folder.glob("*.model")).unlink()
    with pytest.raises(ServiceError, match="Set tokenizer=someone/model"):
        encode(folder)
    references = {
        "": [1, *IDS],
        "tokenizer.json": Tokenizer.from_file(str(HF_TOKENIZER / "tokenizer.json")).encode(TEXT).ids,
        "tokenizer.model": [1, *IDS],
    }
    assert encode(folder, tokenizer=str(HF_TOKENIZER / name)) == references[name]


def test_a_tokenizer_larger_than_the_embedding_is_refused(tmp_path):
    (tmp_path / "ranks.json").write_text(tiktoken_json(tiktoken_ranks()))
    with pytest.raises(ServiceError, match=r"has 14\d\d tokens and the embedding only 512"):
        converted(SAMPLES / "llama" / "zarr.nemo", tokenizer=str(tmp_path / "ranks.json"))

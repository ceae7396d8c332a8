"""fairseq models that were trained on Moses-tokenized text take and give plain text."""

import argparse
import random
import shutil

import pytest
import torch

from builder_service.sources.fairseq.dictionaries import convert_dictionary
from model_formats.text.tokenizer import Tokenizer
from runtime_service.text.detokenizer import open_detokenizer
from tests.convert.helpers import convert, refusal
from tests.formats.nemo_writer import SAMPLES
from tests.formats.test_samples import expected

sacremoses = pytest.importorskip("sacremoses")

CASE = expected("fairseq_cfg/expected.json")[0]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLES / "fairseq_cfg", tmp_path / "model")


def rename_symbol(dictionary, old, new):
    dictionary.write_text(dictionary.read_text(encoding="utf-8").replace(f"\n{old} ", f"\n{new} "), encoding="utf-8")


def test_plain_text_through_the_services(client, folder):
    rename_symbol(folder / "dict.de.txt", "sieht", "@-@")
    client.build(folder, "moses", dtype="float32").wait()
    client.load("moses")
    try:
        prompt = "the old dog sees the green train."
        assert client.tokenize("moses", prompt) == CASE["source_ids"]
        assert client.generate("moses", prompt).text == "der alte Hund-den grünen Zug."
        assert "".join(chunk.text for chunk in client.stream("moses", prompt)) == "der alte Hund-den grünen Zug."
        assert client.generate("moses", prompt, stop=["-den"]).text == "der alte Hund"
    finally:
        client.unload("moses")


@pytest.mark.parametrize(
    ("symbol", "recorded", "option", "words"),
    [
        (None, None, None, 'it\'s "e-mail".'),
        (None, None, "moses", 'it \'s " e-mail " .'),
        ("&quot;", None, None, "it &apos;s &quot; e-mail &quot; ."),
        ("@-@", None, None, 'it \'s " e @-@ mail " .'),
        ("@-@", None, "space", 'it\'s "e-mail".'),
        (None, {"_name": "moses"}, None, "it &apos;s &quot; e @-@ mail &quot; ."),
        (None, {"_name": "moses", "moses_no_escape": True}, None, 'it \'s " e @-@ mail " .'),
        ("&quot;", {"_name": "space"}, None, 'it\'s "e-mail".'),
    ],
)
def test_the_option_then_the_checkpoint_then_the_dictionaries_decide(symbol, recorded, option, words, folder, tmp_path):
    rename_symbol(folder / "dict.en.txt", "madeupword0000", symbol or "madeupword0000")
    with torch.serialization.safe_globals([argparse.Namespace]):
        state = torch.load(folder / "model.pt", weights_only=True)
    state["cfg"]["tokenizer"] = recorded
    torch.save(state, folder / "model.pt")
    notes = convert(folder, tmp_path / "artifact", word_tokenizer=option).notes
    moses, text = Tokenizer(tmp_path / "artifact" / "tokenizer" / "source").moses, 'it\'s "e-mail".'
    assert (moses.tokenize(text) if moses else text) == words
    assert notes[0].startswith("Moses tokenizes prompts as en and detokenizes results as de") == bool(moses)


@pytest.mark.parametrize("language", ["en", "fr", "cs", "zh"])
def test_streamed_pieces_join_to_what_sacremoses_gives(language, tmp_path):
    symbols = ["<s>", "<pad>", "</s>", "<unk>", "dog", "do@@", "gs", "@-@", "@@@", "-@", "&quot;", "&qu@@", "ot;"]
    symbols += ["&apos;", "&apos;s", "l&apos;", ".", ",", "?", "(", ")", "$", "3", "14", "猫"]
    (tmp_path / "codes").write_text("d o\n")
    converted = convert_dictionary(symbols, tmp_path / "codes")
    converted.config["moses"] = {"language": language, "split_dashes": True, "escape": True}
    converted.write(tmp_path)
    tokenizer, rng = Tokenizer(tmp_path), random.Random(0)
    for _ in range(300):
        ids = rng.choices(range(3, len(symbols)), k=rng.randint(0, 14))
        words = "".join(f"{symbols[token]} " for token in ids).replace("@@ ", "").split()
        detokenizer = open_detokenizer(tokenizer, skip_special_tokens=True)
        streamed = "".join(map(detokenizer.add, ids)) + detokenizer.flush()
        assert streamed == sacremoses.MosesDetokenizer(language).detokenize(words), words


def test_the_option_is_refused_for_other_formats(source):
    assert "word_tokenizer" in refusal(source("llama"), word_tokenizer="moses").message

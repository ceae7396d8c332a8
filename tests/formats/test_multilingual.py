"""fairseq's multilingual tasks. A sample's last symbols make way for the tokens that each task adds."""

import argparse
import shutil

import pytest
import torch

from model_formats.text.tokenizer import Tokenizer
from service_core.errors import ServiceError
from tests.convert.helpers import convert, refusal
from tests.formats.nemo_writer import SAMPLES, converted
from tests.formats.test_samples import expected

SAMPLE = SAMPLES / "fairseq_args"
TEXT, WORDS = "the old", expected("fairseq_args/expected.json")[0]["source_ids"][:2]
LINES = (SAMPLE / "dict.en.txt").read_text().splitlines()
# The ids of the tokens that are added, of which there are always three.
A, B, C = range(len(LINES) + 1, len(LINES) + 4)
END, DIRECTION = 2, {"source_lang": "en", "target_lang": "de"}
SHARED = {"task": "translation_multi_simple_epoch", "lang_pairs": "en-de,en-fr,fr-de"}
PAIRS = {"task": "multilingual_translation", "arch": "multilingual_transformer", "lang_pairs": ["en-de", "fr-en"]}
TOKENS = {"encoder_langtok": "src", "decoder_langtok": True}


def multilingual(folder, dictionaries=("dict.en.txt", "dict.de.txt"), **options):
    folder.mkdir()
    shutil.copy(SAMPLE / "bpecodes", folder)
    for name in dictionaries:
        (folder / name).write_text("\n".join(LINES[:-3]))
    (folder / "ML_langs.txt").write_bytes(b"fr\r\nen\r\nde\r\n\r\n")
    with torch.serialization.safe_globals([argparse.Namespace]):
        state = torch.load(SAMPLE / "model.pt", weights_only=True)
    vars(state["args"]).update({"source_lang": None, "target_lang": None} | options)
    if options["task"] == PAIRS["task"]:
        model = state["model"].items()
        state["model"] = {f"models.fr-en.{name}": -tensor for name, tensor in model}
        state["model"] |= {f"models.en-de.{name}": tensor for name, tensor in model}
    torch.save(state, folder / "last_checkpoint.pt")
    return folder


@pytest.mark.parametrize(
    ("options", "source", "start", "forced", "end"),
    [
        (SHARED | TOKENS, [B, *WORDS, END], END, A, END),
        (SHARED | {"encoder_langtok": "tgt", "langs": ["fr", "en", "de"]}, [C, *WORDS, END], END, None, END),
        (SHARED | TOKENS | {"lang_dict": "/data/ML_langs.txt"}, [B, *WORDS, END], END, C, END),
        (SHARED | {"langtoks": {"main": (None, "tgt")}}, [*WORDS, END], END, A, END),
        (SHARED | TOKENS | {"lang_tok_replacing_bos_eos": True}, [*WORDS, B], A, None, END),
        (SHARED | TOKENS | {"lang_pairs": "en-de", "lang_tok_style": "mbart"}, [B, *WORDS, END], END, A, END),
        (PAIRS | TOKENS, [*WORDS, B], A, None, END),
        (PAIRS | {"encoder_langtok": "tgt"}, [*WORDS, A], END, None, END),
        (
            {"task": "translation_from_pretrained_bart", "arch": "mbart_large", "langs": "en,de"},
            [*WORDS, END, A],
            *(B, None, B),
        ),
    ],
)
def test_each_task_frames_a_translation_as_fairseq_does(options, source, start, forced, end, tmp_path):
    folder = multilingual(tmp_path / "model", **options)
    generation = convert(folder, tmp_path, **DIRECTION).generation
    assert (generation.decoder_start_id, generation.forced_first_id, generation.end_ids) == (start, forced, (end,))
    tokenizer = Tokenizer(tmp_path / "tokenizer")
    assert tokenizer.encode(TEXT, True) == source
    assert {A, B, C} <= tokenizer.special_ids
    torch.testing.assert_close(converted(folder, **DIRECTION)[1], converted(SAMPLE)[1], atol=0, rtol=0)


@pytest.mark.slow
def test_m2m_100s_files_are_served(client, tmp_path):
    folder = multilingual(
        tmp_path / "m2m", ["model_dict.128k.txt"], **SHARED | TOKENS, fixed_dictionary="/old/dict.txt"
    )
    (folder / "data_dict.128k.txt").write_text("the 1\n")
    client.build(folder, "m2m", **DIRECTION).wait()
    client.load("m2m")
    try:
        result = client.generate("m2m", TEXT, max_tokens=6)
        by_ids = client.generate("m2m", [B, *WORDS, END], decoder_prefix=[A], max_tokens=5)
    finally:
        client.unload("m2m")
    assert list(result.token_ids) == [A, *by_ids.token_ids]
    assert result.text.strip() == by_ids.text.strip() != ""


@pytest.mark.parametrize(
    ("options", "direction", "message"),
    [
        (SHARED, {}, "Set source_lang to one of en, fr"),
        (SHARED, DIRECTION | {"target_lang": "xx"}, "target_lang is xx; the checkpoint's languages are de, en, fr"),
        (PAIRS, {"source_lang": "fr", "target_lang": "de"}, "no model fr-de, only en-de, fr-en"),
        (SHARED | {"langs": "en,de"}, DIRECTION, "use the dictionary that the model was trained with"),
        ({"task": "translation", **DIRECTION}, {"source_lang": "de"}, "the checkpoint's is en"),
    ],
)
def test_a_direction_that_the_checkpoint_lacks(options, direction, message, tmp_path):
    with pytest.raises(ServiceError, match=message):
        converted(multilingual(tmp_path / "model", **options), **direction)


def test_languages_are_for_fairseq_alone(source):
    assert "target_lang applies to fairseq" in refusal(source("mbart"), target_lang="de_DE").message

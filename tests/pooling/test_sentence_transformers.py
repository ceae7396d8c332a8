"""Folders that sentence-transformers writes, and published ones, give what it gives."""

import json
import os

import numpy as np
import pytest
import torch

from builder_service.sources import wanted_files
from builder_service.verify.pooled import run_trial
from model_formats.text.framing import read_framing
from service_core.errors import ServiceError
from tests.pooling.running import convert, pooled, read
from tests.pooling.test_families import verify
from tests.pooling.tiny import TEXTS, edit_json, tiny, with_modules
from tests.support.tiny_tokenizers import CHAT_TEMPLATE

SENTENCES = [
    "How many people live in Berlin?",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "naïve Größe 東京 Привет 🙂",
    "",
    "The lighthouse keeper retired, and the village argued about the building. " * 60,
]


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers", minversion="6")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "t5", "qwen3"])
def test_modules_prompts_and_length_are_followed(library, family, tmp_path):
    modules = library.sentence_transformer.modules
    source = tiny(family, tmp_path / "bare")
    edit_json(source / "tokenizer_config.json", chat_template=None)
    torch.manual_seed(0)
    modes = ("lasttoken", "weightedmean", "cls", "max", "mean_sqrt_len_tokens", "mean")
    parts = [
        modules.Transformer(str(source), max_seq_length=40, do_lower_case=True),
        modules.Pooling(32, modes, include_prompt=False),
        modules.Dense(192, 24),
        modules.Dropout(),
        modules.LayerNorm(24),
        modules.Dense(24, 16, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    torch.nn.init.normal_(parts[4].norm.bias)
    prompts = {"query": "Translate English: ", "document": "the house "}
    library.SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name="document").save(
        str(tmp_path / "saved")
    )
    peer = library.SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    subject = convert(tmp_path / "saved", tmp_path / "built")
    for options in ({}, {"prompt_name": "query"}, {"prompt": "Hello there "}, {"prompt": ""}):
        np.testing.assert_allclose(pooled(subject, TEXTS[1:], **options), peer.encode(TEXTS[1:], **options), atol=2e-5)
    shorter = peer.encode(TEXTS[1:], truncate_dim=5, normalize_embeddings=True)
    np.testing.assert_allclose(pooled(subject, TEXTS[1:], dimensions=5), shorter, atol=5e-5)
    assert verify(subject, tmp_path / "saved").kind == "compared"


@pytest.mark.slow
def test_a_saved_cross_encoder_keeps_its_activation(library, tmp_path):
    source, pairs = tiny("bert", tmp_path / "bare", labels=1), [(TEXTS[2], text) for text in TEXTS]
    library.CrossEncoder(str(source), activation_fn=torch.nn.Identity()).save(str(tmp_path / "saved"))
    for folder in (source, tmp_path / "saved"):
        scores = pooled(convert(folder, tmp_path / "built"), *zip(*pairs, strict=True), task="rerank")[:, 0]
        np.testing.assert_allclose(scores, library.CrossEncoder(str(folder), device="cpu").predict(pairs), atol=5e-5)


@pytest.mark.slow
def test_an_embedder_that_was_saved_with_its_chat_template_reads_chats(library, client, tmp_path):
    library.SentenceTransformer(str(tiny("llama", tmp_path / "bare"))).save(str(tmp_path / "saved"))
    peer = library.SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    client.load("reads-chats", client.build(tmp_path / "saved", "reads-chats").wait())
    try:
        for options in ({}, {"prompt": "Be brief."}):
            found = client.embed("reads-chats", TEXTS[:4], **options)
            np.testing.assert_allclose(found, peer.encode(TEXTS[:4], **options), atol=5e-5)
    finally:
        client.unload("reads-chats")


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        # Also try intfloat/e5-small-v2, which takes twice as long.
        os.environ.get("ENGINEHOUSE_TEST_EMBEDDER", "sentence-transformers/all-MiniLM-L6-v2"),
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    ],
)
def test_published_weights(library, client, name):
    artifact = client.build(name, "published").wait()
    assert artifact.verification.kind == "compared"
    assert client.load("published", artifact).load_check.startswith("passed")
    try:
        if "rerank" in artifact.tasks:
            truth = library.CrossEncoder(name, device="cpu").predict(
                [(SENTENCES[0], text) for text in SENTENCES[1:3] + SENTENCES[4:]]
            )
            np.testing.assert_allclose(
                client.rerank("published", SENTENCES[0], SENTENCES[1:3] + SENTENCES[4:]), truth, atol=1e-4
            )
        else:
            truth = library.SentenceTransformer(name, device="cpu").encode(SENTENCES)
            np.testing.assert_allclose(client.embed("published", SENTENCES), truth, atol=2e-6)
    finally:
        client.unload("published", adapters="drop")


def test_a_modules_files_are_fetched_only_for_a_folder_that_lists_them():
    model = ["config.json", "model.safetensors"]
    own = ["1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors", "sentence_bert_config.json"]
    others = ["2_Dense/pytorch_model.bin", "onnx/config.json"]
    assert wanted_files([*model, *own, *others]) == model
    assert wanted_files([*model, *own, *others, "modules.json"]) == sorted([*model, *own, "modules.json"])


@pytest.mark.parametrize(
    ("file", "change", "complaint"),
    [
        (
            "modules.json",
            lambda old: [*old, {"path": "3_CNN", "type": "sentence_transformers.models.CNN"}],
            "lists CNN",
        ),
        ("modules.json", lambda old: [old[0], old[1] | {"type": "custom.Pooling"}], "Transformer, custom.Pooling"),
        ("modules.json", lambda old: [old[0], old[1] | {"path": "../1_Pooling"}], "not one like 1_Pooling"),
        ("modules.json", lambda old: {"modules": old}, "no list of modules"),
        ("1_Pooling/config.json", lambda old: {"pooling_mode": "median"}, "pooling_mode is 'median'"),
        ("sentence_bert_config.json", lambda old: {"query_length": 32}, "query_length"),
        (
            "sentence_bert_config.json",
            lambda old: {"do_lower_case": True, "modality_config": {"message": {}}},
            "do_lower_case for texts that are read as chats",
        ),
        ("sentence_bert_config.json", lambda old: {"max_seq_length": "long"}, "max_seq_length"),
        (
            "config_sentence_transformers.json",
            lambda old: {"default_prompt_name": "absent"},
            "no prompt of its default",
        ),
    ],
)
def test_what_is_not_followed_is_refused_by_name(file, change, complaint, tmp_path):
    path = with_modules(tiny("bert", tmp_path / "source")) / file
    path.write_text(json.dumps(change(json.loads(path.read_text()) if path.exists() else None)))
    with pytest.raises(ServiceError, match=complaint):
        convert(tmp_path / "source", tmp_path / "built")


def _role(name):
    return f'{{{{ (messages | selectattr("role", "eq", "{name}") | first).content }}}}'


_PAIR_TEMPLATE = f"<|start|>Query: {_role('query')}\nDocument: {_role('document')}</s>"
# As Qwen's, it leaves out the roles that it does not know.
_USER_TEMPLATE = "{% for each in messages if each.role == 'user' %}<|start|>{{ each.content }}{% endfor %}</s>"


def _reranker(folder, template, saved):
    """`saved` adds the files of a CrossEncoder."""
    edit_json(tiny("qwen3", folder, labels=1) / "tokenizer_config.json", chat_template=template)
    if saved:
        (folder / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Transformer"}]))
        edit_json(folder / "sentence_bert_config.json", modality_config={"text": {}, "message": {"format": "flat"}})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "saved"), [(_PAIR_TEMPLATE, True), (_PAIR_TEMPLATE, False), (CHAT_TEMPLATE, True)], ids=range(3)
)
def test_a_reranker_reads_pairs_through_its_template_and_is_verified_with_them(template, saved, tmp_path):
    source = _reranker(tmp_path / "source", template, saved)
    subject = convert(source, tmp_path / "built")
    assert read_framing(subject.folder / "tokenizer").as_chat
    assert verify(subject, source).kind == "compared"
    trial = run_trial(subject)
    assert all(case.second for case in trial.cases) and len(trial.values.unique()) == len(trial.cases)
    if template == _PAIR_TEMPLATE:
        with pytest.raises(ServiceError, match="only pairs"):
            read(subject, ["a text alone"], task="classify")


@pytest.mark.slow
def test_a_template_that_drops_a_pair_is_refused_where_it_would_be_used(tmp_path):
    with pytest.raises(ServiceError, match="both roles, query and document"):
        convert(_reranker(tmp_path / "saved", _USER_TEMPLATE, True), tmp_path / "built")
    subject = convert(_reranker(tmp_path / "plain", _USER_TEMPLATE, False), tmp_path / "built")
    assert not read_framing(subject.folder / "tokenizer").as_chat

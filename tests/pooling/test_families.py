"""Each family's embeddings and logits are transformers', and verification knows when they are not."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from builder_service.sources.detect import open_source
from builder_service.verify import pooled as verification
from builder_service.verify.reference import Original
from builder_service.verify.text import verify_text
from model_executors.load_check import open_checked
from model_formats.text.framing import read_framing
from runtime_service.api.pooling import TextOptions, pooled_request, rerank_fields
from runtime_service.requests.costs import MAX_CALL_WEIGHT, weight
from service_core.errors import ServiceError
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions
from tests.pooling.running import convert, pooled, read
from tests.pooling.tiny import CONFIGS, TEXTS, edit_json, expected, tiny, with_modules
from tests.support.marks import quick


def verify(subject, source, **options):
    tokenizer = open_source(source, BuildOptions(**options)).text_references.pretrained
    return verification.verify(subject, Original(source, None), tokenizer, None, lambda _: None)


@pytest.mark.parametrize("family", quick(CONFIGS, "bert", "t5", "llama"))
def test_embeddings_are_those_of_transformers(family, tmp_path):
    source = with_modules(tiny(family, tmp_path / "source"), after=())
    subject = convert(source, tmp_path / "built")
    assert subject.limits.max_input_len == 160
    np.testing.assert_allclose(pooled(subject, TEXTS), expected(source, TEXTS), atol=2e-5)


@pytest.mark.parametrize("family", quick([name for name in CONFIGS if name != "t5"], "bert", "roberta", "qwen3"))
def test_logits_of_texts_and_pairs_are_those_of_transformers(family, tmp_path):
    source = tiny(family, tmp_path / "source", labels=3)
    subject = convert(source, tmp_path / "built")
    np.testing.assert_allclose(pooled(subject, TEXTS), expected(source, TEXTS), atol=1e-4)
    np.testing.assert_allclose(pooled(subject, TEXTS, TEXTS[::-1]), expected(source, TEXTS, TEXTS[::-1]), atol=1e-4)


def test_a_reward_model_reads_its_last_token_that_is_no_padding(tmp_path):
    source = tiny("llama", tmp_path / "source", labels=1, pad_token_id=2)
    edit_json(source / "tokenizer_config.json", pad_token="</s>")
    texts = ["Hello there</s>", "the</s> fox</s></s>", "Hello"]
    np.testing.assert_allclose(pooled(convert(source, tmp_path / "built"), texts), expected(source, texts), atol=1e-4)


def test_the_names_of_the_first_bert_releases_are_read(tmp_path):
    source = tiny("bert", tmp_path / "source")
    truth, file = expected(source, TEXTS), source / "model.safetensors"
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    renamed = {
        "bert." + next((name.replace(new, own) for new, own in old.items() if new in name), name): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(renamed, file)
    np.testing.assert_allclose(pooled(convert(source, tmp_path / "built"), TEXTS), truth, atol=2e-5)


@pytest.mark.parametrize("labels", [0, 2])
def test_an_artifact_keeps_what_a_refit_needs(labels, tmp_path):
    source, built = tiny("bert", tmp_path / "source", labels), tmp_path / "built"
    first = convert(source if labels else with_modules(source, "cls", prompts={"query": "a"}), built)
    again = shutil.copytree(
        built / "tokenizer", shutil.copytree(built / "source", tmp_path / "again"), dirs_exist_ok=True
    )
    shutil.copy(source / "model.safetensors", again)
    second = convert(again, tmp_path / "rebuilt")
    assert (second.spec, read_framing(second.folder / "tokenizer")) == (first.spec, read_framing(built / "tokenizer"))


def test_a_generator_embeds_when_asked_and_an_embedder_can_still_generate(source, tmp_path):
    for family, mode in (("llama", "lasttoken"), ("t5", "mean")):
        assert open_source(source(family), BuildOptions()).decoder.spec.pooler is None
        found = pooled(convert(source(family), tmp_path / family, task="embed"), TEXTS[:3])
        np.testing.assert_allclose(found, expected(source(family), TEXTS[:3], mode=mode), atol=1e-4)
    embedder = with_modules(tiny("qwen3", tmp_path / "embedder", tie_word_embeddings=True))
    assert convert(embedder, tmp_path / "embeds").spec.decoder.pooler.task == "embed"
    assert not (tmp_path / "embeds/checkpoint/config.json").exists(), "release 0.1 would generate from it"
    assert convert(embedder, tmp_path / "generates", task="generate").spec.decoder.pooler is None
    # Qwen3-Embedding names the class that generates, and was saved from the bare model.
    edit_json(embedder / "config.json", architectures=["Qwen3ForCausalLM"])
    assert open_source(embedder, BuildOptions()).decoder.spec.pooler.task == "embed"


@pytest.mark.parametrize(
    ("family", "config"), [("llama", {"tie_word_embeddings": tie}) for tie in (True, False)] + [("t5", {})]
)
def test_a_folder_with_a_language_head_generates_as_in_the_first_release(family, config, source, tmp_path):
    def files(subject):
        return {path.relative_to(subject.folder): path.read_bytes() for path in subject.folder.glob("*/*.*")}

    both = with_modules(shutil.copytree(plain := source(family, **config), tmp_path / "both"), after=())
    assert files(convert(both, tmp_path / "generates")) == files(convert(plain, tmp_path / "plain"))
    assert any("task=embed" in note for note in open_source(both, BuildOptions()).notes)
    assert open_source(both, BuildOptions(task="embed")).decoder.spec.pooler.modes == ("mean",)


@pytest.mark.parametrize(
    ("family", "labels", "dtype"),
    [
        ("bert", 1, "float32"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("bert", 0, "bfloat16"),
                ("t5", 0, "float16"),
                ("llama", 1, "bfloat16"),
                ("mistral", 0, "float32"),
            ]
        ),
    ],
)
def test_verification_and_the_load_check_notice_other_weights(family, labels, dtype, tmp_path):
    source = tiny(family, tmp_path / "source", labels)
    subject = convert(source if labels else with_modules(source), tmp_path / "built", dtype=dtype)
    passed = verify(subject, source)
    assert (passed.kind, passed.positions >= 18) == ("compared", True)
    executor, outcome = open_checked("native", subject.folder, subject.limits, LoadOptions(), passed.sample)
    executor.close()
    assert outcome.startswith("passed")

    file = subject.folder / "checkpoint/rank0.safetensors"
    save_file(
        {name: -t if "o_proj.w" in name or "down_proj.w" in name else t.clone() for name, t in load_file(file).items()},
        file,
    )
    with pytest.raises(ServiceError, match="does not match the source model"):
        verify(subject, source)
    with pytest.raises(ServiceError, match="does not compute what was verified"):
        open_checked("native", subject.folder, subject.limits, LoadOptions(), passed.sample)


@pytest.mark.parametrize(
    ("config", "options", "complaint"),
    [
        ({}, {"task": "generate"}, "task=generate does not suit this model, which can only embed"),
        ({}, {"task": "rerank"}, "task=rerank does not suit"),
        ({}, {"max_virtual_tokens": 4, "max_beam_width": 2}, "max_beam_width does not apply.*max_virtual_tokens"),
        ({}, {"kv_cache_quantization": "fp8"}, "kv_cache_quantization does not apply"),
        ({}, {"max_input_len": 201}, "more than the model's 200 positions"),
        ({}, {"implementation": "transformers"}, "needs implementation=tuned"),
        ({"position_embedding_type": "relative_key"}, {}, "position_embedding_type"),
        ({"is_decoder": True}, {}, "is_decoder"),
        ({"auto_map": {"AutoModel": "modeling.BothWays"}}, {}, "auto_map gives AutoModel code of its own"),
        ({"use_bidirectional_attention": True}, {}, "use_bidirectional_attention"),
        ({"architectures": ["BertForTokenClassification"]}, {}, "head of BertForTokenClassification"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name(config, options, complaint, tmp_path):
    source = tiny("bert", tmp_path / "source")
    edit_json(source / "config.json", **config)
    with pytest.raises(ServiceError, match=f"(?s){complaint}"):
        convert(source, tmp_path / "built", **options)


@pytest.mark.parametrize(("family", "token", "warns"), [("xlm-roberta", "[unused]", 1), ("bert", "[PAD]", 0)])
def test_a_typed_padding_token_is_warned_of_where_transformers_gives_it_no_position(family, token, warns, tmp_path):
    subject = convert(tiny(family, tmp_path / "source"), tmp_path / "built")
    assert read(subject, ["a b", "b"])[2] == ()
    warnings = read(subject, ["a b", f"a {token} b"])[2]
    assert [each.partition(",")[0] for each in warnings] == ["1 of 2 texts hold the padding token"] * warns


def test_a_long_query_with_many_documents_does_not_fill_the_queue():
    fields = rerank_fields("a" * 2**20, ["b"] * 2048)
    assert weight(pooled_request("model", TextOptions(), fields)) < MAX_CALL_WEIGHT // 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "ends"),
    [
        # E5-Mistral's, whose tokenizer.json adds only the first token.
        ({"tokenizer_class": "LlamaTokenizer", "add_eos_token": True}, ((1,), (2,))),
        ({"auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}, "add_eos_token": True}, ((1,), (2,))),
        # No version of the generic class reads it.
        ({"add_eos_token": True}, ((1,), ())),
    ],
)
def test_the_tokens_around_a_text_are_those_that_its_class_added_in_training(settings, ends, tmp_path):
    source = with_modules(tiny("mistral", tmp_path / "source"), "lasttoken")
    edit_json(source / "tokenizer_config.json", **settings)
    subject = convert(source, tmp_path / "built")
    assert read_framing(subject.folder / "tokenizer").single == ends
    assert verify_text(subject.folder, open_source(source, BuildOptions()).text_references)
    assert verify(subject, source).kind == "compared"


def test_a_generic_tokenizer_of_transformers_4_gives_token_types(tmp_path):
    file = tiny("bert", tmp_path / "source", labels=1) / "tokenizer_config.json"
    truth, settings = expected(file.parent, TEXTS[:3], TEXTS[1:4]), json.loads(file.read_text())
    del settings["model_input_names"]
    file.write_text(json.dumps(settings))
    found = pooled(convert(file.parent, tmp_path / "built"), TEXTS[:3], TEXTS[1:4])
    np.testing.assert_allclose(found, truth, atol=1e-4)

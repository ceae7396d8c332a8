"""Generation defaults, limits, and random models."""

import json

import msgspec
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from builder_service.convert import plan_conversion
from builder_service.planning.outline import NO_END_TOKEN
from builder_service.sources.hf import generation
from builder_service.sources.random import SHAPES
from model_formats.checkpoint.spec_file import read_spec
from model_formats.checkpoint.writer import stack_bytes
from model_formats.generation_defaults import GenerationDefaults
from model_formats.spec.weight_formats import Fp8, Mxfp4
from service_core.options.build import BuildOptions
from tests.convert.helpers import convert, copy_of, edit_json, run_native
from tests.support.marks import quick
from tests.support.tiny_models import reference_model


@pytest.fixture
def with_generation(source, tmp_path):
    def with_generation(settings, **options):
        folder = copy_of(source("llama"), tmp_path / "model")
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return convert(folder, tmp_path / "artifact", **options)

    return with_generation


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        ({"do_sample": True, "temperature": 0.6}, {"sample": True, "temperature": 0.6, "top_k": 50}),
        ({"do_sample": True, "top_k": 0, "top_p": 0.9}, {"sample": True, "top_p": 0.9}),
        ({"do_sample": True, "temperature": 0}, {}),
        ({"top_k": 7}, {"top_k": 7}),
        ({"cache_implementation": "hybrid", "_from_model_config": True, "guidance_scale": 1.0, "constraints": []}, {}),
        ({"eos_token_id": [3, 2, 3, 99999], "pad_token_id": -1}, {"end_ids": (3, 2), "pad_id": None}),
        ({"max_length": 20, "min_length": 0}, {}),
        ({"max_length": 142, "min_new_tokens": 3}, {"max_length": 142, "min_tokens": 3}),
        ({"num_beams": 4, "early_stopping": True}, {"beam_width": 4, "early_stopping": "first"}),
        (
            {"early_stopping": "never", "bad_words_ids": [[5, 6]]},
            {"early_stopping": "never", "bad_sequences": ((5, 6),)},
        ),
    ],
)
def test_generation_defaults(settings, expected, with_generation, tmp_path):
    assert with_generation(settings).notes == ()
    written = msgspec.json.decode((tmp_path / "artifact" / "generation.json").read_bytes(), type=GenerationDefaults)
    assert written == GenerationDefaults(**{"end_ids": (2,), "pad_id": 0} | expected)


def test_a_setting_that_is_not_applied_is_reported(with_generation):
    notes = with_generation({"typical_p": 0.5, "num_beam_groups": 1, "num_beams": 4}, max_beam_width=2).notes
    assert len(notes) == 2
    assert "typical_p=0.5" in notes[0]
    assert "4 beams becomes 2" in notes[1]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"num_beams": 3, "do_sample": True}, "do_sample=True is not applied to its 3 beams"),
        ({"forced_eos_token_id": [9, 2]}, "forced_eos_token_id=[9, 2]"),
        ({"guidance_scale": 0}, "guidance_scale=0"),
        ({"remove_invalid_values": True}, "remove_invalid_values=True"),
        ({"cache_implementation": "quantized"}, "cache_implementation='quantized'"),
        ({"presence_penalty": 1.5}, "presence_penalty=1.5"),
    ],
)
def test_each_kind_of_unapplied_setting_is_named(settings, named, with_generation):
    (note,) = with_generation(settings).notes
    assert named in note


def test_every_setting_of_transformers_is_known():
    settings = transformers.GenerationConfig().to_dict().keys() - generation._APPLIED - generation._NOT_APPLIED.keys()
    assert [name for name in settings if not generation._WITHOUT_EFFECT.fullmatch(name)] == []


def test_a_models_top_k_and_forced_last_token_give_the_tokens_of_transformers(client, source, tmp_path):
    folder, prompt = copy_of(source("llama"), tmp_path / "model"), [1, 40, 77]
    edit_json(folder / "generation_config.json", forced_eos_token_id=9, top_k=1, do_sample=False)
    client.build(folder, "forcing", dtype="float32", verify=False, max_beam_width=3).wait()
    model = reference_model(source("llama"))
    client.load("forcing")
    try:
        for ours, theirs in [
            ({}, {}),
            ({"temperature": 5.0}, {"do_sample": True, "temperature": 5.0, "top_k": 1}),
            ({"beam_width": 3}, {"num_beams": 3}),
        ]:
            expected = model.generate(torch.tensor([prompt]), max_new_tokens=5, forced_eos_token_id=9, **theirs)
            result = client.generate("forcing", prompt, max_tokens=5, **ours)
            assert (result.token_ids, result.finish_reason) == (expected[0, 3:].tolist(), "length")
        assert client.generate("forcing", prompt, max_tokens=5, ignore_eos=True).token_ids[-1] != 9
    finally:
        client.unload("forcing")


def test_an_older_model_has_its_generation_settings_in_its_config(source, tmp_path):
    folder = copy_of(source("bart"), tmp_path / "model")
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", num_beams=4, no_repeat_ngram_size=3, forced_bos_token_id=1, forced_eos_token_id=2)
    conversion = plan_conversion(folder, BuildOptions())
    forced = {"decoder_start_id": 2, "forced_first_id": 1, "forced_last_id": 2}
    assert conversion.generation == GenerationDefaults(
        end_ids=(2,), pad_id=0, beam_width=4, no_repeat_ngram_size=3, **forced
    )
    assert conversion.limits.max_beam_width == 4


def test_token_ids_that_a_config_leaves_out_are_those_of_its_class(source, tmp_path):
    folder = copy_of(source("bart"), tmp_path / "bart")
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", "eos_token_id", "decoder_start_token_id", "forced_eos_token_id")
    found = plan_conversion(folder, BuildOptions()).generation
    assert (found.end_ids, found.decoder_start_id, found.forced_last_id) == ((2,), 2, 2)

    folder = copy_of(source("blip2"), tmp_path / "blip2")
    (folder / "generation_config.json").unlink()
    text = json.loads((folder / "config.json").read_text())["text_config"]
    text.pop("eos_token_id", None)  # transformers 4 leaves it out itself
    edit_json(folder / "config.json", "eos_token_id", text_config=text)
    assert plan_conversion(folder, BuildOptions()).generation.end_ids == (1,)


def test_a_model_without_an_end_token_is_pointed_out(source):
    assert plan_conversion(source("llama", eos_token_id=None), BuildOptions()).notes == (NO_END_TOKEN,)


@pytest.mark.parametrize(
    ("family", "options", "input_output_sequence"),
    [
        ("llama", {}, (511, 511, 512)),
        ("llama", {"max_input_len": 100, "max_output_len": 28}, (100, 28, 128)),
        ("llama", {"max_input_len": 400, "max_output_len": 400}, (400, 400, 512)),
        ("llama", {"max_input_len": 64, "max_seq_len": 64}, (63, 63, 64)),
        ("bloom", {"max_input_len": 5000, "max_output_len": 1000}, (5000, 1000, 6000)),
        ("bart", {}, (512, 511, 512)),
        ("t5", {}, (2048, 2047, 2048)),
        ("t5", {"max_input_len": 9000, "max_output_len": 3000}, (9000, 3000, 3001)),
    ],
)
def test_lengths(family, options, input_output_sequence, source):
    limits = plan_conversion(source(family), BuildOptions(**options)).limits
    assert (limits.max_input_len, limits.max_output_len, limits.max_seq_len) == input_output_sequence


def test_lora_targets_default_to_all_that_the_model_has(source):
    limits = plan_conversion(source("gpt2"), BuildOptions(max_lora_rank=8)).limits
    assert limits.lora_targets == ("attn_q", "attn_k", "attn_v", "attn_dense", "mlp_h_to_4h", "mlp_4h_to_h")


def test_progress_rises_to_the_size_of_the_weights(source, tmp_path):
    seen = []
    plan_conversion(source("t5"), BuildOptions(tp=2)).write(tmp_path, lambda *pair: seen.append(pair))
    assert len(seen) > 10
    assert seen == sorted(seen)
    assert seen[-1][0] == seen[-1][1] == pytest.approx(sum(p.stat().st_size for p in tmp_path.rglob("rank*")), rel=0.03)


@pytest.mark.parametrize("shape", quick(SHAPES, "tiny-llama", "tiny-t5", "smollm2-135m"))
def test_a_random_model_has_a_config_and_a_whole_tokenizer(shape, tmp_path):
    conversion = convert(f"random:{shape}", tmp_path, quantization="fp8", kv_cache_quantization="fp8")
    spec = read_spec(tmp_path / "checkpoint")
    assert spec == conversion.spec
    assert spec.decoder.random_weights
    assert spec.decoder.fp8_cache and spec.decoder.weight_formats == {Mxfp4() if "oss" in shape else Fp8()} | {Fp8()}
    assert not list(tmp_path.rglob("rank*"))
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer" / "tokenizer.json"))
    assert tokenizer.get_vocab_size() == spec.decoder.vocab_size
    assert tokenizer.decode(tokenizer.encode("naïve 🙂").ids) == "naïve 🙂"


def test_the_8b_shape_has_the_parameters_of_llama_3_1():
    assert stack_bytes(plan_conversion("random:llama-3.1-8b", BuildOptions()).spec.decoder) == 2 * 8_030_261_248


def test_a_random_model_runs(tmp_path):
    tokens, logits = run_native(tmp_path, convert("random:tiny-llama", tmp_path).limits, [1, 5, 6], 4)
    assert tokens == logits[2:].argmax(-1).tolist()

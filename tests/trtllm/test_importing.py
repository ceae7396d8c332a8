"""Checkpoints and engines that were made elsewhere, and models that only upstream's converter knows."""

import json
import shutil
import tarfile

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import enginehouse
from builder_service.convert import plan_conversion
from service_core.errors import ServiceError
from service_core.options.build import BuildOptions
from tests.native.oracle import Oracle
from tests.support.tiny_models import reference_model
from tests.trtllm.double import double_only

PROMPT = list(range(10, 30))
OLD_NAMES = {
    "transformer.layers.": "{}_layers.",
    "transformer.ln_embed.": "embedding.embedding_layernorm.",
    "transformer.ln_f.": "final_layernorm.",
    "transformer.": "embedding.",
}


def converted(source, folder, **options):
    plan_conversion(source, BuildOptions(**options)).write(folder)
    return folder / "checkpoint"


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def old_name(name, stack):
    prefix = next((prefix for prefix in OLD_NAMES if name.startswith(prefix)), None)
    return OLD_NAMES[prefix].format(stack) + name.removeprefix(prefix) if prefix else name


@pytest.mark.parametrize("family", ["t5", "mbart"])
def test_a_sharded_pair_with_the_old_names_gives_what_its_source_gives(source, tmp_path, family):
    foreign = converted(source(family), tmp_path / "foreign", tp=2)
    for file in foreign.glob("*/*.safetensors"):
        save_file({old_name(name, file.parent.name): each.clone() for name, each in load_file(file).items()}, file)
    converted(foreign, tmp_path / "imported", tokenizer=str(source(family)))
    converted(source(family), tmp_path / "direct")
    shutil.rmtree(tmp_path / "direct/source")
    assert contents(tmp_path / "imported") == contents(tmp_path / "direct")


def test_windows_that_upstream_leaves_out_come_from_the_original_config(source, tmp_path):
    foreign = converted(source("gemma2"), tmp_path / "foreign")
    edit_config(foreign, lambda config: config.pop("runtime_defaults"))
    conversion = plan_conversion(foreign, BuildOptions(tokenizer=str(source("gemma2"))))
    assert [layer.mixer.window for layer in conversion.spec.decoder.layers] == [8, None]


def test_a_qnemo_archive_brings_its_tokenizer(source, tmp_path):
    foreign = converted(source("llama"), tmp_path / "foreign")
    with tarfile.open(tmp_path / "model.qnemo", "w") as archive:
        archive.add(foreign, ".")
        archive.add(tmp_path / "foreign/tokenizer", "./tokenizer")
    assert contents(converted(tmp_path / "model.qnemo", tmp_path / "imported")) == contents(foreign)
    assert json.loads((tmp_path / "imported/generation.json").read_text())["end_ids"] == [2]


def test_a_stray_tensor_and_a_missing_tokenizer_are_named(source, tmp_path):
    foreign = converted(source("llama"), tmp_path / "foreign")
    with pytest.raises(ServiceError, match="option tokenizer"):
        plan_conversion(foreign, BuildOptions())
    tensors = {name: each.clone() for name, each in load_file(foreign / "rank0.safetensors").items()}
    save_file(
        tensors | {"rotary_inv_freq": torch.ones(8), "medusa.weight": torch.ones(8)}, foreign / "rank0.safetensors"
    )
    with pytest.raises(ServiceError, match=r"would be lost: \S*medusa.weight$"):
        plan_conversion(foreign, BuildOptions(tokenizer=str(source("llama"))))


@pytest.mark.slow
@pytest.mark.oldest
def test_an_engine_is_imported_and_only_trtllm_serves_it(engine_client, source, plain):
    options = {"tokenizer": source("llama"), "max_output_len": 20}
    artifact = engine_client.build(plain.folder / "engine", "imported", **options).wait()
    assert (artifact.verification.kind, artifact.source.format) == ("smoke", "trtllm")
    assert (artifact.limits.max_batch_size, artifact.limits.max_seq_len, artifact.limits.max_output_len) == (2, 64, 20)
    with pytest.raises(enginehouse.Error, match="Only this artifact's engine"):
        engine_client.load("imported", backend="native")
    engine_client.load("imported")
    result = engine_client.generate("imported", PROMPT, max_tokens=5)
    engine_client.unload("imported")
    assert result.token_ids == Oracle(reference_model(source("llama"))).tokens(PROMPT, 5)


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        ({"version": "0.17.0"}, {}, r"0\.17\.0.*1\.2\."),
        ({"kv_cache_type": "CONTINUOUS"}, {"max_batch_size": 3}, r"(?s)not paged.*max_batch_size is 2, not 3"),
        ({}, {"quantization": "int8", "tokens_per_block": 16}, r"(?s)quantization cannot.*tokens_per_block cannot"),
        ({}, {"dtype": "float16"}, "has dtype=float32"),
        ({}, {"backend": "native"}, "the source is an engine"),
    ],
)
@pytest.mark.slow
@pytest.mark.oldest
def test_refused_imports(engine_client, source, plain, tmp_path, edit, options, message):
    engine = shutil.copytree(plain.folder / "engine", tmp_path / "engine")
    edit_config(engine, lambda config: (config if "version" in edit else config["build_config"]).update(edit))
    with pytest.raises(enginehouse.Error, match=message):
        engine_client.build(engine, "refused", tokenizer=source("llama"), **options).wait()


@double_only
@pytest.mark.slow
@pytest.mark.oldest
def test_a_checkpoint_that_native_cannot_read_is_compiled_as_it_is(engine_client, source, tmp_path):
    foreign = converted(source("llama"), tmp_path / "foreign")
    edit_config(foreign, lambda config: config["quantization"].update(quant_algo="W4A16_AWQ", group_size=64))
    engine_client.build(foreign, "awq", tokenizer=source("llama"), max_batch_size=3, verify=False).wait()
    engine_client.pull("awq", tmp_path / "pulled")
    engine = json.loads((tmp_path / "pulled/engine/config.json").read_text())
    assert engine["pretrained_config"]["quantization"]["quant_algo"] == "W4A16_AWQ"
    assert engine["build_config"]["max_batch_size"] == 3
    assert {file.name for file in (tmp_path / "pulled/checkpoint").iterdir()} == {"config.json", "spec.json"}


def foreign_model(kind, folder, tokenizer):
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=2, max_position_embeddings=64, **sizes)
    config.bos_token_id, config.eos_token_id, config.pad_token_id, config.initializer_range = 1, 2, 0, 0.2
    config.auto_map = {"AutoConfig": "absent.Config"}
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for file in tokenizer.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


@pytest.mark.slow
def test_a_family_that_only_upstream_can_compile_is_still_an_engine_where_it_can_be(engine_client, source):
    def backend(**options):
        return engine_client.build(source("granite"), "granite", dtype="float32", **options).wait().verification.backend

    assert (backend(), backend(backend="native"), backend(quantization="int8")) == ("trtllm", "native", "native")


@pytest.mark.slow
def test_another_architecture_goes_through_upstreams_converter(engine_client, source, tmp_path):
    folder = foreign_model("phi", tmp_path / "not-llava", source("llama"))
    artifact = engine_client.build(folder, "phi", dtype="float32").wait()
    assert (artifact.verification.kind, artifact.verification.backend) == ("compared", "trtllm")
    engine_client.load("phi")
    result = engine_client.generate("phi", PROMPT, max_tokens=5)
    engine_client.unload("phi")
    assert result.token_ids == Oracle(reference_model(folder)).tokens(PROMPT, 5)

    with pytest.raises(enginehouse.Error, match="has no tuned implementation"):
        engine_client.build(folder, "phi", backend="native", implementation="tuned").wait()
    olmo = foreign_model("olmo", tmp_path / "olmo", source("llama"))
    with pytest.raises(enginehouse.Error, match="OlmoForCausalLM is not supported"):
        engine_client.build(olmo, "olmo", backend="trtllm").wait()
    if not transformers.__version__.startswith("4."):
        assert artifact.implementation == "tuned"
        assert engine_client.build(olmo, "olmo", verify=False).wait().implementation == "transformers"

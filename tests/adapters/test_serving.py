"""Through gRPC, in float32, every kind of adapter computes what PEFT does."""

import random

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file

import enginehouse
from model_executors.probes import complete
from model_executors.protocol import Decoding, Request, Rows, TensorFile
from model_formats.adapters.tables import PromptTable, write_table
from tests.adapters.peft_files import random_peft
from tests.adapters.peft_models import (
    ENABLED,
    GREEDY,
    assert_matches,
    logits_of,
    make_lora,
    make_table,
    servable_modules,
)
from tests.pooling.running import convert, opened
from tests.pooling.test_adapters import stored
from tests.support.marks import quick
from tests.support.tiny_models import DECODERS, ENCODER_DECODERS, reference_model

# For each family: a module of the attention, one of the MLP, and a selection of its own.
MODULES = {
    "llama": ("v_proj", "down_proj", ["k_proj", "up_proj"]),
    "gpt2": ("c_attn", "c_fc", ["attn.c_proj"]),
    "t5": ("v", "wo", r".*EncDecAttention\.[kv]"),
}


def lora_variants(family):
    attention, mlp, own = MODULES[family]
    return {
        "all": {"r": 16},
        "pickled": {"safetensors": False, "r": 1},
        "rslora": {"use_rslora": True, "lora_alpha": 3},
        "patterns": {"rank_pattern": {attention: 7}, "alpha_pattern": {mlp: 11, rf"1\..*\.{attention}": 2}},
        "one-layer": {"target_modules": [attention, mlp], "layers_to_transform": [1]},
        "dora": {"use_dora": True},
        "selection": {"target_modules": own},
    }


def prompts():
    generator = random.Random(0)
    while True:
        yield [generator.randrange(3, 300) for _ in range(generator.randrange(1, 40))]


def check_in_one_batch(client, name, cases):
    """`cases` pairs each request's options with its reference."""
    requests = [{"prompt": prompt, **options} for prompt, (options, _) in zip(prompts(), cases, strict=False)]
    results = client.generate_many(name, requests, **GREEDY)
    for request, result, (_, model) in zip(requests, results, cases, strict=True):
        assert_matches(result, model, request["prompt"])


def with_lora(table_model, lora_folder):
    """PEFT cannot stack the two kinds, but it can put a table before a model with merged weights."""
    peft.PeftModel.from_pretrained(table_model.base_model, lora_folder).merge_and_unload()
    return table_model


@pytest.mark.parametrize("family", quick(MODULES, "llama"))
def test_every_variant_equals_peft_in_one_batch(client, serve, tmp_path, family):
    served = serve(family, **ENABLED)
    cases = [({}, reference_model(served.folder))]
    for seed, (name, settings) in enumerate(lora_variants(family).items()):
        cases.append(({"lora": name}, make_lora(served.folder, tmp_path / name, seed, **settings)))
        client.put_lora(served.name, name, tmp_path / name)
    tables = {
        "tuned": make_table(served.folder, tmp_path / "tuned", 5),
        "p-tuned": make_table(
            served.folder, tmp_path / "p-tuned", 19, 1, peft.PromptEncoderConfig, encoder_hidden_size=8
        ),
    }
    for name, model in tables.items():
        client.put_prompt_table(served.name, name, tmp_path / name)
        cases.append(({"prompt_table": name}, model))
    rows = load_file(tmp_path / "tuned" / "adapter_model.safetensors")["prompt_embeddings"][:5]
    cases.append(({"prompt_embeddings": rows}, tables["tuned"]))
    both = with_lora(make_table(served.folder, tmp_path / "tuned", 5), tmp_path / "dora")
    cases.append(({"prompt_table": "tuned", "lora": "dora"}, both))

    # Loaded adapters start at once, so the second round shares its steps.
    check_in_one_batch(client, served.name, cases)
    check_in_one_batch(client, served.name, cases[::-1] * 2)


def test_adapters_tables_and_neither_share_their_steps(source, tmp_path):
    subject = convert(source("llama"), tmp_path / "built", dtype="float32", **ENABLED)
    loras = [stored(random_peft(source("llama"), tmp_path / str(seed), seed), subject) for seed in range(2)]
    save_file({"rows": np.ones((3, 64), np.float32)}, table := tmp_path / "table")
    cases = [{}, *({"lora": lora} for lora in loras), {"prompt_table": Rows(TensorFile("table", str(table)), 3)}]
    requests = [Request(id=n, prompt=[5, 6, 7], decoding=Decoding(max_tokens=6), **own) for n, own in enumerate(cases)]
    with opened(subject) as executor:
        complete(executor, requests)
        steps = executor.stats().steps
        complete(executor, requests)
        assert executor.stats().steps - steps == 6


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted((DECODERS | ENCODER_DECODERS).keys() - MODULES.keys()))
def test_other_families_equal_peft(client, serve, tmp_path, family):
    served = serve(family, **ENABLED)
    lora = make_lora(
        served.folder, tmp_path / "lora", target_modules=servable_modules(family), use_dora=True, lora_alpha=2
    )
    table = make_table(served.folder, tmp_path / "table", 7)
    client.put_lora(served.name, "lora", tmp_path / "lora")
    client.put_prompt_table(served.name, "table", tmp_path / "table")
    check_in_one_batch(client, served.name, [({"lora": "lora"}, lora), ({"prompt_table": "table"}, table)])


def test_a_table_may_be_an_array_or_a_file_of_arrays(client, serve, tmp_path):
    served = serve("llama", **ENABLED)
    model = make_table(served.folder, tmp_path / "peft", 3)
    rows = load_file(tmp_path / "peft" / "adapter_model.safetensors")["prompt_embeddings"]
    np.save(tmp_path / "one.npy", rows[None])
    np.save(tmp_path / "several.npy", np.stack([np.ones((8, 64)), np.pad(rows, [(0, 5), (0, 0)])]))
    save_file({"table": rows}, tmp_path / "plain.safetensors")
    sources = [(rows, None), (tmp_path / "one.npy", None), (tmp_path / "several.npy", 1)]
    sources += [(tmp_path / "plain.safetensors", None), (tmp_path / "peft", None)]
    puts = [client.put_prompt_table(served.name, "any-form", source, task=task) for source, task in sources]
    assert {(put.digest, put.version, put.virtual_tokens) for put in puts} == {(puts[0].digest, 1, 3)}
    check_in_one_batch(client, served.name, [({"prompt_table": "any-form"}, model)])


def test_rows_trained_without_positions_get_none(client, serve, tmp_path):
    served = serve("gpt2", **ENABLED)
    torch.manual_seed(0)
    model, rows, prompt = reference_model(served.folder), torch.randn(4, 64), [5, 6, 7]
    write_table(tmp_path / "table", PromptTable(rows.numpy(), positioned=False))
    client.put_prompt_table(served.name, "unpositioned", tmp_path / "table")
    model.transformer.wpe.weight.data[:4] = 0
    inputs = torch.cat([rows, model.transformer.wte.weight[prompt]])
    result = client.generate(served.name, prompt, prompt_table="unpositioned", **GREEDY)
    expected = model(inputs_embeds=inputs[None]).logits[0, -1]
    torch.testing.assert_close(torch.tensor(result.generation_logits[0]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_adapters_hold_under_sharding_preemption_and_beams(client, serve, tmp_path, family):
    load = {"kv_cache_tokens": 256, "max_num_tokens": 48, "lora_slots": 2, "overlap": True}
    served = serve(family, load=load, tp=2, pp=2, max_beam_width=2, **ENABLED)
    cases = [({"prompt_table": "table"}, make_table(served.folder, tmp_path / "table", 5))]
    client.put_prompt_table(served.name, "table", tmp_path / "table")
    for seed in range(3):
        model = make_lora(served.folder, tmp_path / str(seed), seed, use_dora=True)
        client.put_lora(served.name, str(seed), tmp_path / str(seed))
        cases.append(({"lora": str(seed)}, model))
    check_in_one_batch(client, served.name, [(options | {"max_tokens": 50}, one) for options, one in cases * 3])
    assert client.get_model(served.name).stats.preemptions

    expected = model.generate(input_ids=torch.tensor([[5, 6, 7]]), num_beams=2, min_new_tokens=8, max_new_tokens=8)
    result = client.generate(served.name, [5, 6, 7], lora="2", beam_width=2, min_tokens=8, max_tokens=8)
    assert result.token_ids == expected[0, -8:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_an_adapter_on_quantized_weights_stays_close_to_peft(client, serve, tmp_path, quantization):
    served, prompt = serve("llama", quantization=quantization, **ENABLED), [5, 6, 7, 8]
    model = make_lora(served.folder, tmp_path, use_dora=True)
    client.put_lora(served.name, "dora", tmp_path)
    result = client.generate(served.name, prompt, lora="dora", **GREEDY)
    adapted, base = (logits_of(one, prompt, result.token_ids) for one in (model, reference_model(served.folder)))
    assert torch.dist(torch.tensor(result.generation_logits), adapted) < torch.dist(base, adapted) / 3


@pytest.mark.slow
def test_dora_on_packed_weights_is_refused(client, serve, tmp_path):
    served = serve("llama", quantization="int8-dynamic", **ENABLED)
    make_lora(served.folder, tmp_path, use_dora=True)
    with pytest.raises(enginehouse.Error, match="packed codes"):
        client.put_lora(served.name, "dora", tmp_path)

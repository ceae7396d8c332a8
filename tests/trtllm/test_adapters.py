import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from model_executors.protocol import Rows, TensorFile
from model_executors.trtllm.lora import pack_lora
from model_formats.adapters import peft
from model_formats.adapters.lora import LoraModule, read_lora, write_lora
from model_formats.adapters.modules import ModuleKey
from model_formats.adapters.peft_paths import place
from model_formats.adapters.tables import PromptTable, read_rows, write_table
from model_formats.spec.stack import ModelSpec
from model_formats.trtllm.config import from_config
from service_core.digests import digest_file
from tests.adapters.peft_files import write_peft
from tests.native.oracle import Oracle
from tests.support.tiny_models import reference_model
from tests.trtllm.double import TOLERANCE, double_only
from tests.trtllm.engines import build, library, request

GOLDEN = json.loads((Path(__file__).parents[1] / "data/trtllm/smollm2-135m-instruct_lora_float16.json").read_text())


def test_packed_rows_equal_upstreams(tmp_path):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = {"architecture": "LlamaForCausalLM", "dtype": "float16", "vocab_size": 8, "num_hidden_layers": 30}
    shapes = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)]
    tensors, rank = {}, torch.arange(4)
    for layer in range(30):
        for index, (name, (outputs, inputs)) in enumerate(zip(GOLDEN["adapter"]["module_order"], shapes, strict=True)):
            path = f"model.layers.{layer}.{'self_attn' if index < 4 else 'mlp'}.{name}"
            a = (7 * rank[:, None] + 3 * torch.arange(inputs) + 5 * layer + 11 * index) % 61 - 30
            b = (5 * torch.arange(outputs)[:, None] + 13 * rank + 3 * layer + 7 * index) % 53 - 26
            tensors |= {f"{path}.lora_A.weight": a / 256, f"{path}.lora_B.weight": b / 256}
    write_peft(tmp_path / "peft", tensors, r=4, lora_alpha=8)
    lora = place(peft.read_lora(tmp_path / "peft"), ModelSpec(decoder=from_config(config | sizes)))
    write_lora(tmp_path / "stored", lora)

    weights, rows = pack_lora(read_lora(tmp_path / "stored"), torch.float16)
    hashes = [hashlib.sha256(row.numpy().tobytes()).hexdigest()[:12] for row in weights]
    assert sorted(map(list, zip(rows.tolist(), hashes, strict=True))) == sorted(GOLDEN["components"][""]["rows"])
    assert rows.dtype == torch.int32


def lora_file(folder, seed, module="mlp_gate", layer=0, rank=4, **parts):
    generator = torch.Generator().manual_seed(seed)
    a, b = torch.randn(rank, 64, generator=generator), torch.randn(96, rank, generator=generator)
    write_lora(path := folder / f"lora-{seed}", {ModuleKey("decoder", layer, module): LoraModule(a, b, **parts)})
    return TensorFile(digest_file(path), str(path))


def table_file(folder, seed, count=3, width=64):
    write_table(path := folder / f"table-{seed}", PromptTable(np.random.default_rng(seed).normal(size=(count, width))))
    return Rows(TensorFile(digest_file(path), str(path)), count)


def test_more_adapters_than_the_cache_holds_take_turns(fused, tmp_path):
    files = [lora_file(tmp_path, seed) for seed in range(6)]
    with fused.load(lora_slots=1, lora_host_bytes=1) as driver:
        alone = [driver.run(request(1, lora=file))[0].tokens[0] for file in [*files, None]]
        driver.submit(*(request(number, lora=files[number % 6]) for number in range(12)))
        driver.executor.cancel(11)
        driver.run()
        assert driver.executor.stats().host_adapters == (files[4].digest,)
    assert [driver.answers[number].tokens[0] for number in range(12)] == [*alone[:6], *alone[:5], []]
    assert len(set(map(tuple, alone))) == 7


@double_only
def test_tensors_are_sent_once_and_again_after_an_eviction(fused, tmp_path):
    file = lora_file(tmp_path, 0)
    with fused.load() as driver:
        answers = driver.run(request(1, lora=file), request(2, lora=file))
        library(driver).engine.loras.tasks.clear()
        answers += driver.run(request(3, lora=file))
        sent = [each.lora_config.weights is not None for each in library(driver).requests]
    assert sent == [True, False, False, True]
    assert answers[0].tokens == answers[1].tokens == answers[2].tokens


def test_tables_of_equal_length_share_no_cached_prefix(fused, tmp_path):
    tables = [table_file(tmp_path, seed) for seed in range(2)]
    with fused.load(prefix_reuse=False) as driver:
        expected = [answer.tokens for answer in driver.run(*(request(i, prompt_table=tables[i]) for i in range(2)))]
    with fused.load() as driver:
        assert [driver.run(request(1, prompt_table=table))[0].tokens for table in tables] == expected
    assert expected[0] != expected[1]


def test_what_would_be_dropped_or_fail_the_batch_fails_alone(fused, plain, tmp_path):
    cases = {
        "without the target attn_dense": {"lora": lora_file(tmp_path, 1, "attn_dense")},
        "highest rank is 4": {"lora": lora_file(tmp_path, 2, rank=5)},
        "no decoder layer 2": {"lora": lora_file(tmp_path, 3, layer=2)},
        "without engine.dora": {"lora": lora_file(tmp_path, 4, gain=torch.ones(96))},
        "cannot be read": {"lora": TensorFile("sha256:0", str(tmp_path / "absent"))},
        "has 5 rows": {"prompt_table": table_file(tmp_path, 1, count=5)},
        "has shape [3, 32]": {"prompt_table": table_file(tmp_path, 2, width=32)},
        "no_repeat_ngram_size=1": {"prompt_table": table_file(tmp_path, 3), "no_repeat_ngram_size": 1},
    }
    with fused.load() as driver:
        good, *bad = driver.run(
            request(99), *(request(number, **fields) for number, fields in enumerate(cases.values()))
        )
    assert len(good.tokens[0]) == 4
    assert [named for named, answer in zip(cases, bad, strict=True) if named not in answer.failure.message] == []
    with plain.load() as driver:
        assert not {"lora", "prompt_table"} & driver.executor.capabilities.fields
        assert "without the target" in driver.run(request(1, lora=lora_file(tmp_path, 5)))[0].failure.message


def test_a_table_is_not_scaled_with_gemmas_embeddings(source, tmp_path):
    table = table_file(tmp_path, 0)
    with build(source("gemma"), tmp_path / "artifact", max_virtual_tokens=3).load() as driver:
        [answer] = driver.run(request(1, prompt_table=table, max_tokens=1, logprobs=0))
    # A token whose scaled embedding is a row of the table stands for that row.
    reference = reference_model(source("gemma"))
    reference.lm_head.weight = torch.nn.Parameter(reference.lm_head.weight.clone())
    reference.get_input_embeddings().weight.data[10:13] = torch.from_numpy(read_rows(Path(table.file.path))) / 8
    expected = Oracle(reference).logits([10, 11, 12, 5, 6, 7])[-1].log_softmax(0).max()
    assert answer.logprobs[0] == pytest.approx([float(expected)], abs=TOLERANCE)

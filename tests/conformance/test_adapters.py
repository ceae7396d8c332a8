import torch

from tests.adapters.peft_models import GREEDY, logits_of, make_lora, make_table
from tests.native.oracle import random_prompts

[PROMPT] = random_prompts([9])


def assert_matches(served, result, reference):
    expected = logits_of(reference, PROMPT, result.token_ids)
    torch.testing.assert_close(torch.tensor(result.generation_logits), expected, atol=served.tolerance, rtol=1e-4)


def test_adapters_tables_and_the_base_model_in_one_batch(model, tmp_path):
    served = model(lora=True)
    loras = {
        "all": {},
        "mixed": {"use_rslora": True, "rank_pattern": {"v_proj": 8}, "alpha_pattern": {"q_proj": 20}},
        "some": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
        "dora": {"use_dora": True},
    }
    cases = [({}, served.oracle.model)]
    for seed, (name, settings) in enumerate(loras.items()):
        cases.append(({"lora": name}, make_lora(served.folder, tmp_path / name, seed, **settings)))
        served.client.put_lora(served.name, name, tmp_path / name)
    for seed, (name, rows) in enumerate({"short": 3, "twin": 3, "long": 8}.items()):
        cases.append(({"prompt_table": name}, make_table(served.folder, tmp_path / name, rows, seed)))
        served.client.put_prompt_table(served.name, name, tmp_path / name)
    results = served.generate_many([{"prompt": PROMPT, **options} for options, _ in cases], **GREEDY)
    for result, (_, reference) in zip(results, cases, strict=True):
        assert_matches(served, result, reference)
    for result in results[1:]:
        unadapted = logits_of(served.oracle.model, PROMPT, result.token_ids)
        assert (torch.tensor(result.generation_logits) - unadapted).abs().max() > 5 * served.tolerance


def test_a_tables_rows_have_no_context_logits(model, tmp_path):
    served = model()
    reference = make_table(served.folder, tmp_path, 5)
    served.client.put_prompt_table(served.name, "five", tmp_path)
    result = served.generate(PROMPT, prompt_table="five", context_logits=True, **GREEDY)
    assert_matches(served, result, reference)
    assert result.context_logits.shape == (9, 320)
    torch.testing.assert_close(result.context_logits[-1], result.generation_logits[0], atol=1e-4, rtol=0)


def test_a_replaced_adapter_takes_effect(model, tmp_path):
    served = model(lora=True)
    for seed in (11, 12):
        reference = make_lora(served.folder, tmp_path / str(seed), seed)
        served.client.put_lora(served.name, "replaced", tmp_path / str(seed))
        assert_matches(served, served.generate(PROMPT, lora="replaced", **GREEDY), reference)

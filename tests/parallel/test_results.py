"""Several ranks compute what one does, and what transformers and PEFT do."""

import contextlib
import random

import numpy as np
import peft
import pytest
import torch

from tests.adapters.peft_models import ENABLED, GREEDY, assert_matches, make_lora, make_table
from tests.runtime.support import generate_together
from tests.support.marks import quick
from tests.support.services import wait_until
from tests.support.tiny_models import DECODERS, ENCODER_DECODERS, reference_model

SHORT_STEPS = {"device": "cpu", "max_num_tokens": 48, "overlap": True}


@contextlib.contextmanager
def split(client, artifact, **load):
    """Serves it as `split`, on several ranks."""
    model = client.load("split", artifact.reference, adapters="drop", **{"ranks": 2, **SHORT_STEPS, **load})
    try:
        yield model
    finally:
        client.unload("split", adapters="drop")


def prompts(count, longest=70):
    generator = random.Random(count)
    return [[generator.randrange(3, 300) for _ in range(generator.randrange(1, longest))] for _ in range(count)]


def assert_same(client, served, requests, **options):
    alone = client.generate_many(served.name, requests, **GREEDY | options)
    together = generate_together(client, "split", requests, **GREEDY | options)
    for one, other in zip(alone, together, strict=True):
        for expected, found in zip(one.sequences, other.sequences, strict=True):
            assert found.token_ids == expected.token_ids
            np.testing.assert_allclose(found.generation_logits, expected.generation_logits, atol=1e-4, rtol=0)
    return together


@pytest.mark.parametrize("family", quick(DECODERS | ENCODER_DECODERS, "gpt2", "t5", "bloom", "mixtral"))
def test_two_ranks_equal_transformers(client, source, family):
    folder, inputs = source(family), prompts(4)
    artifact = client.build(folder, f"to-split-{family}", dtype="float32", verify=False).wait()
    with split(client, artifact) as model:
        results = client.generate_many("split", inputs, **GREEDY)
    assert model.device == "cpu,cpu"
    reference = reference_model(folder)
    for prompt, result in zip(inputs, results, strict=True):
        assert_matches(result, reference, prompt)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_beams_samples_preemption_and_reuse_with_shared_key_heads(client, serve, ranks):
    """The model has two key-value heads, so that two of four ranks hold each. Its files are cut in another way."""
    served = serve("llama", tp=2, pp=2, use_parallel_embedding=True, max_beam_width=3)
    inputs = prompts(6, longest=40)
    requests = [{"prompt": prompt} for prompt in inputs]
    requests += [{"prompt": inputs[0], "beam_width": 3, "n": 3}, {"prompt": inputs[1], "n": 2, "temperature": 1}]
    with split(client, served.artifact, ranks=ranks, kv_cache_tokens=208):
        assert_same(client, served, requests, max_tokens=24, seed=1)
        again = [client.generate("split", [7] * 40, **GREEDY) for _ in range(2)][-1]
        assert_matches(again, reference_model(served.folder), [7] * 40)
        stats = wait_until(lambda: (now := client.get_model("split").stats).free_pages == now.total_pages and now)
    assert stats.preemptions and stats.cached_tokens


@pytest.mark.parametrize(
    "family, quantization",
    [
        ("llama", "int8"),
        ("mixtral", "int4"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("gpt2", "int4"), ("mixtral", "int8")]),
    ],
)
def test_quantized_weights_have_the_same_values_on_any_number_of_ranks(client, serve, family, quantization):
    # The second rank's units begin in the middle of int4's second group.
    served = serve(
        family, config={"n_inner" if family == "gpt2" else "intermediate_size": 400}, quantization=quantization
    )
    with split(client, served.artifact):
        assert_same(client, served, prompts(3))


@pytest.mark.slow
def test_fp8_differs_far_less_between_ranks_than_from_float(client, serve):
    """A sum's last bit can move a value over one of FP8's steps, so the logits need not be equal."""
    served, (prompt,) = serve("llama", quantization="fp8", kv_cache_quantization="fp8"), prompts(1)
    with split(client, served.artifact):
        one, two = (
            client.generate(name, prompt, max_tokens=1, context_logits=True).context_logits
            for name in (served.name, "split")
        )
    exact = reference_model(served.folder)(torch.tensor([prompt])).logits[0].detach().numpy()
    assert np.linalg.norm(one - two) < np.linalg.norm(one - exact) / 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, config",
    [("llama", {"num_key_value_heads": 1}), ("gpt2", None), pytest.param("t5", None, marks=pytest.mark.slow)],
)
def test_mixed_adapters_take_turns_in_two_slots(client, serve, tmp_path, family, config):
    served = serve(family, config=config, **ENABLED)
    variants = {"plain": {"r": 16}, "dora": {"use_dora": True}, "rslora": {"r": 3, "use_rslora": True}}
    with split(client, served.artifact, lora_slots=2):
        cases = [({}, reference_model(served.folder))]
        for seed, (name, settings) in enumerate(variants.items()):
            cases.append(({"lora": name}, make_lora(served.folder, tmp_path / name, seed, **settings)))
            client.put_lora("split", name, tmp_path / name)
        tables = [make_table(served.folder, tmp_path / "table", 19) for _ in range(2)]
        client.put_prompt_table("split", "table", tmp_path / "table")
        peft.PeftModel.from_pretrained(tables[1].base_model, tmp_path / "dora").merge_and_unload()
        cases += [({"prompt_table": "table"}, tables[0]), ({"prompt_table": "table", "lora": "dora"}, tables[1])]

        requests = [{"prompt": prompt, **options} for prompt, (options, _) in zip(prompts(6), cases, strict=True)]
        for _ in range(2):
            results = client.generate_many("split", requests, **GREEDY)
            for request, result, (_, model) in zip(requests, results, cases, strict=True):
                assert_matches(result, model, request["prompt"])


@pytest.mark.slow
def test_features_in_place_of_an_encoder_reach_every_rank(client, serve):
    served = serve("nougat")
    features = np.random.default_rng(0).standard_normal((2, 21, 64), dtype=np.float32)
    with split(client, served.artifact):
        assert_same(client, served, [{"encoder_output": rows} for rows in features])

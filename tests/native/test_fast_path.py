"""On the GPU: graphs and overlap against the serial path, and each dtype against transformers."""

import pytest
import torch

from tests.native.oracle import Oracle, random_prompts
from tests.support.tiny_models import reference_model

pytestmark = pytest.mark.gpu

PROMPTS = random_prompts([1, 2, 7, 15, 16, 17, 40, 127, 128, 129, 300] * 3, seed=10)
SIZES = {"device": "cuda", "max_batch_size": 24, "max_num_tokens": 320, "kv_cache_tokens": 2048}


@pytest.mark.parametrize("family", ["llama", "gpt2", "flan-t5"])
def test_graphs_and_overlap_give_the_serial_paths_tokens(client, serve, oracle, family):
    requests = [{"prompt": prompt, "max_tokens": 20 + 3 * index} for index, prompt in enumerate(PROMPTS)]
    fast, serial = (
        [result.token_ids for result in client.generate_many(serve(family, load=SIZES | load).name, requests)]
        for load in ({}, {"cuda_graphs": False, "overlap": False})
    )
    assert fast == serial
    assert fast[:11] == [oracle(family).tokens(each["prompt"], each["max_tokens"]) for each in requests[:11]]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "flan-t5"])
def test_half_precision_is_as_close_to_float32_as_transformers_own(client, serve, source, oracle, family, dtype):
    halved = Oracle(reference_model(source(family), getattr(torch, dtype)))
    model = serve(family, load=SIZES, dtype=dtype).name
    results = client.generate_many(model, PROMPTS[:11], max_tokens=20, ignore_eos=True, generation_logits=True)
    ours, theirs = [], []
    for prompt, result in zip(PROMPTS, results, strict=False):
        exact = oracle(family).logits(prompt, result.token_ids)[-21:-1]
        ours.append(torch.tensor(result.generation_logits) - exact)
        theirs.append(halved.logits(prompt, result.token_ids)[-21:-1] - exact)
    assert torch.cat(ours).norm() < 1.5 * torch.cat(theirs).norm()


def test_a_batch_that_grows_step_by_step_leaves_no_trail_of_memory(client, serve):
    rows, vocab_size = 512, 65536
    load = {"device": "cuda", "max_batch_size": rows, "max_num_tokens": rows, "kv_cache_tokens": rows * 128}
    model = serve(config={"vocab_size": vocab_size}, load=load).name
    loaded = client.get_model(model).stats.peak_memory_bytes
    client.generate_many(model, random_prompts([16] * rows, seed=11), max_tokens=100, ignore_eos=True)
    all_logits = rows * vocab_size * 4
    assert client.get_model(model).stats.peak_memory_bytes - loaded < all_logits

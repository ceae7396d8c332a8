"""Published models, built with verification and served in float32, against transformers."""

import os
import random
import shutil
from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file

from model_formats.spec.tensors import split_layer
from tests.adapters.peft_models import GREEDY, assert_matches
from tests.convert.helpers import edit_json
from tests.runtime.reference import greedy
from tests.runtime.support import generate_together
from tests.support.services import wait_until
from tests.support.tiny_models import reference_model

pytestmark = [pytest.mark.hub, pytest.mark.slow]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OTHERS = ["openai-community/gpt2", "google/flan-t5-small"]
STORY = "The keeper of the lighthouse climbed the stairs each night, lit the lamp, and watched the ships go by. "
PROMPTS = [
    "Hello",
    "translate English to German: The house is wonderful.",
    "Answer the question: what is the capital of France?",
    "summarize: " + STORY * 2,
    "translate English to French: " + STORY,
    "日本の首都は 🗼",
]
TOKENS = 20


def first_layers(source, count, folder):
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    edit_json(folder / "config.json", num_hidden_layers=count)
    with safe_open(source / "model.safetensors", "pt") as file:
        names = [name for name in file.offset_keys() if (split_layer(name.removeprefix("model."))[0] or 0) < count]
        save_file({name: file.get_tensor(name) for name in names}, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_published_mixture_of_experts_equals_transformers(client, tmp_path):
    """Its first layers alone, since all take 5 GB and half a minute. ENGINEHOUSE_TEST_WHOLE_MODELS=1 takes all."""
    folder = Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"]))
    whole = "ENGINEHOUSE_TEST_WHOLE_MODELS" in os.environ
    folder = folder if whole else first_layers(folder, 3, tmp_path)
    client.build(folder, "real-experts", dtype="float32", verify=False, max_seq_len=256).wait()
    client.load("real-experts", kv_cache_tokens=256)
    try:
        prompt = client.tokenize("real-experts", messages=[{"role": "user", "content": "Name the capital of France."}])
        result = client.generate("real-experts", prompt, **GREEDY | {"max_tokens": 8})
    finally:
        client.unload("real-experts")
        client.delete_artifact("real-experts")
    assert "Paris" in result.text or not whole
    assert_matches(result, reference_model(folder), list(prompt))


@pytest.mark.parametrize("source", [SMOL, "google-t5/t5-small", *OTHERS])
def test_greedy_tokens_equal_transformers(client, source):
    name = "real-" + source.partition("/")[2]
    assert client.build(source, name, dtype="float32").wait().verification.kind == "compared"
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(source), reference_model(source)
    # The least length keeps every request running long enough to compete for the cache.
    expected = {text: greedy(model, tokenizer(text).input_ids, TOKENS, min_new_tokens=TOKENS) for text in PROMPTS}
    options = {"max_tokens": TOKENS, "min_tokens": TOKENS}

    def check(prompts):
        for text, result in zip(prompts, generate_together(client, name, prompts, **options), strict=True):
            assert result.token_ids == expected[text], text
            assert result.text == tokenizer.decode(
                expected[text], skip_special_tokens=True, clean_up_tokenization_spaces=False
            )

    client.load(name)
    try:
        check(PROMPTS[1:2])
        check(random.Random(0).sample(PROMPTS, len(PROMPTS)))
        natural = client.generate(name, PROMPTS[1], max_tokens=TOKENS)
        assert natural.token_ids == greedy(model, tokenizer(PROMPTS[1]).input_ids, TOKENS)
        if source in OTHERS:
            # The rest depends on the kind of model, and one of each kind goes through it.
            return
        if model.config.is_encoder_decoder:
            far = client.generate(name, PROMPTS[3], max_tokens=200, min_tokens=200)
            assert far.token_ids == greedy(model, tokenizer(PROMPTS[3]).input_ids, 200, min_new_tokens=200)
        if source == SMOL:
            chat = [{"role": "user", "content": "Why is the sky blue?"}]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
            assert client.tokenize(name, messages=chat) == ids

        client.load(name, kv_cache_tokens=128)
        check(random.Random(1).sample(PROMPTS, len(PROMPTS)))
        assert client.get_model(name).stats.preemptions > 0
        wait_until(lambda: (stats := client.get_model(name).stats).free_pages == stats.total_pages)
    finally:
        client.unload(name)

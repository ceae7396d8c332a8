"""An adapter that sentence-transformers saved gives what that library gives, or is refused by name."""

import numpy as np
import peft
import pytest
import torch
from tokenizers import processors

import enginehouse
from tests.pooling.tiny import TEXTS, tiny, with_modules

pytestmark = pytest.mark.slow
library = pytest.importorskip("sentence_transformers", minversion="6")
FEW = TEXTS[:4]


def adapted(model, folder, target, task="FEATURE_EXTRACTION", trains=lambda name: "lora" in name):
    model.add_adapter(peft.LoraConfig(task_type=task, r=4, target_modules=[target]))
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            tensor.add_(0.1 * torch.randn_like(tensor) * trains(name))
    model.save(str(folder))
    return type(model)(str(folder))


@pytest.fixture
def load(client):
    def load(source, **options):
        client.load("sentences", client.build(source, "sentences", verify=False, **options).wait(), adapters="drop")

    yield load
    client.unload("sentences", adapters="drop")


def test_the_modules_beside_an_adapter_must_be_the_models(client, load, tmp_path):
    base, modules = tmp_path / "base", library.sentence_transformer.modules
    layers = [modules.Transformer(str(tiny("bert", tmp_path / "bert"))), modules.Pooling(32), modules.Dense(32, 16)]
    library.SentenceTransformer(modules=layers).save(str(base))
    load(base, max_lora_rank=4)
    truth = adapted(library.SentenceTransformer(str(base)), tmp_path / "same", "query").encode(FEW)
    client.put_lora("sentences", "same", tmp_path / "same")
    np.testing.assert_allclose(client.embed("sentences", FEW, lora="same"), truth, atol=1e-4)

    prompted = library.SentenceTransformer(str(base), prompts={"query": "Q: "}, default_prompt_name="query")
    first_token = library.SentenceTransformer(str(base))
    first_token[1] = modules.Pooling(32, "cls")
    adapted(prompted, tmp_path / "prompts", "query")
    adapted(first_token, tmp_path / "pooling", "query")
    adapted(library.SentenceTransformer(str(base)), tmp_path / "2_Dense", "query", trains=lambda name: name[0] == "2")
    for name in ("prompts", "pooling", "2_Dense"):
        with pytest.raises(enginehouse.Error, match=rf"{name}\. Merge the adapter in sentence-transformers"):
            client.put_lora("sentences", "other", tmp_path / name)
        with pytest.raises(enginehouse.Error, match=rf"{name}\. Merge the adapter in sentence-transformers"):
            load(base, merge_lora=str(tmp_path / name))
    load(base, merge_lora=str(tmp_path / "same"))
    np.testing.assert_allclose(client.embed("sentences", FEW), truth, atol=1e-4)


def test_a_rerankers_adapter_must_have_its_activation(client, load, tmp_path):
    load(base := tiny("bert", tmp_path / "base", 1), max_lora_rank=4)
    for name, activation in (("sigmoid", None), ("identity", torch.nn.Identity())):
        adapted(library.CrossEncoder(str(base), activation_fn=activation), tmp_path / name, "query", "SEQ_CLS")
    client.put_lora("sentences", "own", tmp_path / "sigmoid")
    truth = library.CrossEncoder(str(tmp_path / "sigmoid")).predict([("Why?", text) for text in FEW])
    np.testing.assert_allclose(client.rerank("sentences", "Why?", FEW, lora="own"), truth, atol=1e-4)
    with pytest.raises(enginehouse.Error, match="activation_fn"):
        client.put_lora("sentences", "own", tmp_path / "identity")


def test_an_embedders_end_token_is_kept_by_a_merge_and_missed_by_a_put(client, load, tmp_path):
    base = with_modules(tiny("llama", tmp_path / "base"), "lasttoken")
    model = library.SentenceTransformer(str(base))
    tokenizer = model.tokenizer
    end = [(tokenizer.eos_token, tokenizer.eos_token_id)]
    ending = processors.TemplateProcessing(single=f"$A {end[0][0]}", pair=f"$A $B {end[0][0]}", special_tokens=end)
    tokenizer.backend_tokenizer.post_processor = ending
    truth = adapted(model, tmp_path / "adapter", "q_proj").encode(FEW, batch_size=1)
    load(base, max_lora_rank=4)
    with pytest.raises(enginehouse.Error, match="other special tokens"):
        client.put_lora("sentences", "ending", tmp_path / "adapter")
    load(base, merge_lora=str(tmp_path / "adapter"))
    np.testing.assert_allclose(client.embed("sentences", FEW), truth, atol=1e-4)

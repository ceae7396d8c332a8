"""A trainer's own tensors as an adapter, and the log probabilities that it trains on."""

import math
import runpy
from pathlib import Path

import peft
import pytest

import enginehouse
from tests.adapters.peft_models import ENABLED, make_lora

pytestmark = pytest.mark.slow


def test_a_model_or_its_tensors_give_the_adapter_that_peft_saves(client, serve, tmp_path):
    served = serve("llama", **ENABLED)
    model = make_lora(served.folder, tmp_path, use_dora=True, rank_pattern={"v_proj": 2})
    saved, config = client.put_lora(served.name, "saved", tmp_path), model.peft_config["default"]
    tensors = peft.get_peft_model_state_dict(model)
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    assert client.put_lora(served.name, "live", model).digest == saved.digest
    assert client.put_lora(served.name, "live", tensors, config=config).digest == saved.digest
    assert client.put_lora(served.name, "live", arrays, config={"lora_alpha": 6, "use_dora": True}).version == 1
    for source, options, problem in [
        (tensors, {}, "config="),
        (tensors, {"config": {"r": 4}}, "lora_alpha"),
        (tmp_path, {"config": config}, "only for a state dict"),
        (model, {"config": config}, "only for a state dict"),
        ([1.0], {}, "a PEFT model"),
    ]:
        with pytest.raises(enginehouse.Error, match=problem):
            client.put_lora(served.name, "live", source, **options)


def test_an_embedding_that_was_trained_beside_the_adapter_is_not_dropped(client, serve, tmp_path):
    served = serve("llama", **ENABLED)
    model = make_lora(served.folder, tmp_path)
    table = model.get_input_embeddings().weight.requires_grad_()
    client.put_lora(served.name, "unfrozen", model)
    table.data += 0.1
    with pytest.raises(enginehouse.Error, match="embed_tokens"):
        client.put_lora(served.name, "unfrozen", model)


def test_the_example_loop_sees_the_runtimes_log_probabilities(client, serve):
    served = serve("llama", **ENABLED)
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "examples" / "reinforce.py"))
    assert example["train"](client, str(served.folder), served.name, steps=3) < 1e-4
    assert client.get_adapter(served.name, "policy").version == 3


def test_tokens_that_could_not_be_drawn_have_no_probability(client, serve):
    name, options = serve("llama", **ENABLED).name, {"max_tokens": 1, "sampled_logprobs": True}
    (entry,) = client.generate(name, [5, 6], temperature=1, top_k=2, seed=0, logprobs=3, **options).logprobs
    assert entry.top_logprobs[2] == -math.inf
    assert sum(map(math.exp, entry.top_logprobs)) == pytest.approx(1)
    with pytest.raises(enginehouse.Error, match="sampled_logprobs needs logprobs"):
        client.generate(name, [5, 6], **options)
    with pytest.raises(enginehouse.Error, match="cannot be combined with sampled_logprobs"):
        client.generate(name, [5, 6], logprobs=0, beam_width=2, **options)

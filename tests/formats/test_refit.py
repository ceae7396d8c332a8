"""New weights for a served model, under either naming."""

import numpy as np
import pytest
import torch
import transformers

from enginehouse import Error
from enginehouse.state_dicts import write_state_dict
from tests.formats import nemo_writer as nemo
from tests.formats.nemo_writer import converted
from tests.formats.test_nemo_models import Case
from tests.support.tiny_models import reference_model

PROMPT = [1, 40, 41, 42, 43]


def test_refit_publishes_and_swaps(client, source):
    first = client.build(source("llama"), "refitted", dtype="float32", verify=False, max_virtual_tokens=4).wait()
    client.load("refitted")
    client.put_prompt_table("refitted", "table", np.ones((2, 64)))

    def check(model):
        served = client.generate("refitted", PROMPT, max_tokens=1, context_logits=True).context_logits
        np.testing.assert_allclose(served, model(torch.tensor([PROMPT])).logits[0].detach(), atol=1e-4)

    model = reference_model(source("llama", seed=1))
    with pytest.raises(Error, match='adapters="keep"'):
        client.refit("refitted", model.state_dict())
    assert client.get_artifact("refitted").digest == first.digest
    second = client.refit("refitted", model.state_dict(), adapters="keep", verify=True)
    assert (second.verification.kind, second.limits) == ("compared", first.limits)
    assert [adapter.name for adapter in client.list_adapters("refitted")] == ["table"]
    check(model)

    with pytest.raises(Error, match=r"missing.*lm_head"):
        client.refit(
            "refitted",
            {key: value for key, value in model.state_dict().items() if "lm_head" not in key},
            adapters="keep",
        )
    check(model)

    plan, tensors = converted(source("llama"))
    third = client.refit("refitted", nemo.megatron_state(plan.spec.decoder, tensors), adapters="drop", verify=True)
    assert third.verification.kind == "smoke"
    check(reference_model(source("llama")))
    client.unload("refitted")


def test_refit_moves_the_served_tag_and_no_other(client, source):
    client.build(source("llama"), "tagged:v1", verify=False).wait()
    latest = client.build(source("llama", seed=1), "tagged", verify=False).wait()
    client.load("tagged", "tagged:v1")
    assert client.refit("tagged", reference_model(source("llama", seed=2)).state_dict()).tags == ["v1"]
    assert client.get_artifact("tagged").digest == latest.digest
    client.unload("tagged")


@pytest.mark.slow
def test_a_drafter_is_named_again_or_left_out(client, source):
    folder, state = source("llama"), reference_model(source("llama", seed=1)).state_dict()
    client.build(folder, "refit-drafted", verify=False, drafter=str(folder)).wait()
    client.load("refit-drafted")
    with pytest.raises(Error, match="drafter=None") as caught:
        client.refit("refit-drafted", state)
    assert caught.value.reason == "NOT_REFITTABLE"
    for drafter, kind in ((str(folder), "model"), (None, "")):
        client.refit("refit-drafted", state, drafter=drafter)
        assert client.get_model("refit-drafted").drafter == kind
    client.unload("refit-drafted")


@pytest.mark.slow
def test_the_text_half_alone_does_not_cost_the_tower(client, tmp_path):
    from tests.pictures.tiny import write_source

    name = "refit-seeing"
    state = transformers.AutoModelForImageTextToText.from_pretrained(write_source("llava", tmp_path)).state_dict()
    text = {key: tensor for key, tensor in state.items() if "language_model" in key or "lm_head" in key}
    first = client.build(tmp_path, name, verify=False).wait()
    client.load(name)
    with pytest.raises(Error, match="would take no pictures") as caught:
        client.refit(name, text)
    assert caught.value.reason == "NOT_REFITTABLE"
    assert client.get_model(name).artifact == client.get_artifact(name).reference == first.reference
    for given, options in ((state, {}), (text, {"text_only": True})):
        assert client.refit(name, given, **options).reference == client.get_model(name).artifact
    client.unload(name)


@pytest.mark.slow
def test_a_state_dict_may_hold_indices_but_not_for_a_weight(client, tmp_path):
    from tests.pictures.files import saved
    from tests.pictures.tiny import picture, write_source

    name, other = "refit-indices", write_source("nougat", tmp_path / "other", seed=1)
    state = transformers.AutoModelForImageTextToText.from_pretrained(other).state_dict()
    assert any(tensor.dtype == torch.int64 for tensor in state.values())
    client.build(write_source("nougat", tmp_path / "first"), name, verify=False).wait()
    client.load(name)
    client.load(f"{name}-built", client.build(other, f"{name}-built", verify=False).wait())
    client.refit(name, state)
    refitted, built = (
        client.generate(each, images=[saved(picture(0))], max_tokens=4, logprobs=0) for each in (name, f"{name}-built")
    )
    assert refitted.logprobs == built.logprobs
    norm = next(key for key in state if key.startswith("decoder.") and key.endswith("layer_norm.weight"))
    with pytest.raises(Error, match="int64"):
        client.update_weights(name, {norm: state[norm].long()})
    for each in (name, f"{name}-built"):
        client.unload(each)


@pytest.mark.parametrize("name", ["llama", "mixtral", "gemma", "gptnext", "starcoder2"])
def test_hugging_face_names_with_a_nemo_config(name, source, tmp_path):
    model = Case(name, source, tmp_path)
    write_state_dict(reference_model(model.hf_folder).state_dict(), tmp_path)
    model.check()


@pytest.mark.parametrize("family", ["gpt2", "gemma", "nemotron"])
def test_megatron_names_with_a_hugging_face_config(family, source, tmp_path):
    plan, expected = converted(source(family))
    state = nemo.megatron_state(plan.spec.decoder, expected, centred=family != "gpt2")
    write_state_dict({key: tensor.numpy() for key, tensor in state.items()}, tmp_path)
    (tmp_path / "config.json").write_bytes((source(family) / "config.json").read_bytes())
    refitted, tensors = converted(tmp_path, tokenizer=str(source(family)))
    assert refitted.spec == plan.spec
    torch.testing.assert_close(tensors, expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize("state", [torch.nn.Linear(1, 1), {"weight": [1.0]}, {"weight": torch.ones(1, device="meta")}])
def test_what_is_no_state_dict(state, tmp_path):
    with pytest.raises(Error) as caught:
        write_state_dict(state, tmp_path)
    assert caught.value.reason == "INVALID_STATE_DICT"

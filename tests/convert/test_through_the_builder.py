"""The unusual sources also pass the builder's own comparison with transformers."""

import pytest
import torch

import enginehouse
from tests.convert.helpers import copy_of, edit_json
from tests.convert.test_folders import hub_snapshot, stale_bin_beside_safetensors, trainer_checkpoint, windows_text
from tests.convert.test_logits import LONGROPE, ORIGINAL, assert_close
from tests.support.tiny_models import VISION_MODELS, reference_model


def test_a_folder_with_every_quirk_is_built_and_verified(client, source, tmp_path):
    folder = copy_of(source("llama"), tmp_path / "mes modèles" / "checkpoint-500")
    edit_json(folder / "config.json", "dtype", torch_dtype="bf16")
    for change in (stale_bin_beside_safetensors, windows_text, trainer_checkpoint, hub_snapshot):
        change(folder)
    assert client.build(folder, "quirks", dtype="BF16").wait().verification.kind == "compared"


def test_longrope_is_verified_at_its_full_length(client, source):
    folder = source("phi3", rope_scaling=LONGROPE, **{ORIGINAL: 256})
    assert client.build(folder, "longrope", max_seq_len=512).wait().verification.kind == "compared"


def test_falcon_is_verified_with_alibi_slopes_that_bfloat16_cannot_hold(client, source):
    folder = source("falcon", alibi=True, multi_query=False, hidden_size=128, num_attention_heads=32)
    assert client.build(folder, "alibi").wait().verification.max_error < 1e-4


def test_a_large_source_is_refused_before_its_weights_are_read(client, source, tmp_path):
    folder = copy_of(source("llama"), tmp_path / "large")
    # Sparse, and not safetensors at all: reading it would give another error.
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(2 << 30)
    with pytest.raises(enginehouse.Error, match="tp=3 does not divide the 4 attention heads"):
        client.build(folder, "large", tp=3).wait()


@pytest.mark.hub
def test_a_hub_model_is_refused_by_its_config(client):
    job = client.build("HuggingFaceTB/SmolLM2-135M-Instruct", "uneven", tp=2)
    with pytest.raises(enginehouse.Error, match="tp=2 does not divide the 9 attention heads"):
        job.wait()
    assert "convert" not in {event.stage for event in job.watch()}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "qwen3.5-moe", *VISION_MODELS])
def test_each_kind_of_model_is_verified(family, client, source):
    """tests/builder/test_verify.py has every family, without the builder's processes."""
    assert client.build(source(family), f"verified-{family}").wait().verification.kind == "compared"


@pytest.mark.parametrize("family", VISION_MODELS)
@torch.no_grad()
def test_a_request_carries_the_vision_features(family, client, serve):
    served = serve(family)
    model, generator = reference_model(served.folder), torch.Generator().manual_seed(3)
    if family == "nougat":
        inputs = {"pixel_values": torch.rand((1, 3, 32, 32), generator=generator)}
        request = {"encoder_output": model.encoder(**inputs).last_hidden_state[0]}
    elif family == "pix2struct":
        mask = torch.tensor([[1.0] * 6 + [0.0] * 3])
        inputs = {"flattened_patches": torch.rand((1, 9, 50), generator=generator), "attention_mask": mask}
        request = {"encoder_output": model.encoder(**inputs).last_hidden_state[0], "encoder_mask": mask[0].bool()}
    else:
        model.config.image_token_index, prompt = 3, [40, 50, 60, 1]
        pixels = torch.rand((1, 3, 28, 28), generator=generator)
        inputs = {"pixel_values": pixels, "input_ids": torch.tensor([[3] * 4 + prompt])}
        states = model.vision_model(pixels).last_hidden_state
        queries = model.qformer(query_embeds=model.query_tokens, encoder_hidden_states=states).last_hidden_state
        request = {"token_ids": prompt, "prompt_embeddings": model.language_projection(queries)[0]}
    expected = model.generate(
        **inputs, min_new_tokens=9, max_new_tokens=10, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    result = client.generate(served.name, min_tokens=9, max_tokens=10, generation_logits=True, **request)
    count = len(result.token_ids)
    assert count >= 9
    assert list(result.token_ids) == expected.sequences[0, 1 : count + 1].tolist()
    assert_close(torch.tensor(result.generation_logits), torch.cat(expected.logits)[:count])

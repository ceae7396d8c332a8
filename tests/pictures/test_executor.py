"""Pictures beside the prefix cache, chunks, preemption, beams, drafts, ranks and failures."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.numpy import save_file
from transformers import AutoImageProcessor

from model_executors.native.pictures import tower
from model_executors.protocol import Rows, TensorFile
from model_formats.pictures.tower import TowerModules
from service_core.errors import ResourceExhausted
from tests.convert.helpers import edit_json
from tests.native.driving import Driver
from tests.pictures.running import Built, assert_close, run
from tests.pictures.tiny import IMAGE, SOUND, VIDEO, picture, write_source

# More than a page of text lies on each side of the picture.
TEXT = "You are a helpful assistant and the user asks the system a question. {} " + "The house is small. " * 4


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def build(family, **options):
        folder = tmp_path_factory.mktemp(family)
        return Built(write_source(family, folder / "source"), folder / "artifact", **options)

    return build


@pytest.fixture
def tower_calls(monkeypatch):
    """The rows that each call of a tower gave."""
    calls, call = [], TowerModules.__call__

    def counted(self, inputs):
        calls.append(len(rows := call(self, inputs)))
        return rows

    monkeypatch.setattr(TowerModules, "__call__", counted)
    return calls


def slow(*families):
    return [pytest.param(family, marks=pytest.mark.slow) for family in families]


@pytest.mark.parametrize("family", ["llava", *slow("gemma3", "qwen3_5")])
def test_two_pictures_of_one_size_never_share_a_cached_prefix(built, family):
    model = built(family)
    first, second = (model.request(TEXT, [picture(seed)]) for seed in (0, 1))
    assert first.prompt == second.prompt
    start = first.prompt.index(model.pictures.token_id)
    with model.open() as executor:
        run(executor, first)
        [(logits, cached)] = run(executor, second)
        assert cached <= start and (cached or family == "qwen3_5")
        assert_close(logits, model.expected(TEXT, [picture(1)]))
        [(again, cached)] = run(executor, model.request(TEXT, [picture(1)]))
        assert cached > start
        assert_close(again, logits)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gemma4-small", "qwen3_vl"])
def test_a_prefix_hit_may_end_inside_a_picture(built, family):
    model = built(family)
    with model.open(max_num_tokens=5) as executor:
        run(executor, model.request("Hello {} there", [picture(0)], max_tokens=1))
        [(logits, cached)] = run(executor, request := model.request("Hello {} how are you", [picture(0)]))
    assert request.prompt[cached - 1 : cached + 1] == [model.pictures.token_id] * 2
    assert_close(logits, model.expected("Hello {} how are you", [picture(0)]))


def test_a_tower_runs_once_for_a_steps_pictures_and_not_for_one_that_it_knows(built, tower_calls):
    model = built("llava")
    with model.open() as executor:
        tower_calls.clear()
        run(executor, *(model.request("{}", [picture(seed)]) for seed in (0, 1, 2, 0)))
        assert tower_calls == [3 * 16]
        run(executor, model.request(TEXT, [picture(1)]))
        assert tower_calls == [3 * 16]
        run(executor, model.request(TEXT, [picture(1)], tenant="other"))
        assert tower_calls == [3 * 16, 16]
    with model.open(max_num_tokens=16) as executor:
        tower_calls.clear()
        run(executor, model.request("{}" * 5, [picture(seed) for seed in range(5)]))
        assert sum(tower_calls) == 5 * 16 and max(tower_calls) <= 2 * 16


def test_a_call_of_the_tower_takes_only_the_pictures_that_it_has_memory_for(built, tower_calls, monkeypatch):
    model = built("llava")
    monkeypatch.setattr(tower, "_BATCH_PICTURES", 2)
    with model.open() as executor:
        tower_calls.clear()
        run(executor, *(model.request("{}", [picture(seed)], max_tokens=1) for seed in range(5)))
    assert sorted(tower_calls) == [16, 2 * 16, 2 * 16]


def test_the_cache_gets_none_of_the_towers_memory(built):
    model = built("llava", max_seq_len=64)
    edit_json(model.folder / "checkpoint/tower/tower.json", most_patches=1 << 40)
    with pytest.raises(ResourceExhausted, match="No room is left for the KV cache"):
        model.open()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "tokens"), [("gemma3", 96), ("qwen2_5_vl", 144)])
def test_a_tight_cache_changes_no_logits(built, family, tokens):
    model, count = built(family), 40
    images = [picture(seed) for seed in range(4)]
    with model.open(kv_cache_tokens=tokens, overlap=True, max_num_tokens=24) as executor:
        results = run(executor, *(model.request("{} Hello", [image], max_tokens=count) for image in images))
        assert executor.stats().preemptions
    for image, (logits, _) in zip(images, results, strict=True):
        assert_close(logits, model.expected("{} Hello", [image], count))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", "trocr"])
def test_beams_are_those_of_transformers(built, family):
    model = built(family)
    with model.open() as executor:
        [answer] = Driver(executor).run(model.request(TEXT, [picture(0)], beam_width=2, generation_logits=False))
    assert answer.tokens[0] == model.expected(TEXT, [picture(0)], num_beams=2)


@pytest.mark.slow
def test_drafts_get_their_positions_after_a_picture(built):
    model = built("qwen2_5_vl")
    # With so few tokens to choose from, the output repeats itself.
    few = [40, 41, 42]
    bias = tuple((token, 100.0) for token in few)
    request = model.request(TEXT, [picture(0)], max_tokens=40, generation_logits=False, logit_bias=bias)
    with model.open(prompt_lookup_tokens=3, speculation="always", overlap=True) as executor:
        [answer] = Driver(executor).run(request)
        assert executor.stats().accepted_tokens
    assert answer.tokens[0] == model.expected(TEXT, [picture(0)], 40, sequence_bias=[[[each], 100.0] for each in few])


@pytest.mark.slow
def test_gemma4_reads_a_placeholder_that_nothing_replaces_as_transformers_does(built):
    model = built("gemma4-small")
    request = replace(model.request("", []), prompt=(ids := [1, 40, SOUND, 41, VIDEO, IMAGE, SOUND]))
    with model.open() as executor, torch.no_grad():
        assert_close(run(executor, request)[0][0][0], model.model(torch.tensor([ids])).logits[0, -1])


@pytest.mark.slow
def test_two_ranks_get_the_rows_and_their_positions(built):
    model = built("qwen3_vl")
    with model.open(ranks=2) as executor:
        [(logits, _)] = run(executor, model.request(TEXT, [picture(0)]))
    assert_close(logits, model.expected(TEXT, [picture(0)]))


def test_a_bad_request_fails_alone_and_leaves_nothing_in_the_cache(built):
    model = built("llava")
    lost, short, wrong, good = (model.request(TEXT, [picture(seed)], generation_logits=False) for seed in range(4))
    Path(lost.pictures[0].file.path).unlink()
    save_file({"pixel_values": np.zeros((1, 3, 32, 8), np.float32)}, wrong.pictures[0].file.path)
    with model.open() as executor:
        answers = Driver(executor).run(lost, replace(short, prompt=short.prompt[:20]), wrong, good)
        reasons = [answer.failure and answer.failure.reason for answer in answers]
        assert reasons == ["UNREADABLE_PICTURE", "PICTURE_COUNT", "INVALID_PICTURE", None]
        assert answers[3].tokens[0] == model.expected(TEXT, [picture(3)]).argmax(-1).tolist()
        [(logits, _)] = run(executor, model.request(TEXT, [picture(0)]))
        assert_close(logits, model.expected(TEXT, [picture(0)]))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "field"), [("nougat", "encoder_output"), ("blip2", "prompt_table")])
def test_a_caller_can_still_give_the_rows(built, family, field, tmp_path):
    model = built(family)
    pixels = AutoImageProcessor.from_pretrained(model.source, backend="pil")(picture(0), return_tensors="pt")
    with torch.no_grad():
        theirs = model.model
        rows = theirs.encoder(**pixels)[0] if family == "nougat" else theirs.get_image_features(**pixels).pooler_output
    save_file({"rows": rows[0].numpy()}, path := tmp_path / "rows")
    given = {field: Rows(TensorFile("rows", str(path)), rows.shape[1])}
    with model.open() as executor:
        [(logits, _)] = run(executor, replace(model.request("Hello", [picture(0)]), pictures=(), **given))
    assert_close(logits, model.expected("Hello", [picture(0)]))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "qwen3_5", "gemma3", "gemma4-small", "trocr", "blip2"])
def test_graphs_on_a_gpu_give_the_same_tokens(built, family):
    model = built(family)
    with model.open(device="cuda", max_batch_size=4, max_num_tokens=32) as executor:
        results = run(executor, *(model.request(TEXT, [picture(seed)]) for seed in range(2)))
    for seed, (logits, _) in enumerate(results):
        # cuDNN's convolutions round to TF32.
        np.testing.assert_allclose(logits[0], model.expected(TEXT, [picture(seed)])[0], atol=0.05)
        assert logits.argmax(-1).tolist() == model.expected(TEXT, [picture(seed)]).argmax(-1).tolist()

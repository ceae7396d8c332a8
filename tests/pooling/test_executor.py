"""However texts are packed, chunked, reused or interrupted, each gets the vector that it has alone."""

import random

import numpy as np
import pytest
import tokenizers
from msgspec.structs import replace

from builder_service.calibrate.calibration import measure_ranges
from builder_service.calibrate.quantize import quantize
from model_executors.probes import complete
from model_executors.protocol import Decoding, Request
from model_formats.text.framing import Framing
from service_core.errors import ServiceError
from service_core.options.build import BuildOptions
from tests.pooling.running import convert, opened, pooled, request, rows, run
from tests.pooling.tiny import TEXTS, edit_json, expected, tiny, with_modules

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    source = with_modules(tiny("bert", tmp_path_factory.mktemp("source")), after=())
    return convert(source, tmp_path_factory.mktemp("built")), expected(source, TEXTS)


def test_texts_are_packed_without_padding(bert):
    subject, truth = bert
    asked = request(subject, TEXTS * 10)
    with opened(subject, max_num_tokens=len(asked.prompt)) as executor:
        np.testing.assert_allclose(run(executor, asked), np.tile(truth, (10, 1)), atol=2e-5)
        assert executor.stats().steps == 1


@pytest.mark.parametrize("overlap", [False, True])
def test_requests_that_share_steps_get_their_own_rows_and_cancels_leave_nothing(bert, overlap):
    (subject, truth), rng = bert, random.Random(0)
    picks = [rng.choices(range(len(TEXTS)), k=rng.randint(1, 9)) for _ in range(10)]
    asked = [request(subject, [TEXTS[i] for i in own], request_id=n) for n, own in enumerate(picks)]
    asked = [
        replace(own, tenant="ab"[own.id % 2], decoding=Decoding(max_tokens=1, priority=own.id // 8)) for own in asked
    ]
    with opened(subject, overlap=overlap, max_batch_size=3, max_num_tokens=16, chunked_prefill=True) as executor:
        assert executor.capabilities.unapplied_options.keys() == {"max_num_tokens", "chunked_prefill"}
        executor.submit(asked[:8])
        outputs = executor.poll(0)
        executor.submit(asked[8:])
        executor.cancel(7)
        while len(outputs) < len(asked):
            outputs += executor.poll(0)
        assert (executor.stats().running, executor.stats().waiting) == (0, 0)
    assert sorted((each.request_id, each.final) for each in outputs) == [(own.id, True) for own in asked]
    for output in outputs:
        if output.request_id == 7:
            assert (output.finish_reason, output.details.pooled) == ("cancelled", None)
        else:
            np.testing.assert_allclose(
                rows(asked[output.request_id], output), truth[picks[output.request_id]], atol=2e-5
            )


def test_a_deadline_ends_the_whole_request_and_one_to_generate_fails_alone(bert):
    late = replace(request(bert[0], TEXTS), decoding=Decoding(max_tokens=1, deadline_seconds=1e-9))
    with opened(bert[0]) as executor:
        (output,) = complete(executor, [late])[0]
        assert (output.finish_reason, output.details.pooled) == ("deadline", None)
        with pytest.raises(ServiceError, match="generates none"):
            complete(executor, [Request(id=1, prompt=[4], decoding=Decoding(max_tokens=1))])
        np.testing.assert_allclose(run(executor, request(bert[0], TEXTS)), bert[1], atol=2e-5)


def test_a_decoder_pools_across_chunks_as_it_does_in_one(tmp_path):
    source = with_modules(tiny("mistral", tmp_path / "source"), after=())
    edit_json(source / "1_Pooling/config.json", pooling_mode=MODES, include_prompt=False)
    subject = convert(source, tmp_path / "built")
    for prompt in ("", "The quick brown fox jumps over the lazy dog, and then over it again: "):
        whole = pooled(subject, TEXTS, prompt=prompt, load={"max_num_tokens": 2048})
        chunked = pooled(subject, TEXTS, prompt=prompt, load={"max_num_tokens": 11, "overlap": True})
        np.testing.assert_allclose(chunked, whole, atol=1e-4)


def test_a_last_token_reuses_a_cached_prefix(tmp_path):
    source = with_modules(tiny("llama", tmp_path / "source"), "lasttoken", after=())
    subject = convert(source, tmp_path / "built")
    asked = request(subject, TEXTS)
    with opened(subject) as executor:
        run(executor, asked)
        (again,) = complete(executor, [asked])[0]
    assert again.details.cached_tokens > 200
    np.testing.assert_allclose(rows(asked, again), expected(source, TEXTS, mode="lasttoken"), atol=1e-4)


@pytest.mark.parametrize("left", [False, True])
def test_pairs_are_cut_as_the_tokenizers_library_cuts_them(left):
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(40)}))
    library.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    library.post_processor = tokenizers.processors.BertProcessing(("38", 38), ("39", 39))
    framing = Framing(pair=((39,), (38,), (38,)), first_type_tokens=1, cuts_left=left)
    for limit in (9, 10):
        library.enable_truncation(limit, direction="left" if left else "right")
        for first, second in ((list(range(a)), list(range(20, 20 + b))) for a in range(1, 9) for b in range(1, 9)):
            truth = library.encode(*(" ".join(map(str, ids)) for ids in (first, second)))
            assert framing.frame(first, second, limit)[:2] == (truth.ids, truth.type_ids.index(1))


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_a_quantized_encoder_stays_near(quantization, tmp_path):
    source = with_modules(tiny("bert", tmp_path / "source"), after=())
    subject = convert(source, tmp_path / "built", quantization=quantization)
    options = BuildOptions(quantization=quantization)
    quantize(subject.folder / "checkpoint", options, lambda: measure_ranges(subject.folder, TEXTS, subject.limits))
    found, truth = pooled(subject, TEXTS), expected(source, TEXTS)
    assert 1e-4 < np.linalg.norm(found - truth) / np.linalg.norm(truth) < (0.02 if quantization == "int8" else 0.15)


@pytest.mark.slow
def test_two_ranks_give_what_one_does(bert):
    np.testing.assert_allclose(pooled(bert[0], TEXTS, load={"ranks": 2, "device": "cpu"}), bert[1], atol=2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "labels"), [("bert", 0), ("bert", 2), ("mpnet", 0), ("t5", 0), ("llama", 1)])
def test_graphs_on_cuda_give_what_the_cpu_does(family, labels, tmp_path):
    source = tiny(family, tmp_path / "source", labels)
    subject = convert(source if labels else with_modules(source), tmp_path / "built")
    for texts in (TEXTS[:1], TEXTS, TEXTS * 40):
        seconds = texts[::-1] if labels else ()
        on_cpu, on_gpu = (pooled(subject, texts, seconds, {"device": device}) for device in ("cpu", "cuda"))
        np.testing.assert_allclose(on_gpu, on_cpu, atol=2e-4)

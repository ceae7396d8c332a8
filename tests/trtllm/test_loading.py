import psutil
import pytest

from service_core.errors import ServiceError
from tests.native.oracle import Oracle
from tests.support.services import wait_until
from tests.support.tiny_models import reference_model
from tests.trtllm.double import TOLERANCE, double_only
from tests.trtllm.engines import build, edited, library, request


@double_only
def test_load_options_reach_the_library(fused):
    executor = {"multi_block_mode": False, "context_fmha_fp32_acc": True, "use_gpu_direct_storage": True}
    options = {"device_ids": [1], "kv_cache_fraction": 0.3, "kv_cache_tokens": 500, "max_batch_size": 3}
    with fused.load(max_num_tokens=64, cuda_graphs=True, executor=executor, **options) as driver:
        config, capabilities = library(driver).config, driver.executor.capabilities
    cache, knobs = config.kv_cache_config, config.extended_runtime_perf_knob_config
    assert (cache.free_gpu_memory_fraction, cache.max_tokens, cache.enable_block_reuse) == (0.3, 500, True)
    assert (config.max_batch_size, config.max_num_tokens, config.enable_chunked_context) == (3, 64, True)
    assert (knobs.multi_block_mode, knobs.enable_context_fmha_fp32_acc, knobs.cuda_graph_mode) == (False, True, True)
    assert (config.parallel_config.device_ids, config.use_gpu_direct_storage) == ([1], True)
    assert (capabilities.device, capabilities.limits.max_batch_size, capabilities.unapplied_options) == (
        "cuda:1",
        3,
        {},
    )
    assert "generation_logits" not in capabilities.fields


@double_only
def test_memory_fraction_counts_the_weights(plain):
    with plain.load(memory_fraction=0.25) as driver:
        fraction = library(driver).config.kv_cache_config.free_gpu_memory_fraction
    weights = (plain.folder / "engine/rank0.engine").stat().st_size
    assert weights + fraction * (80000 * 2**20 - weights) == pytest.approx(0.25 * 81559 * 2**20, abs=1)


def test_hints_that_cannot_apply_are_listed(plain):
    hints = {"prefix_reuse": True, "chunked_prefill": True, "overlap": True, "prompt_lookup_tokens": 3}
    with plain.load(executor={"gpu_weights_fraction": 0.5}, **hints) as driver:
        assert driver.executor.capabilities.unapplied_options.keys() == {*hints, "executor.gpu_weights_fraction"}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"sink_tokens": 2, "attention_window": 8}, "sink_tokens"),
        ({"kv_cache_tokens": 32}, "kv_cache_tokens"),
        # One sequence would fit, but not its two beams.
        ({"kv_cache_tokens": 64}, "kv_cache_tokens"),
        ({"max_num_tokens": 32}, "max_num_tokens"),
        ({"memory_fraction": 1e-7}, "memory_fraction"),
        ({"executor": {"medusa_choices": "[[0]]"}}, "medusa_choices"),
        ({"executor": {"eagle_choices": "[0"}}, "eagle_choices must be JSON"),
        ({"executor": {"lookahead_ngram": 3}}, "lookahead_ngram"),
        # The library would shorten the window and the sequences, with only a warning.
        pytest.param({"kv_cache_fraction": 2e-7}, "Raise kv_cache_fraction", marks=double_only),
    ],
)
def test_refused_loads(plain, options, named):
    with pytest.raises(ServiceError, match=named), plain.load(**options):
        pass


def test_a_step_must_hold_a_chunk_which_a_window_makes_larger(fused):
    with pytest.raises(ServiceError, match="must hold 63"), fused.load(max_num_tokens=32, attention_window=8):
        pass
    with fused.load(max_num_tokens=32) as driver:
        assert len(driver.run(request(1, [5] * 50))[0].tokens[0]) == 4


def test_a_window_as_a_load_option(source, plain):
    windowed = Oracle(reference_model(source("mistral", sliding_window=4)))
    prompt = list(range(10, 30))
    with plain.load(attention_window=4) as driver:
        answer, beams = driver.run(request(1, prompt), request(2, prompt, beam_width=2))
    assert answer.tokens[0] == windowed.tokens(prompt, 4) != Oracle(reference_model(source("llama"))).tokens(prompt, 4)
    assert "attention window" in beams.failure.message


def test_sources_that_share_a_decoder_prompt_share_no_cache(source, pair):
    oracle, sources = Oracle(reference_model(source("t5"))), [[9, 10, 11], [40, 50]]
    with pair.load(prefix_reuse=True, cross_kv_cache_fraction=0.3) as driver:
        requests = [request(index, [0], source=tokens) for index, tokens in enumerate([*sources, [9] * 33])]
        *answers, long_source, long_prefix = driver.run(*requests, request(9, [0] * 65, source=[9]))
        assert "prefix_reuse" in driver.executor.capabilities.unapplied_options
    assert [answer.tokens[0] for answer in answers] == [oracle.tokens(tokens, 4) for tokens in sources]
    assert "source has 33 tokens" in long_source.failure.message
    assert "decoder_prefix" in long_prefix.failure.message


@double_only
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        (4, {"medusa_choices": "[[0], [0, 0]]"}),
        (32, {"eagle_choices": "[[0], [0, 0]]"}),
        (8, {"lookahead_window": 3, "lookahead_ngram": 2, "lookahead_verification_set": 1}),
    ],
)
def test_a_speculative_engine_decodes_greedily_and_nothing_else(plain, tmp_path, mode, options):
    speculative = edited(plain, tmp_path / "artifact", build={"speculative_decoding_mode": mode, "max_draft_len": 4})
    with speculative.load(executor=options) as driver:
        [answer] = driver.run(request(1))
        decoding, capabilities = library(driver).config.decoding_config, driver.executor.capabilities
    given = decoding.medusa_choices or decoding.eagle_config or decoding.lookahead_decoding_config
    assert given.max_window_size == 3 if mode == 8 else getattr(given, "eagle_choices", given) == [[0], [0, 0]]
    assert (len(answer.tokens[0]), capabilities.limits.max_seq_len) == (4, 60)
    assert not {"temperature", "logprobs", "beam_width", "generation_logits"} & capabilities.fields


@pytest.fixture(scope="module")
def sharded(source, tmp_path_factory):
    # The vocabulary is odd, so the library pads it.
    return build(source("llama", vocab_size=321), tmp_path_factory.mktemp("sharded") / "artifact", tp=2)


def ranks_of(driver):
    return psutil.Process(driver.executor._mpirun.pid).children()


@pytest.mark.slow
def test_several_ranks_serve_as_one_and_end_together(source, sharded):
    oracle = Oracle(reference_model(source("llama", vocab_size=321)))
    with sharded.load() as driver:
        ranks = ranks_of(driver)
        plain, forced = driver.run(request(1, logprobs=2), request(2, forced_first_id=320))
        # The leader reads the library's results only in a poll, so the cancel always comes first.
        driver.submit(request(3, max_tokens=60))
        driver.executor.cancel(3)
        driver.run()
        assert driver.executor.stats().steps > 0
    assert plain.tokens[0] == oracle.tokens([5, 6, 7], 4)
    expected = oracle.logits([5, 6, 7]).log_softmax(1)[-1].max()
    assert plain.logprobs[0][0] == pytest.approx(float(expected), abs=TOLERANCE)
    assert (forced.tokens[0][0], driver.answers[3].reasons) == (320, {0: "cancelled"})
    assert len(ranks) == 2
    assert not any(rank.is_running() for rank in ranks)


@pytest.mark.slow
def test_a_lost_rank_ends_the_group(sharded):
    with sharded.load() as driver:
        ranks = ranks_of(driver)
        max(ranks, key=lambda rank: rank.environ()["OMPI_COMM_WORLD_RANK"]).kill()
        with pytest.raises(ServiceError, match="rank has ended"):
            wait_until(lambda: driver.executor.poll(0.1))


@pytest.mark.slow
def test_a_refusal_on_the_ranks_reaches_the_caller(sharded):
    with pytest.raises(ServiceError, match="kv_cache_tokens is 8"), sharded.load(kv_cache_tokens=8):
        pass

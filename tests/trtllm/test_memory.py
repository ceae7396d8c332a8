"""The share of the GPU that the KV cache asks for, at the sizes of real models."""

import pytest

from service_core.errors import ServiceError
from tests.trtllm.double import double_only
from tests.trtllm.engines import build, edited, held, library, request

pytestmark = double_only

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_size": 128}
GEMMA_3_12B = {"hidden_size": 3840, "num_hidden_layers": 48, "num_key_value_heads": 8, "head_size": 256}
GEMMA_3_12B |= {"runtime_defaults": {"max_attention_window": [1024] * 5 + [8192]}}
WEIGHTS = 16 * 10**9


def cached_tokens(driver):
    scheduler = library(driver).engine.scheduler
    return [pages * scheduler.page_size for pages in scheduler.pools.values()]


def test_the_default_cache_holds_one_whole_sequence_if_the_gpu_can(fused, tmp_path):
    llama = edited(fused, tmp_path / "artifact", LLAMA_8B, {"max_seq_len": 131072}, WEIGHTS)
    with llama.load() as driver:
        assert 131072 <= cached_tokens(driver)[0] < 200000
    with llama.load({"memory_mib": 46068, "free_mib": 45000}) as driver:
        assert 131072 <= cached_tokens(driver)[0] < 160000
    small = {"memory_mib": 23034, "free_mib": 22500}
    with pytest.raises(ServiceError, match="do not fit") as refusal, llama.load(small):
        pass
    assert refusal.value.reason == "OUT_OF_MEMORY"


def test_a_swap_keeps_the_size_of_the_cache_or_says_that_it_is_crowded(fused, tmp_path):
    llama = edited(fused, tmp_path / "artifact", LLAMA_8B, {"max_seq_len": 8192}, WEIGHTS)

    def load(free_mib, **options):
        with llama.load({"free_mib": free_mib}, **options) as driver:
            return cached_tokens(driver)[0], driver.executor.capabilities.crowded

    alone, crowded = load(80000)
    # The first model has taken its share.
    assert load(42000) == (pytest.approx(alone, rel=0.1), crowded)
    assert (crowded, load(30000)[1], load(30000, kv_cache_tokens=200000)[1]) == (False, True, True)


def test_kv_cache_tokens_holds_with_mixed_windows(fused, tmp_path):
    gemma = edited(fused, tmp_path / "artifact", GEMMA_3_12B, {"max_seq_len": 8192}, WEIGHTS)
    with gemma.load(kv_cache_tokens=10000) as driver:
        assert 10000 <= min(cached_tokens(driver)) < 11000


def test_memory_fraction_counts_the_adapters_on_the_device(fused, tmp_path):
    targets = ["attn_q", "attn_k", "attn_v", "attn_dense", "mlp_h_to_4h", "mlp_gate", "mlp_4h_to_h"]
    lora = {"lora_config": {"max_lora_rank": 64, "lora_target_modules": targets}}
    with edited(fused, tmp_path / "artifact", LLAMA_8B, lora, WEIGHTS).load(memory_fraction=0.4) as driver:
        adapters = library(driver).config.peft_cache_config.num_device_module_layer * (4096 + 14336) * 2
        held = WEIGHTS + adapters + cached_tokens(driver)[0] * 131072
    assert adapters > 4 * 10**9
    assert 0.38 < held / (81559 << 20) <= 0.4


def test_a_request_must_fit_the_pool_of_each_window(source, tmp_path):
    gemma = build(source("gemma2"), tmp_path / "artifact", max_seq_len=256, max_beam_width=8)
    with gemma.load(kv_cache_tokens=512) as driver:
        driver.run(request(1))
        pages = min(library(driver).engine.scheduler.pools.values())
        # The library reports the sum of the pools, in which twice as many would seem to fit.
        with held(driver):
            driver.submit(*(request(number, [5] * 200, max_tokens=2) for number in range(2, 7)))
        driver.run()
        assert library(driver).largest_batch == pages // 7 == 2
    assert [len(driver.answers[number].tokens[0]) for number in range(2, 7)] == [2] * 5

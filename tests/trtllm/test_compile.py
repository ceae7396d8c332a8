import pytest

from service_core.errors import ServiceError
from tests.trtllm.double import double_only
from tests.trtllm.engines import build

QWEN = {"dtype": "float16", "max_batch_size": 4}


def test_a_decoder_with_adapters(fused):
    flags, limits = fused.flags(), fused.compiled.limits
    # Modules that share a fused product are built in together, but only those asked for are offered.
    assert set(flags["lora_target_modules"].split()) == {"attn_q", "attn_k", "attn_v", "mlp_gate", "mlp_h_to_4h"}
    assert (limits.lora_targets, limits.max_lora_rank) == (("attn_q", "mlp_gate"), 4)
    assert (flags["max_prompt_embedding_table_size"], limits.max_virtual_tokens) == ("32", 4)
    assert (flags["context_fmha"], flags["use_paged_context_fmha"], flags["gemm_plugin"]) == (
        "enable",
        "enable",
        "auto",
    )
    # The build cut the 8192 that it was given.
    assert limits.max_num_tokens == 8 * 64


def test_the_halves_of_a_pair_have_their_own_flags(pair):
    encoder, decoder = pair.flags(0), pair.flags(1)
    assert (encoder["max_input_len"], encoder["paged_kv_cache"]) == ("32", "disable")
    assert (decoder["max_encoder_input_len"], decoder["max_seq_len"]) == ("32", "100")
    assert "max_seq_len" not in encoder
    assert "paged_kv_cache" not in decoder
    assert encoder["context_fmha"] == decoder["context_fmha"] == "disable"
    assert (pair.compiled.limits.max_input_len, pair.compiled.limits.max_batch_size) == (32, 64)


def test_the_timing_cache_carries_over(pair):
    assert "input_timing_cache" not in pair.flags(0)
    assert "input_timing_cache" in pair.flags(1)
    assert [path.name for path in (pair.folder.parent / "timing").iterdir()] == ["sm90-10.14.1.48.cache"]


def test_options_reach_the_engine_and_overridden_ones_are_listed(source, tmp_path):
    engine = {"opt_num_tokens": 16, "reduce_fusion": True, "gather_context_logits": True, "weight_streaming": True}
    built = build(
        source("qwen3"), tmp_path / "artifact", tokens_per_block=64, max_num_tokens=9999, engine=engine, **QWEN
    )
    config = built.engines.decoder.build
    assert (config.opt_num_tokens, config.gather_context_logits, config.weight_streaming) == (16, True, True)
    assert (built.compiled.limits.tokens_per_block, config.plugin_config.gemm_plugin) == (64, None)
    assert built.compiled.unapplied.keys() == {"engine.reduce_fusion", "max_num_tokens"}


def test_a_limit_that_the_engine_would_cut_is_refused(source, tmp_path):
    options = {"max_input_len": 50, "max_num_tokens": 40, "engine": {"paged_context_fmha": False}}
    with pytest.raises(ServiceError, match="max_input_len is 40, not 50"):
        build(source("qwen3"), tmp_path / "artifact", **options, **QWEN)


@double_only
@pytest.mark.parametrize(
    ("error", "reason"), [("no such plugin", "COMPILE_FAILED"), ("Cuda out of memory", "COMPILE_OUT_OF_MEMORY")]
)
def test_a_failure_quotes_the_log(source, tmp_path, error, reason):
    with pytest.raises(ServiceError, match=error) as failure:
        build(source("llama"), tmp_path / "artifact", {"build_error": error})
    assert failure.value.reason == reason

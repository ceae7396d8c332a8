"""Every family computes what transformers computes, over prefill and cached decode."""

import pytest
import torch
import transformers

from tests.convert.helpers import convert, copy_of, edit_json, hub_folder, rows_file, run_native
from tests.support.tiny_models import DECODERS, ENCODER_DECODERS, VOCAB_SIZE, reference_model

PROMPT = torch.randint(4, VOCAB_SIZE, (21,), generator=torch.Generator().manual_seed(1)).tolist()
STEPS = 12
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + i / 10 for i in range(8)],
    "long_factor": [2.0 + i for i in range(8)],
}
VARIANTS = {
    "llama-biases-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-head-size-base": ("llama", {"head_dim": 24, "rope_theta": 500.0, "rms_norm_eps": 0.01}),
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "dynamic": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama3": ("llama", {"rope_scaling": LLAMA3}),
    "yarn": ("qwen2", {"rope_scaling": YARN}),
    "yarn-options": ("llama", {"rope_scaling": YARN | {"beta_fast": 8.0, "attention_factor": 1.3, "truncate": False}}),
    "longrope": ("phi3", {"rope_scaling": LONGROPE, ORIGINAL: 64}),
    "phi3-partial-window": ("phi3", {"partial_rotary_factor": 0.75, "sliding_window": 6}),
    "mixtral-window": ("mixtral", {"sliding_window": 5, "num_experts_per_tok": 3}),
    "qwen2-late-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen3-biases": ("qwen3", {"attention_bias": True}),
    "gemma2-logit-cap": ("gemma2", {"final_logit_softcapping": 0.5, "attn_logit_softcapping": None}),
    "gemma3-scaled": (
        "gemma3",
        {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 2.0},
    ),
    "qwen2-moe-dense-window": ("qwen2-moe", {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 6}),
    "qwen3-moe-every-other": ("qwen3-moe", {"decoder_sparse_step": 2, "norm_topk_prob": False}),
    "glm4-moe-ungrouped": ("glm4-moe", {"n_group": 1, "topk_group": 1, "n_shared_experts": 2, "use_qk_norm": False}),
    "granite4-attention": ("granite4", {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}),
    "granite4-experts": ("granite4", {"num_local_experts": 4, "mamba_proj_bias": True, "mamba_conv_bias": False}),
    "qwen3.5-no-attention": ("qwen3.5", {"layer_types": ["linear_attention"] * 2, "linear_conv_kernel_dim": 2}),
    "starcoder-all-heads": ("starcoder", {"multi_query": False}),
    "starcoder2-window": ("starcoder2", {"sliding_window": 7, "use_bias": False}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False, "n_inner": 80, "activation_function": "relu"}),
    "falcon-40b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-11b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1}),
    "falcon-rw": ("falcon", {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False}),
    "neox-sequential": ("gpt-neox", {"use_parallel_residual": False, "rotary_pct": 1.0}),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
    "bloom-six-heads": ("bloom", {"hidden_size": 96, "num_attention_heads": 6}),
    "t5-near": ("t5", {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}),
    "t5-gated-silu": ("flan-t5", {"feed_forward_proj": "gated-silu"}),
    "bart-uneven": ("bart", {"encoder_layers": 1, "encoder_attention_heads": 2, "decoder_ffn_dim": 64}),
}
CASES = {family: (family, {}) for family in (*DECODERS, *ENCODER_DECODERS)} | VARIANTS


def assert_close(logits, expected):
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


@torch.no_grad()
def assert_matches(folder, artifact, reference=None, **options):
    conversion = convert(folder, artifact, dtype="float32", **options)
    model = reference or reference_model(folder)
    if conversion.spec.encoder:
        prefix = [conversion.generation.decoder_start_id, 7, 8]
        tokens, logits = run_native(artifact, conversion.limits, prefix, STEPS, source=PROMPT)
        expected = model(torch.tensor([PROMPT]), decoder_input_ids=torch.tensor([prefix + tokens[:-1]]))
    else:
        tokens, logits = run_native(artifact, conversion.limits, PROMPT, STEPS)
        expected = model(torch.tensor([PROMPT + tokens[:-1]]), use_cache=False)
    assert len(tokens) == STEPS
    assert_close(logits, expected.logits[0])
    return conversion


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_transformers(case, source, tmp_path):
    if case == "qwen2-moe-dense-window" and transformers.__version__.startswith("4."):
        pytest.skip("In transformers 4, which of its layers have the window depends on the attention kernel.")
    family, config = CASES[case]
    assert_matches(source(family, **config), tmp_path)


def test_longrope_beyond_its_original_length(source, tmp_path):
    conversion = assert_matches(source("phi3", rope_scaling=LONGROPE, **{ORIGINAL: 16}), tmp_path, max_seq_len=512)
    assert "long factors for every sequence" in conversion.notes[0]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tp": 4, "pp": 2, "use_parallel_embedding": True, "embedding_sharding_dim": 1}),
        ("gpt2", {"tp": 2, "use_embedding_sharing": True}),
        ("mixtral", {"tp": 2}),
        ("granite4", {"tp": 2, "pp": 2}),
        ("flan-t5", {"tp": 3, "pp": 2, "implicit_relative_attention": True, "skip_cross_kv": True}),
    ],
)
def test_any_sharding_runs_on_one_device(family, options, source, tmp_path):
    assert_matches(source(family), tmp_path, **options)


@pytest.mark.parametrize(
    ("family", "config", "old_keys"),
    [
        ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3}, {}),
        ("nemotron", {"partial_rotary_factor": 0.75}, {}),
        ("gpt-neox", {"rotary_pct": 0.5, "rotary_emb_base": 300}, {}),
        ("gemma2", {}, {}),
        ("flan-t5", {}, {"tie_word_embeddings": False}),
    ],
)
def test_a_config_in_the_form_of_transformers_4(family, config, old_keys, source, tmp_path):
    folder = copy_of(source(family, **config), tmp_path / "old")
    new_keys = ("rope_parameters", "partial_rotary_factor", "layer_types", "scale_decoder_outputs", "dtype")
    edit_json(folder / "config.json", *new_keys, **config, **old_keys, transformers_version="4.44.0")
    assert_matches(folder, tmp_path / "artifact", reference_model(source(family, **config)))


@pytest.mark.parametrize(
    ("family", "removed", "changes"),
    [
        ("llama", ["rope_parameters", "rope_theta"], {"rotary_pct": 0.5, "rotary_emb_base": 100}),
        ("gpt2", [], {"num_attention_heads": 2}),
        ("phi3", ["rope_parameters"], {"rope_scaling": LONGROPE | {"type": "yarn"}, ORIGINAL: 64}),
        ("phi3", ["rope_parameters", ORIGINAL], {"rope_scaling": LONGROPE, "max_position_embeddings": 8192}),
    ],
    ids=["keys of another family", "two spellings", "an old name of LongRoPE", "a default length"],
)
def test_an_edited_config_means_what_it_means_to_transformers(family, removed, changes, source, tmp_path):
    folder = copy_of(source(family), tmp_path / "model")
    edit_json(folder / "config.json", *removed, **changes)
    assert_matches(folder, tmp_path / "artifact")


@torch.no_grad()
def test_t5_reads_more_than_the_512_tokens_it_was_trained_on(source, tmp_path):
    conversion = convert(source("t5"), tmp_path)
    tokens, logits = run_native(tmp_path, conversion.limits, [0], 2, source=PROMPT * 30)
    expected = reference_model(source("t5"))(
        torch.tensor([PROMPT * 30]), decoder_input_ids=torch.tensor([[0, tokens[0]]])
    )
    assert_close(logits, expected.logits[0])


@pytest.mark.parametrize(("family", "pixels"), [("nougat", (1, 3, 32, 32)), ("pix2struct", (1, 9, 50))])
@torch.no_grad()
def test_a_text_decoder_reads_vision_features(family, pixels, source, tmp_path):
    model, conversion = reference_model(source(family)), convert(source(family), tmp_path)
    encoded = model.encoder(torch.rand(pixels, generator=torch.Generator().manual_seed(2)))
    features = rows_file(tmp_path / "features", encoded.last_hidden_state[0])
    prefix = [conversion.generation.decoder_start_id]
    tokens, logits = run_native(tmp_path, conversion.limits, prefix, STEPS, encoder_output=features)
    expected = model(encoder_outputs=encoded, decoder_input_ids=torch.tensor([prefix + tokens[:-1]]))
    assert_close(logits, expected.logits[0])


@torch.no_grad()
def test_blip2_reads_its_queries_as_a_prompt_table(source, tmp_path):
    folder = source("blip2")
    model, conversion = reference_model(folder), convert(folder, tmp_path)
    pixels = torch.rand((1, 3, 28, 28), generator=torch.Generator().manual_seed(2))
    image = model.vision_model(pixels).last_hidden_state
    queries = model.qformer(query_embeds=model.query_tokens, encoder_hidden_states=image).last_hidden_state
    table = rows_file(tmp_path / "table", model.language_projection(queries)[0])
    tokens, logits = run_native(tmp_path, conversion.limits, [0], STEPS, source=PROMPT, prompt_table=table)
    model.config.image_token_index = 3
    ids = torch.tensor([[3] * table.count + PROMPT])
    expected = model(pixel_values=pixels, input_ids=ids, decoder_input_ids=torch.tensor([[0, *tokens[:-1]]]))
    assert_close(logits, expected.logits[0])


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "prompt"),
    [("facebook/bart-base", "The capital of <mask> is Paris."), ("EleutherAI/pythia-70m", "The capital of France is")],
)
def test_greedy_text_of_real_models(model, prompt, client):
    folder, name = hub_folder(model), model.partition("/")[2]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    reference = reference_model(folder)
    ids = reference.generate(**inputs, max_new_tokens=24, num_beams=1, do_sample=False)[0]
    expected = ids if reference.config.is_encoder_decoder else ids[inputs.input_ids.shape[1] :]
    client.build(model, name, dtype="float32").wait()
    client.load(name)
    try:
        result = client.generate(name, prompt, max_tokens=24, temperature=0, beam_width=1)
    finally:
        client.unload(name)
    assert result.text == tokenizer.decode(expected, skip_special_tokens=True)

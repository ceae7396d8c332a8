"""Adapters that PEFT itself makes and saves, with random values, and what PEFT computes with them."""

import peft
import torch

from tests.support.tiny_models import reference_model

# The build options that most of these tests share, so that they share served models too.
ENABLED = {"max_lora_rank": 16, "max_virtual_tokens": 40}
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "generation_logits": True}


def make_lora(base, folder, seed=0, safetensors=True, **settings):
    """Returns the PEFT model, loaded back from `folder`."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    return _make(base, folder, config, seed, safetensors, spread=0.08)


def make_table(base, folder, tokens, seed=0, config_class=peft.PromptTuningConfig, **settings):
    return _make(base, folder, config_class(num_virtual_tokens=tokens, **settings), seed, True, spread=0.3)


def _make(base, folder, config, seed, safetensors, spread):
    model = reference_model(base)
    config.task_type = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * spread
    model.save_pretrained(folder, safe_serialization=safetensors)
    return load_peft(base, folder)


def load_peft(base, folder):
    return peft.PeftModel.from_pretrained(reference_model(base), folder).eval()


@torch.no_grad()
def logits_of(model, prompt, tokens):
    """The logits from which each of `tokens` follows, in one pass without a cache."""
    ids = torch.tensor([prompt if model.config.is_encoder_decoder else prompt + tokens[:-1]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.tensor([[model.config.decoder_start_token_id, *tokens[:-1]]])
    return model(**inputs).logits[0, -len(tokens) :]


def assert_matches(result, model, prompt):
    """`result` is of a greedy request with `generation_logits`."""
    tokens = list(result.token_ids)
    expected = logits_of(model, prompt, tokens)
    torch.testing.assert_close(torch.tensor(result.generation_logits), expected, atol=1e-4, rtol=1e-4)
    assert tokens == expected.argmax(-1).tolist()


def servable_modules(family):
    """All linear maps but routers and routed experts, and of latent attention only the first and the last."""
    if family == "gemma4":
        return r".*(self_attn|mlp)\.\w+_proj"
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    if family == "nemotron-h":
        # PEFT refuses its `out_proj`.
        return [*attention, "in_proj", "model.layers.2.mixer.up_proj", "model.layers.3.mixer.shared_experts.down_proj"]
    if family in ("qwen3-next", "qwen3.5-moe"):
        return [*attention, "in_proj_qkvz", "in_proj_ba", "in_proj_qkv", "out_proj"]
    if family != "mixtral" and "moe" not in family and "deepseek" not in family:
        return "all-linear"
    # By their whole paths, or PEFT would take the routed experts too.
    shared = "shared_experts" if family.startswith(("glm4", "deepseek")) else {"qwen2-moe": "shared_expert"}.get(family)
    mlp = [f"model.layers.1.mlp.{shared}.{name}_proj" for name in ("gate", "up", "down") if shared]
    return [*attention, *mlp]

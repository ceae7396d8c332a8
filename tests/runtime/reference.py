"""Greedy tokens from transformers."""

import torch


@torch.inference_mode()
def greedy(model, prompt, max_tokens, **options):
    """New tokens, without the end token."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False, num_beams=1, **options
    )
    tokens = output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    ends = options.get("eos_token_id", model.generation_config.eos_token_id)
    return tokens[:-1] if tokens[-1] in (ends if isinstance(ends, list) else [ends]) else tokens

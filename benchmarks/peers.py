"""Other programs on the same work: greedy, end tokens ignored, prefill included, and no server in between."""

import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from builder_service.sources.random import SHAPES
from enginehouse.bench import Workload

# Takes a batch of prompts and an output length, and returns how many tokens it generated.
Generate = Callable[[torch.Tensor, int], int]


def rate(generate: Generate, vocab_size: int, workload: Workload) -> float:
    """Output tokens a second, in fixed batches of the workload's concurrency."""
    prompts = torch.randint(vocab_size // 20, vocab_size * 19 // 20, (workload.requests, workload.input_len))
    batches = prompts.split(workload.concurrency)
    generate(batches[0], 2)
    started = time.perf_counter()
    tokens = sum(generate(batch, workload.output_len) for batch in batches)
    seconds = time.perf_counter() - started
    if tokens != workload.requests * workload.output_len:
        raise RuntimeError(f"The peer generated {tokens} tokens for {workload}")
    return tokens / seconds


def model_class(config: Any) -> Any:
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def random_model(shape: str, device: str) -> Any:
    config = transformers.AutoConfig.for_model(**SHAPES[shape], decoder_start_token_id=0, pad_token_id=0)
    with torch.device(device):
        return model_class(config).from_config(config, dtype=torch.bfloat16).eval()


def with_transformers(model: Any) -> Generate:
    def generate(prompts: torch.Tensor, length: int) -> int:
        ids = prompts.to(model.device)
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, min_new_tokens=length, do_sample=False
        )
        return output[:, 1 if model.config.is_encoder_decoder else ids.shape[1] :].cpu().numel()

    return generate

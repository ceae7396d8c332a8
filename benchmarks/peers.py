"""Other programs on the same work: greedy, end tokens ignored, prefill included, and no server in between."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from builder_service.sources.random import SHAPES
from enginehouse.bench import Workload

# Takes a batch of prompts and an output length, and returns how many tokens it generated.
Generate = Callable[[torch.Tensor, int], int]


def rate(generate: Generate, vocab_size: int, workload: Workload, warmup_len: int) -> float:
    """Output tokens a second, in fixed batches of the workload's concurrency."""
    prompts = torch.randint(vocab_size // 20, vocab_size * 19 // 20, (workload.requests, workload.input_len))
    batches = prompts.split(workload.concurrency)
    generate(batches[0], warmup_len)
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
        # To decode, transformers 5.17 copies an expert's weights for each token, which is unfair to it in a batch.
        grouped = mock.patch.object(model, "_optimize_model_for_decode", nullcontext, create=True)
        with grouped if len(ids) > 1 else nullcontext():
            output = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, min_new_tokens=length, do_sample=False
            )
        return output[:, 1 if model.config.is_encoder_decoder else ids.shape[1] :].cpu().numel()

    return generate


def with_ctranslate2(model: str, compute_type: str, folder: Path) -> Generate:
    import ctranslate2

    if not folder.exists():
        ctranslate2.converters.TransformersConverter(model).convert(str(folder), quantization=compute_type)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    translates = transformers.AutoConfig.from_pretrained(model).is_encoder_decoder
    engine = (ctranslate2.Translator if translates else ctranslate2.Generator)(
        str(folder), compute_type=compute_type, intra_threads=torch.get_num_threads()
    )

    def generate(prompts: torch.Tensor, length: int) -> int:
        pieces = [tokenizer.convert_ids_to_tokens(ids) for ids in prompts.tolist()]
        if translates:
            results = engine.translate_batch(
                pieces, beam_size=1, min_decoding_length=length, max_decoding_length=length
            )
            return sum(len(result.hypotheses[0]) for result in results)
        results = engine.generate_batch(pieces, min_length=length, max_length=length, include_prompt_in_result=False)
        return sum(len(result.sequences_ids[0]) for result in results)

    return generate

"""Our requests as TensorRT-LLM's. Each sampled sequence is a request of its own, so that it can end alone."""

from typing import Any

import torch
from tensorrt_llm.bindings import executor as trtllm

from model_executors.protocol import Decoding, Rows, TensorFile
from model_executors.trtllm.admission import Run
from model_executors.trtllm.lora import check_lora, content_id, pack_lora
from model_executors.trtllm.shaping import PROCESSOR_NAME
from model_executors.trtllm.support import masked_steps, needs_logits, needs_shaping
from model_formats.adapters.lora import read_lora
from model_formats.adapters.tables import read_rows
from model_formats.trtllm.engine_config import EngineConfig
from service_core.errors import InvalidArgument

# Odd and far from small numbers, so that no two pieces of any of a request's sequences share a seed.
_SEED_STRIDE = 0x9E3779B97F4A7C15


def library_request(run: Run, engine: EngineConfig, *, send_lora: bool) -> Any:
    """For the run's present piece. Without `send_lora`, the library must have the adapter already."""
    request, done = run.request, len(run.piece.earlier)
    decoding, vocab_size, prompt = request.decoding, engine.model.vocab_size, [*request.prompt, *run.piece.earlier]
    virtual = request.prompt_table.count if request.prompt_table else 0
    # It knows one end token. Longer stop words it would also match across the end of the prompt.
    stop_ids = [*decoding.end_ids[1:], *(words[0] for words in decoding.stop_sequences if len(words) == 1)]
    return trtllm.Request(
        input_token_ids=[*range(vocab_size, vocab_size + virtual), *prompt],
        max_tokens=run.piece.max_tokens,
        # Streamed beams would be repeated whole at every step.
        streaming=decoding.beam_width == 1,
        sampling_config=_sampling_config(decoding, run.index, done, vocab_size),
        output_config=_output_config(decoding, first=run.index == 0 and not done),
        end_id=decoding.end_ids[0] if decoding.end_ids else None,
        pad_id=decoding.pad_id,
        stop_words=[[token] for token in stop_ids] or None,
        bad_words=[list(words) for words in decoding.bad_sequences] or None,
        prompt_tuning_config=request.prompt_table and _table(request.prompt_table, len(prompt), engine),
        lora_config=request.lora and _lora_config(request.lora, engine, send_lora),
        logits_post_processor_name=PROCESSOR_NAME if needs_shaping(decoding, done) else None,
        encoder_input_token_ids=request.source,
        client_id=run.key,
        cache_salt_id=_salt_id(request.tenant, decoding.cache_salt),
    )


def _salt_id(tenant: str, salt: str | None) -> int | None:
    """It is part of the key of each cached block. No tenant's name has a slash."""
    return content_id(f"{tenant}/{salt or ''}") if tenant or salt else None


def _sampling_config(decoding: Decoding, index: int, done: int, vocab_size: int) -> Any:
    settings = {
        "min_tokens": masked_steps(decoding, done),
        "no_repeat_ngram_size": decoding.no_repeat_ngram_size or None,
    }
    if decoding.beam_width > 1:
        return trtllm.SamplingConfig(
            decoding.beam_width,
            num_return_sequences=decoding.n,
            length_penalty=decoding.length_penalty,
            # Without a length penalty, `never` is the same as `heuristic`.
            early_stopping=int(decoding.early_stopping == "first"),
            **settings,
        )
    if not decoding.temperature:
        # A temperature of 0 it would rewrite to 1.
        return trtllm.SamplingConfig(1, top_k=1, **settings)
    return trtllm.SamplingConfig(
        1,
        temperature=decoding.temperature,
        top_k=decoding.top_k if decoding.top_k < vocab_size else 0,
        # Even 1, since with neither this nor `top_k` it decodes greedily.
        top_p=decoding.top_p,
        min_p=decoding.min_p or None,
        top_p_decay=None if decoding.top_p_decay == 1 else decoding.top_p_decay,
        top_p_min=decoding.top_p_min or None,
        top_p_reset_ids=decoding.top_p_reset_id,
        seed=(decoding.seed + index + done * _SEED_STRIDE) % 2**64,
        **settings,
    )


def _output_config(decoding: Decoding, *, first: bool) -> Any:
    logits = needs_logits(decoding)
    return trtllm.OutputConfig(
        return_log_probs=decoding.beam_width > 1 or (decoding.logprobs is not None and not logits),
        return_context_logits=first and (decoding.context_logits or decoding.prompt_logprobs is not None),
        return_generation_logits=logits,
        exclude_input_from_output=True,
    )


def _table(table: Rows, prompt_length: int, engine: EngineConfig) -> Any:
    with table.file.reading() as path:
        rows = torch.from_numpy(read_rows(path)) / engine.model.table_scale
    if rows.shape != (table.count, engine.model.hidden_size):
        raise InvalidArgument(
            "ADAPTER_DOES_NOT_FIT",
            f"prompt_table has shape {list(rows.shape)}, and [{table.count}, {engine.model.hidden_size}] was expected.",
        )
    # Virtual ids are the same for every table, so these keep the tables' cached prefixes apart.
    extra_ids = [content_id(table.file.digest)] * table.count + [0] * prompt_length
    return trtllm.PromptTuningConfig(rows.to(getattr(torch, engine.model.dtype)).contiguous(), extra_ids)


def _lora_config(file: TensorFile, engine: EngineConfig, send: bool) -> Any:
    if not send:
        return trtllm.LoraConfig(content_id(file.digest))
    with file.reading() as path:
        lora = read_lora(path)
    check_lora(lora, engine)
    return trtllm.LoraConfig(content_id(file.digest), *pack_lora(lora, getattr(torch, engine.model.dtype)))

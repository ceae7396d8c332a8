"""llama.cpp on the same work, by its own `llama-batched-bench`, which neither samples nor makes text."""

import json
import re
import subprocess
from pathlib import Path

import torch
import transformers

from enginehouse.bench import Workload

PROGRAM = "llama-batched-bench"


def version() -> str:
    said = subprocess.run([PROGRAM, "--version"], capture_output=True, text=True, check=True).stderr
    return re.findall(r"version: (.*)", said)[0]


def write_gguf(model: str, kind: str, path: Path) -> None:
    """A Llama with matrices of that `kind`, to be timed only: it has no vocabulary, and q and k keep their order."""
    import gguf  # type: ignore[import-not-found]

    source = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    config, writer = source.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in source.named_parameters():
        stored = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
        values = gguf.quantize(tensor.numpy(force=True), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rate(path: Path, workload: Workload) -> float:
    """Output tokens a second, in fixed batches of the workload's concurrency."""
    batches, tokens = workload.requests // workload.concurrency, workload.input_len + workload.output_len
    flags = {
        "--model": path,
        "--threads": torch.get_num_threads(),
        "--ctx-size": max(workload.concurrency * tokens, 256),
        "-npp": workload.input_len,
        # The first token comes with the prompt.
        "-ntg": workload.output_len - 1,
        "-npl": ",".join([str(workload.concurrency)] * batches),
        "--output-format": "jsonl",
    }
    command = [PROGRAM, *(str(word) for flag in flags.items() for word in flag)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    seconds = [json.loads(line)["t"] for line in lines if line.startswith("{")]
    if len(seconds) != batches:
        raise RuntimeError(f"{PROGRAM} ran {len(seconds)} batches for {workload}")
    return workload.requests * workload.output_len / float(sum(seconds))

"""Whisper through gRPC, beside transformers' `generate` in-process, on the same folder and the same recordings.

    python -m benchmarks.speech [--layers 32] [--batches 1 64] [--dtype float16] [--device cuda]

The model has large-v3's shape and random weights. Each recording is 30 s of its own noise, and gives a fixed number of
tokens. The spectrogram counts on both sides, and decoding the file only on ours. Each figure is the median of
interleaved rounds. Nothing is downloaded, and the runtime needs the extra `speech`.
"""

import argparse
import io
import json
import statistics
import tempfile
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES

import enginehouse

TARGETS = {1: 5, 64: 2}
WORDS, TIMESTAMPS = 50257, 1501
SPECIAL_TOKENS = (
    *("endoftext", "startoftranscript", *LANGUAGES),
    *("translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"),
)
IDS = {name: token for token, name in enumerate(SPECIAL_TOKENS, WORDS)}
SHAPE = {"d_model": 1280, "num_mel_bins": 128}
EACH_STACK = {"attention_heads": 20, "ffn_dim": 5120}
RATE, SECONDS = 16000, 30
library: Any = transformers


def write_tokenizer(folder: Path) -> None:
    """Made-up words, and large-v3's special tokens at their own ids."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"w{number}" for number in range(len(letters), WORDS))]
    tokenizer = library.WhisperTokenizer(vocab={word: token for token, word in enumerate(words)}, merges=[])
    tokenizer.add_tokens([f"<|{name}|>" for name in SPECIAL_TOKENS], special_tokens=True)
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(TIMESTAMPS)])
    tokenizer.save_pretrained(folder)


def write_model(folder: Path, layers: int, dtype: torch.dtype, device: str) -> Any:
    own, end, vocab_size = EACH_STACK | {"layers": layers}, IDS["endoftext"], IDS["notimestamps"] + 1 + TIMESTAMPS
    stacks = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in own.items()}
    ids = {f"{role}_token_id": end for role in ("bos", "eos", "pad")}
    ids["decoder_start_token_id"] = IDS["startoftranscript"]
    config = library.WhisperConfig(vocab_size=vocab_size, **SHAPE, **stacks, **ids)
    with torch.device(device):
        model = library.WhisperForConditionalGeneration(config).to(dtype).eval()
    model.generation_config = library.GenerationConfig(
        **ids,
        max_length=config.max_target_positions,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": IDS[code] for code in LANGUAGES},
        task_to_id={task: IDS[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=IDS["notimestamps"],
        begin_suppress_tokens=[end],
        # Random weights would write timestamps, after which the peer hears the rest of the window again.
        suppress_tokens=list(range(end + 1, vocab_size)),
    )
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def as_wav(samples: Any) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes((samples * 32767).astype("<i2").tobytes())
    return file.getvalue()


def time_ours(client: enginehouse.Client, sounds: Any, tokens: int) -> float:
    def hear(file: bytes) -> int:
        return len(
            client.generate("whisper", audio=file, language="en", min_tokens=tokens, max_tokens=tokens).token_ids
        )

    files, started = list(map(as_wav, sounds)), time.perf_counter()
    with ThreadPoolExecutor(len(files)) as threads:
        if set(threads.map(hear, files)) != {tokens}:
            raise RuntimeError("A transcript of ours has another length")
    return time.perf_counter() - started


def time_peer(model: Any, extractor: Any, sounds: Any, tokens: int) -> float:
    started = time.perf_counter()
    features = extractor(list(sounds), sampling_rate=RATE, return_tensors="pt", device=str(model.device)).input_features
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    if model.generate(features.to(model.device, model.dtype), language="en", **lengths).cpu().shape[1] != tokens:
        raise RuntimeError("The peer's transcripts have another length")
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--batches", type=int, nargs="+", default=list(TARGETS))
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    random, tokens = np.random.default_rng(0), arguments.tokens
    device = torch.cuda.get_device_name() if arguments.device == "cuda" else "cpu"
    with tempfile.TemporaryDirectory() as scratch, enginehouse.local(Path(scratch, "home")) as client:
        folder = Path(scratch, "source")
        peer = write_model(folder, arguments.layers, getattr(torch, arguments.dtype), arguments.device)
        extractor = library.WhisperFeatureExtractor(SHAPE["num_mel_bins"])
        # The peer needs room for its own cache.
        memory: Any = {"memory_fraction": 0.45} if arguments.device == "cuda" else {}
        client.load("whisper", client.build(folder, "whisper", verify=False).wait(), device=arguments.device, **memory)

        def both(batch: int) -> tuple[float, float]:
            sounds = random.uniform(-0.3, 0.3, (batch, RATE * SECONDS)).astype(np.float32)
            return time_ours(client, sounds, tokens), time_peer(peer, extractor, sounds, tokens)

        for batch in arguments.batches:
            both(batch)
        for batch in arguments.batches:
            rounds = [both(batch) for _ in range(arguments.rounds)]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            seconds = {"seconds": round(ours, 3), "peer_seconds": round(theirs, 3)}
            ratio = {"ratio": round(theirs / ours, 2), "target": TARGETS.get(batch)}
            print(json.dumps({"device": device, "batch": batch, **seconds, **ratio}), flush=True)


if __name__ == "__main__":
    main()

"""Embeddings through gRPC, beside sentence-transformers in-process, on the same folder and the same texts.

    python -m benchmarks.embeddings [--layers 24] [--texts 16384] [--dtype bfloat16] [--device cuda]

The model has BERT-large's shape and random weights. Lengths are log-normal, with a median of 96 tokens and at most
512. Tokenizing counts on both sides. The peer gets all texts at once, which lets it sort them by length, and runs at
each of several batch sizes, of which its best counts. Each figure is the median of interleaved rounds.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

import enginehouse

TARGET = 1.5
SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "vocab_size": 30522}
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
PEER_BATCHES = (32, 128, 512)
CALL_TEXTS, CALLS_AT_ONCE = 256, 8
# Rounding to bfloat16 leaves the two sides nearer than this.
LEAST_COSINE = 0.995


def write_model(folder: Path, layers: int, dtype: torch.dtype) -> list[str]:
    """Returns the words of its vocabulary, each of which is one token."""
    words = [np.base_repr(36**4 + number, 36).lower() for number in range(SHAPE["vocab_size"] - len(SPECIAL_TOKENS))]
    config = transformers.AutoConfig.for_model("bert", **SHAPE, num_hidden_layers=layers)
    model: Any = transformers.AutoModel.from_config(config)
    model.to(dtype).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, *words]))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer", "model_max_length": 512}')
    return words


def mixed_texts(words: list[str], count: int) -> tuple[list[str], int]:
    """Also gives their number of tokens."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(96), 0.8, count).clip(8, 512).astype(int)
    texts = [" ".join(words[index] for index in random.integers(len(words), size=length - 2)) for length in lengths]
    return texts, int(lengths.sum())


def served(client: enginehouse.Client, texts: list[str]) -> Any:
    calls = [texts[first : first + CALL_TEXTS] for first in range(0, len(texts), CALL_TEXTS)]
    with ThreadPoolExecutor(CALLS_AT_ONCE) as threads:
        return np.concatenate(list(threads.map(partial(client.embed, "bert"), calls)))


def seconds(embed: Callable[[list[str]], Any], texts: list[str]) -> float:
    started = time.perf_counter()
    embed(texts)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--texts", type=int, default=16384)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    dtype = getattr(torch, arguments.dtype)
    with tempfile.TemporaryDirectory() as scratch, enginehouse.local(Path(scratch, "home")) as client:
        folder = Path(scratch, "source")
        texts, tokens = mixed_texts(write_model(folder, arguments.layers, dtype), arguments.texts)
        client.load("bert", client.build(folder, "bert", verify=False).wait(), device=arguments.device)
        peer = SentenceTransformer(str(folder), device=arguments.device, model_kwargs={"dtype": dtype})
        contenders: dict[str, Callable[[list[str]], Any]] = {"enginehouse": partial(served, client)}
        contenders |= {f"peer, batch {size}": partial(peer.encode, batch_size=size) for size in PEER_BATCHES}
        # All texts, since attention libraries plan each new shape once.
        ours, *theirs = (torch.tensor(embed(texts)).float() for embed in contenders.values())
        if (cosine := torch.cosine_similarity(ours, theirs[0]).min().item()) < LEAST_COSINE:
            raise RuntimeError(f"The embeddings differ: the least cosine is {cosine}")
        rounds = [{name: seconds(embed, texts) for name, embed in contenders.items()} for _ in range(arguments.rounds)]
    rates = {name: len(texts) / statistics.median(each[name] for each in rounds) for name in contenders}
    own, *others = rates.values()
    device = torch.cuda.get_device_name() if arguments.device == "cuda" else "cpu"
    report = {"device": device, "tokens": tokens, "least_cosine": round(cosine, 5), "target": TARGET}
    report |= {"texts_per_second": {name: round(rate, 1) for name, rate in rates.items()}}
    print(json.dumps(report | {"ratio": round(own / max(others), 2)}, indent=2))


if __name__ == "__main__":
    main()

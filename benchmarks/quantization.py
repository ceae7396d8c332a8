"""What each kind of quantization costs a real model: perplexity, and agreement with its unquantized self.

    python -m benchmarks.quantization [SOURCE] [--text FILE] [--device cuda]

The default text is Python's language reference, which ships with Python.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor

from benchmarks.kernels import Case, make_batch
from builder_service.calibrate.calibration import measure_ranges
from builder_service.calibrate.quantize import quantize
from builder_service.convert import plan_conversion
from builder_service.verify.prompts import encode
from model_executors.native.model import load_transformer
from service_core.options.build import BuildOptions

VARIANTS: dict[str, dict[str, Any]] = {
    "none": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8 cache": {"kv_cache_quantization": "fp8"},
    "fp8": {"quantization": "fp8"},
    "fp8, fp8 cache": {"quantization": "fp8", "kv_cache_quantization": "fp8"},
}
WINDOWS = 8
WINDOW_TOKENS = 512


def build(source: Path, options: BuildOptions, artifact: Path) -> None:
    conversion = plan_conversion(source, options)
    conversion.write(artifact)
    quantize(artifact / "checkpoint", options, partial(measure_ranges, artifact, (), conversion.limits))


def spread_windows(artifact: Path, text: str) -> Tensor:
    ids = torch.tensor(encode(artifact, [text])[0])
    if len(ids) < WINDOWS * WINDOW_TOKENS:
        raise SystemExit(f"The text has {len(ids)} tokens; it needs {WINDOWS * WINDOW_TOKENS}.")
    return ids.unfold(0, WINDOW_TOKENS, len(ids) // WINDOWS)[:WINDOWS]


def log_probabilities(artifact: Path, windows: Tensor, device: torch.device) -> Tensor:
    """Of the token after each one but a window's last."""
    model = load_transformer(artifact / "checkpoint", device, max_positions=WINDOW_TOKENS)
    batch, cache = make_batch(model, Case("prefill", 1, WINDOW_TOKENS))
    results = []
    for window in windows:
        batch.token_ids.copy_(window)
        results.append(model.logits(model.decode(batch, cache)[:-1]).float().log_softmax(-1).cpu())
    return torch.cat(results)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a decoder-only model")
    parser.add_argument("--text", type=Path, metavar="FILE")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    source = Path(arguments.source)
    if not source.exists():
        source = Path(snapshot_download(arguments.source, allow_patterns=["*.json", "*.safetensors", "*.model"]))
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else "\n".join(topics.values())
    print("| Quantization | Perplexity | Top-1 agreement | KL, nats a token |\n|---|---|---|---|")
    exact = None
    for name, settings in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            build(source, BuildOptions(dtype=arguments.dtype, **settings), Path(folder))
            windows = spread_windows(Path(folder), text)
            scores = log_probabilities(Path(folder), windows, arguments.device)
        exact = scores if exact is None else exact
        perplexity = (-scores.gather(1, windows[:, 1:].reshape(-1, 1)).mean()).exp()
        agreement = (scores.argmax(1) == exact.argmax(1)).float().mean()
        divergence = (exact - scores).mul_(exact.exp()).sum(1).mean()
        print(f"| {name} | {perplexity:.2f} | {agreement:.1%} | {divergence:.3f} |", flush=True)


if __name__ == "__main__":
    main()

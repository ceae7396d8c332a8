"""What each kind of quantization costs a real model: perplexity, and agreement with its unquantized self.

    python -m benchmarks.quantization [SOURCE] [--text FILE] [--device cuda] [--only NAME...]

The default text is Python's language reference, which ships with Python. The variant `llm-compressor` is that library's
GPTQ on our calibration texts, read as a source. It needs the library, and runs only when it is named.
"""

import argparse
import math
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from huggingface_hub import hf_hub_download, model_info
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.kernels import Case, make_batch
from builder_service.calibrate.calibration import gptq_prompts, measure_ranges
from builder_service.calibrate.quantize import quantize
from builder_service.convert import plan_conversion
from builder_service.sources import wanted_files
from builder_service.verify.prompts import encode
from model_executors.native.model import load_transformer
from service_core.options.build import BuildOptions

VARIANTS: dict[str, dict[str, Any]] = {
    "none": {},
    "int8": {"quantization": "int8"},
    "int8-dynamic": {"quantization": "int8-dynamic"},
    "int4": {"quantization": "int4"},
    "int4-gptq": {"quantization": "int4-gptq"},
    "fp8-dynamic": {"quantization": "fp8-dynamic"},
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


def with_llm_compressor(source: Path, folder: Path) -> Path:
    """With zero points and in groups of 128, as ours, or in smaller ones where 128 does not divide the columns."""
    from datasets import Dataset  # type: ignore[import-not-found]
    from llmcompressor import oneshot  # type: ignore[import-not-found]
    from llmcompressor.modifiers.gptq import GPTQModifier  # type: ignore[import-not-found]

    conversion = plan_conversion(source, BuildOptions())
    conversion.write(folder / "floats")
    prompts = gptq_prompts(folder / "floats", conversion.spec, ())
    texts = Dataset.from_dict({"input_ids": prompts, "attention_mask": [[1] * len(ids) for ids in prompts]})
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    matrices = (module for module in model.model.modules() if isinstance(module, torch.nn.Linear))
    group = math.gcd(128, *(matrix.in_features for matrix in matrices))
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": group}
    recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
    oneshot(model=model, dataset=texts, recipe=recipe, num_calibration_samples=len(prompts))
    model.save_pretrained(folder / "packed", save_compressed=True)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder / "packed")
    return folder / "packed"


def spread_windows(artifact: Path, text: str) -> Tensor:
    ids = torch.tensor(encode(artifact, [text])[0])
    if len(ids) < WINDOWS * WINDOW_TOKENS:
        raise SystemExit(f"The text has {len(ids)} tokens; it needs {WINDOWS * WINDOW_TOKENS}.")
    return ids.unfold(0, WINDOW_TOKENS, len(ids) // WINDOWS)[:WINDOWS]


@torch.inference_mode()
def log_probabilities(artifact: Path, windows: Tensor, device: torch.device) -> Tensor:
    """Of the token after each one but a window's last."""
    model = load_transformer(artifact / "checkpoint", device, max_positions=WINDOW_TOKENS)
    batch, cache = make_batch(model, Case("prefill", 1, WINDOW_TOKENS))
    results = []
    for window in windows:
        batch.token_ids.copy_(window)
        results.append(model.logits(model.decode(batch, cache)[:-1]).float().log_softmax(-1).cpu())
    return torch.cat(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a decoder-only model")
    parser.add_argument("--text", type=Path, metavar="FILE")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--only", nargs="+", choices=[*VARIANTS, "llm-compressor"], default=list(VARIANTS))
    arguments = parser.parse_args()
    source = Path(arguments.source)
    if not source.exists():
        names = wanted_files([file.rfilename for file in model_info(arguments.source).siblings or ()])
        source = Path({name: hf_hub_download(arguments.source, name) for name in names}["config.json"]).parent
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else "\n".join(topics.values())
    print("| Quantization | Perplexity | Top-1 agreement | KL, nats a token |\n|---|---|---|---|")
    exact = None
    for name in dict.fromkeys(["none", *arguments.only]):
        with tempfile.TemporaryDirectory() as folder:
            given = source if name in VARIANTS else with_llm_compressor(source, Path(folder))
            build(
                given, BuildOptions(dtype=arguments.dtype, **VARIANTS.get(name, {})), artifact := Path(folder, "built")
            )
            windows = spread_windows(artifact, text)
            scores = log_probabilities(artifact, windows, arguments.device)
        exact = scores if exact is None else exact
        perplexity = (-scores.gather(1, windows[:, 1:].reshape(-1, 1)).mean()).exp()
        agreement = (scores.argmax(1) == exact.argmax(1)).float().mean()
        divergence = (exact - scores).mul_(exact.exp()).sum(1).mean()
        print(f"| {name} | {perplexity:.2f} | {agreement:.1%} | {divergence:.3f} |", flush=True)


if __name__ == "__main__":
    main()

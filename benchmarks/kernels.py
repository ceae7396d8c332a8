"""Time whole forward passes of the native transformer on a GPU, without scheduler, sampler or gRPC.

    python -m benchmarks.kernels [--profile] [--json FILE] [MODEL ...]

Each step is replayed as a CUDA graph over random weights and a cache of random keys and values.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

from builder_service.convert import plan_conversion
from model_executors.native.kernels.batch import Batch
from model_executors.native.model import KvCache, Transformer, load_transformer
from model_formats.checkpoint.writer import write_stack
from service_core.options.build import BuildOptions

SOURCE_TOKENS = 128
MAX_POSITIONS = 8192


class Case(NamedTuple):
    kind: str  # "decode", "prefill" or "encode"
    sequences: int
    context: int


def decodes(context: int, *batches: int) -> list[Case]:
    return [Case("decode", batch, context) for batch in batches]


PROMPT_CASES = [Case("prefill", 1, 2048), Case("prefill", 4, 2048)]
LLAMA_CASES = [
    *decodes(192, 1, 8, 64, 256, 1024),
    *decodes(1500, 1, 256),
    *(Case("prefill", sequences, context) for sequences, context in [(1, 128), (64, 128), (1, 8192)]),
    *PROMPT_CASES,
]
WEIGHT_ONLY_CASES = [*decodes(192, 1, 16, 32, 64, 256, 1024), Case("prefill", 1, 128), *PROMPT_CASES]
EXPERT_CASES = [*decodes(192, 1, 32, 1024), Case("prefill", 4, 2048)]
FP8 = {"quantization": "fp8", "kv_cache_quantization": "fp8"}
MODELS: dict[str, tuple[str, dict[str, Any], list[Case]]] = {
    "8b-bf16": ("llama-3.1-8b", {}, LLAMA_CASES),
    "8b-fp8": ("llama-3.1-8b", FP8, LLAMA_CASES),
    "8b-fp8-block": ("llama-3.1-8b-fp8-block", {"kv_cache_quantization": "fp8"}, LLAMA_CASES),
    "8b-int8": ("llama-3.1-8b", {"quantization": "int8"}, WEIGHT_ONLY_CASES),
    "8b-int4": ("llama-3.1-8b", {"quantization": "int4"}, WEIGHT_ONLY_CASES),
    "70b-int4": ("llama-3.1-70b", {"quantization": "int4"}, decodes(192, 1, 16, 32, 64)),
    "a3b-bf16": ("qwen3-30b-a3b", {}, EXPERT_CASES),
    "a3b-fp8": ("qwen3-30b-a3b", FP8, EXPERT_CASES),
    "8x7b-fp8": ("mixtral-8x7b", FP8, EXPERT_CASES),
    "flan-t5-large": ("flan-t5-large", {}, [*decodes(64, 1, 256), Case("encode", 1, 128), Case("encode", 64, 128)]),
}


def load(name: str) -> Transformer:
    shape, options, _ = MODELS[name]
    spec = plan_conversion(f"random:{shape}", BuildOptions(dtype="bfloat16", **options)).spec
    with tempfile.TemporaryDirectory() as folder:
        for subfolder, stack in spec.stacks.items():
            write_stack(Path(folder, subfolder), stack, {})
        return load_transformer(Path(folder), torch.device("cuda"), max_positions=MAX_POSITIONS)


def make_batch(model: Transformer, case: Case) -> tuple[Batch, KvCache]:
    """A step in which all sequences are alike, and a cache in which their pages are scattered."""
    cache = model.reserved_cache(case.sequences, case.context, SOURCE_TOKENS)
    each = 1 if case.kind == "decode" else case.context
    tokens = case.sequences * each
    starts = torch.arange(0, 0 if case.kind == "decode" else tokens, model.tile_size)

    def placed(values: torch.Tensor) -> torch.Tensor:
        return values.to(model.device, torch.int32).contiguous()

    batch = Batch(
        token_ids=placed(torch.randint(model.vocab_size, (tokens,))),
        positions=placed(torch.arange(case.context - each, case.context).repeat(case.sequences)),
        rows=placed(torch.arange(1, case.sequences + 1).repeat_interleave(each)),
        source_lens=cache.source_lens,
        decode_lens=placed(torch.full((tokens if case.kind == "decode" else 0,), case.context)),
        tiles=placed(torch.stack([starts, torch.full_like(starts, model.tile_size)], 1)),
    )
    return batch, cache


def make_step(model: Transformer, case: Case) -> Callable[[], object]:
    batch, cache = make_batch(model, case)
    for need in model.cache_needs.values():
        data = cache.pages(need).data
        data.copy_(torch.randn(data.shape, dtype=model.dtype, device=model.device))
    if case.kind == "encode":
        return lambda: model.encode(batch, cache)
    each = len(batch.rows) // case.sequences
    return lambda: model.logits(model.decode(batch, cache)[each - 1 :: each])


def capture(step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    result = step()
    if isinstance(result, torch.Tensor) and not 0.1 < result.float().std().item() < 100:
        raise ArithmeticError("The logits are not of a realistic size, so the time would mean nothing")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


def milliseconds(graph: torch.cuda.CUDAGraph, repeats: int = 10) -> float:
    """The median of back-to-back replays, after two that warm up."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 2)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in pairwise(events[1:])))


def profile(graph: torch.cuda.CUDAGraph) -> dict[str, float]:
    """Milliseconds by kernel. Launches overlap, so each kernel counts from the end of the one before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        graph.replay()
        torch.cuda.synchronize()
    kernels = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    times: dict[str, float] = {}
    clock = min(kernel.time_range.start for kernel in kernels)
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.end):
        times[kernel.name[:40]] = times.get(kernel.name[:40], 0) + (kernel.time_range.end - clock) / 1000
        clock = kernel.time_range.end
    return {name: round(times[name], 3) for name in sorted(times, key=times.__getitem__, reverse=True)[:10]}


def measure(name: str, model: Transformer, case: Case, with_profile: bool) -> dict[str, Any]:
    step = make_step(model, case)  # owns the memory that the graph reads
    graph = capture(step)
    elapsed = milliseconds(graph)
    tokens = case.sequences * (1 if case.kind == "decode" else case.context)
    row = {"model": name, **case._asdict(), "ms": round(elapsed, 3), "tokens_per_s": round(1000 * tokens / elapsed)}
    return row | {"kernels": profile(graph)} if with_profile else row


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; all by default")
    parser.add_argument("--profile", action="store_true", help="also give the time of each kernel")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    rows = []
    for name in arguments.models or MODELS:
        model = load(name)
        for case in MODELS[name][2]:
            rows.append(measure(name, model, case, arguments.profile))
            print(*rows[-1].values(), flush=True)
        del model
    if arguments.json:
        arguments.json.write_text(json.dumps({"device": torch.cuda.get_device_name(), "steps": rows}, indent=2))


if __name__ == "__main__":
    main()

"""Drives a `Transformer` through chunked prefill, mixed steps and cached decode."""

import random

import torch

from builder_service.calibrate.calibration import measure_ranges
from builder_service.calibrate.quantize import needs_quantizing, quantize
from builder_service.convert import plan_conversion
from model_formats.checkpoint.spec_file import read_spec
from service_core.options.build import BuildOptions
from tests.support.batches import make_batch


def convert(source, artifact, **options):
    plan_conversion(source, BuildOptions(**options)).write(artifact, lambda done, total: None)
    return artifact / "checkpoint"


def build(source, artifact, dtype="float32", **settings):
    """Convert and quantize."""
    options = BuildOptions(dtype=dtype, **settings)
    conversion = plan_conversion(source, options)
    conversion.write(artifact)
    checkpoint = artifact / "checkpoint"
    quantize(checkpoint, options, lambda: measure_ranges(artifact, options.calibration_prompts, conversion.limits))
    assert needs_quantizing(conversion.spec, options) and not needs_quantizing(read_spec(checkpoint), options)
    return checkpoint


def token_lists(*lengths, seed=0):
    draw = random.Random(seed)
    return [[draw.randrange(5, 250) for _ in range(length)] for length in lengths]


@torch.inference_mode()
def all_logits(model, sequences, sources=(), chunk=140, decoded=3):
    """The logits at every position of each sequence, whose last `decoded` tokens go one at a time."""
    source_lens = [len(source) for source in sources]
    cache = model.reserved_cache(len(sequences), max(map(len, sequences)), max(source_lens, default=0))
    cache.memory.fill_(255)  # NaN in every type: pages are reused dirty
    if sources:
        cache.source_lens[1:] = torch.tensor(source_lens)
        runs = [(row, 0, length) for row, length in enumerate(source_lens, 1)]
        model.encode(make_batch(cache, runs=runs, ids=sources, padding=1), cache)
    done, logits = [0] * len(sequences), [[] for _ in sequences]
    while done != [len(sequence) for sequence in sequences]:
        decodes, runs = [], []
        for row, (sequence, at) in enumerate(zip(sequences, done, strict=True), 1):
            if at < len(sequence) - decoded:
                runs.append((row, at, min(at + chunk, len(sequence) - decoded)))
            elif at < len(sequence):
                decodes.append((row, at))
        batch = make_batch(cache, decodes, runs, sequences, padding=1 if runs else 0)
        step = model.logits(model.decode(batch, cache)).float().cpu()
        assert step.isfinite().all()
        for index in range(len(sequences)):
            logits[index].append(step[batch.rows.cpu() == index + 1])
            done[index] += len(logits[index][-1])
    return [torch.cat(parts) for parts in logits]

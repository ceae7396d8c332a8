"""The load check: each load replays the verified artifact's sample, and refuses to serve on a gross mismatch.

A build is verified on one machine. This guards the GPUs, drivers and library versions that it is served on.
"""

import gc
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from importlib import metadata
from pathlib import Path
from statistics import median_low

import numpy as np
from msgspec.structs import replace

import model_executors
from model_executors.pooled_probes import pooled_errors
from model_executors.probes import Answer, Logits, run_probes
from model_executors.protocol import Decoding, Executor
from model_formats.checkpoint.spec_file import read_spec
from model_formats.spec.stack import ModelSpec
from service_core.errors import FailedPrecondition, InvalidArgument
from service_core.hardware.machine import visible_gpus
from service_core.logs import load_phase
from service_core.options.build import Limits
from service_core.options.load import LoadOptions
from service_core.store.load_sample import LoadSample, Position, Probe, Run

_TOP_LOGITS = 8
# In units of the logits' spread. Unrelated logits differ by 2 or more.
_LEAST_TOLERANCE = {"float32": 0.05, "float16": 0.25, "bfloat16": 0.25, "fp8": 0.6}
# Two devices round independently, and each may round worse than the one that was measured.
_NOISE_FACTOR = 4
# A batch of one takes kernels of its own, so this many of the runs are repeated alone.
_RUNS_ALONE = 2
_CACHE_TOKENS = 1024


def record(
    spec: ModelSpec, backend: str, device: str, answers: Sequence[tuple[Probe, Logits]], noise: float = 0.0
) -> LoadSample:
    """`answers` have the logits of greedy tokens. `noise` is how far rounding moves them, if that was measured."""
    runs = [Run(probe, [_position(row[: spec.decoder.vocab_size]) for row in logits]) for probe, logits in answers]
    return sample_of(spec, backend, device, runs, noise)


def sample_of(spec: ModelSpec, backend: str, device: str, runs: list[Run], noise: float) -> LoadSample:
    spread = median_low(position.spread for run in runs for position in run.positions)
    precision = "fp8" if rounds_activations(spec) else spec.decoder.dtype
    tolerance = max(_LEAST_TOLERANCE[precision], _NOISE_FACTOR * noise / spread)
    return LoadSample(runs=runs, tolerance=tolerance, only_for=_particulars(spec, backend, device))


def rounds_activations(spec: ModelSpec) -> bool:
    """Whether the loss of its quantization differs from device to device."""
    return any(
        stack.fp8_cache or any(each.rounds_inputs for each in stack.weight_formats) for stack in spec.stacks.values()
    )


def open_checked(
    backend: str, folder: Path, limits: Limits, options: LoadOptions, sample: LoadSample | None
) -> tuple[Executor, str]:
    """The executor, and what was done to check it."""

    def opened(options: LoadOptions) -> Executor:
        return model_executors.open_executor(backend, folder, limits, options)

    if options.load_check is False or sample is None:
        return opened(options), _skipped(options)
    spec, longest = (
        read_spec(folder / "checkpoint"),
        max(len(run.probe.prompt) + len(run.positions) for run in sample.runs),
    )
    # Sinks also reach into the windows that the model has of its own.
    own_windows = spec.decoder.windows if options.sink_tokens else []
    if any((window or longest) < longest for window in (options.attention_window, *own_windows)):
        # These options would change the sample's logits, and they are part of the graphs.
        memory = model_executors.BACKENDS[backend].least_memory(limits, _CACHE_TOKENS)
        with closing(opened(replace(options, attention_window=None, sink_tokens=0, **memory))) as plain:
            outcome = _check(plain, backend, spec, sample)
        del plain
        gc.collect()
        return opened(options), outcome
    with ExitStack() as unless_passed:
        executor = unless_passed.enter_context(closing(opened(options)))
        outcome = _check(executor, backend, spec, sample)
        unless_passed.pop_all()
    return executor, outcome


def check_again(executor: Executor, backend: str, folder: Path, options: LoadOptions, sample: LoadSample | None) -> str:
    """For an executor without an `attention_window`, which has taken the weights of the artifact in `folder`."""
    if options.load_check is False or sample is None:
        return _skipped(options)
    return _check(executor, backend, read_spec(folder / "checkpoint"), sample)


def _skipped(options: LoadOptions) -> str:
    if options.load_check is False:
        return "skipped: load_check is off"
    return "skipped: the artifact has no sample, since it was not verified or is older than 0.2"


@load_phase("load check")
def _check(executor: Executor, backend: str, spec: ModelSpec, sample: LoadSample) -> str:
    capabilities = executor.capabilities
    if sample.only_for not in ("", _particulars(spec, backend, capabilities.device)):
        return f"skipped: the sample holds only for {sample.only_for}"
    if not (spec.decoder.pooler or {"generation_logits", "forced_first_id"} <= capabilities.fields):
        return f"skipped: as loaded, {backend} gives no logits"
    runs = [run for run in sample.runs if _fits(run, capabilities.limits)]
    errors: dict[str, list[float]] = defaultdict(list)
    batches = [("decoding a batch", runs), *(("decoding alone", [run]) for run in runs[:_RUNS_ALONE])]
    if spec.decoder.pooler:
        errors["pooling"], batches = pooled_errors(executor, runs), []
    for phase, batch in batches:
        for run, answer in _replay(executor, spec, batch):
            first, *later = _errors(run, answer, spec.decoder.vocab_size)
            errors["prefill"].append(first)
            errors[phase] += later
    # Single positions are far off on any two devices, as when a router picks another expert.
    typical = {phase: median_low(found) for phase, found in errors.items() if found}
    if not typical:
        return "skipped: the sample does not fit the limits of this load"
    phase = max(typical, key=typical.__getitem__)
    if not typical[phase] <= sample.tolerance:
        raise FailedPrecondition(
            "LOAD_CHECK_FAILED",
            f"On {capabilities.device}, the {backend} backend does not compute what was verified: in {phase} its "
            f"logits differ by {typical[phase]:.2g} of their spread, and rounding explains {sample.tolerance:.2g}. "
            "Please report this, with the output of `enginehouse doctor`. load_check=false serves it all the same.",
        )
    count = sum(map(len, errors.values()))
    return f"passed: at {count} positions, logits differ from the verified ones by {typical[phase]:.2g} of their spread"


def _replay(executor: Executor, spec: ModelSpec, runs: list[Run]) -> list[tuple[Run, Answer]]:
    """The first token is forced, so that a near tie there still leaves a decoded position to compare."""
    probes = [
        (
            run.probe,
            Decoding(
                max_tokens=len(run.positions), forced_first_id=run.positions[0].top_ids[0], generation_logits=True
            ),
        )
        for run in runs
    ]
    try:
        return list(zip(runs, run_probes(executor, probes, spec.decoder.encoder_hidden_size), strict=True))
    except InvalidArgument as error:
        if error.reason != "LIMIT_EXCEEDED":
            raise
        return []


def _errors(run: Run, answer: Answer, vocab_size: int) -> Iterator[float]:
    """Up to the first token that differs, after which the two sequences are no longer the same input."""
    for position, token, row in zip(run.positions, answer.generated, answer.logits, strict=True):
        found = row[position.top_ids] - row[:vocab_size].mean()
        error = float(np.sqrt(np.mean(np.square(found - position.top_logits)))) / position.spread
        # NaN is greater than nothing, so any other phase would outrank it.
        yield math.inf if math.isnan(error) else error
        if token != position.top_ids[0]:
            return


def _position(row: Logits) -> Position:
    top = np.argsort(-row, kind="stable")[:_TOP_LOGITS]
    centred = (row[top] - row.mean()).astype(np.float64)
    return Position(top.tolist(), centred.round(4).tolist(), max(float(row.std()), 0.01))


def _fits(run: Run, limits: Limits) -> bool:
    probe = run.probe
    inputs = probe.feature_rows or len(probe.source or probe.prompt)
    return inputs <= limits.max_input_len and len(probe.prompt) + len(run.positions) <= limits.max_seq_len


def _particulars(spec: ModelSpec, backend: str, device: str) -> str:
    """What decides the logits besides the artifact."""
    if spec.decoder.random_weights:
        card = "the CPU" if device.startswith("cpu") else " or ".join(sorted({gpu.name for gpu in visible_gpus()}))
        return f"random weights that torch {metadata.version('torch')} draws on {card}"
    # Each backend rounds weights in its own way, and chooses LongRoPE's factors by its own rule.
    if spec.decoder.long_rope or any(stack.quantized for stack in spec.stacks.values()):
        return f"the {backend} backend"
    return ""

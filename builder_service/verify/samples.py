"""Generates from an artifact, and keeps the logits."""

import gc
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from model_executors import BACKENDS, open_executor
from model_executors.protocol import Decoding, Executor, Output, Request, Rows, TensorFile
from model_formats.checkpoint.spec_file import read_spec
from model_formats.generation_defaults import GenerationDefaults, read_defaults
from model_formats.spec.stack import ModelSpec
from service_core.digests import digest_file
from service_core.options.build import Limits
from service_core.options.load import LoadOptions
from service_core.options.validation import checked


@dataclass(frozen=True, kw_only=True)
class Subject:
    """An artifact laid out in a folder."""

    folder: Path
    backend: str
    limits: Limits
    device: str = "auto"

    @property
    def spec(self) -> ModelSpec:
        return read_spec(self.folder / "checkpoint")

    @property
    def generation(self) -> GenerationDefaults:
        return read_defaults(self.folder)


@dataclass(frozen=True, kw_only=True)
class Sample:
    # What the encoder read, or for a decoder that has none, the states that stood in for its output.
    source: list[int] | None
    encoder_output: torch.Tensor | None
    prompt: list[int]
    generated: list[int]
    # The rows of the last positions of `inputs`: those of the prompt if the executor gives them, and then one for
    # each generated token.
    logits: torch.Tensor
    # Why the executor took the CPU, unless it was told to.
    why_cpu: str = ""

    @property
    def inputs(self) -> list[int]:
        return (self.prompt + self.generated)[:-1]


def run_samples(subject: Subject, prompts: Sequence[list[int]], new_tokens: int) -> list[Sample]:
    """Decode all prompts greedily in one batch. The executor's memory is free again afterwards."""
    try:
        with tempfile.TemporaryDirectory(dir=subject.folder.parent) as folder:
            return _run(subject, prompts, new_tokens, Path(folder))
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def _run(subject: Subject, prompts: Sequence[list[int]], new_tokens: int, folder: Path) -> list[Sample]:
    spec = subject.spec
    options = _load_options(subject, [len(prompt) + new_tokens for prompt in prompts])
    with closing(open_executor(subject.backend, subject.folder, subject.limits, options)) as executor:
        # An engine that was built elsewhere may give no logits, and can then only be smoke tested.
        fields = executor.capabilities.fields
        logits = "generation_logits" in fields
        decoding = Decoding(
            max_tokens=new_tokens, generation_logits=logits, context_logits=logits and "context_logits" in fields
        )
        states = [_stand_in_states(spec, prompt) for prompt in prompts]
        requests = [
            _request(index, subject, prompt, decoding, _as_rows(states[index], folder / f"{index}.safetensors"))
            for index, prompt in enumerate(prompts)
        ]
        outputs = _complete(executor, requests)
    why_cpu = executor.capabilities.device_reason
    return [_sample(request, states[request.id], outputs[request.id], why_cpu) for request in requests]


def _load_options(subject: Subject, lengths: list[int]) -> LoadOptions:
    """The least memory that runs sequences of these lengths together."""
    limits = subject.limits
    page = limits.tokens_per_block or 64
    tokens = 2 * sum(length + 2 * page for length in lengths)
    options = {
        "device": subject.device,
        "max_batch_size": min(len(lengths), limits.max_batch_size),
        **BACKENDS[subject.backend].least_memory(limits, tokens),
        "lora_slots": 1 if limits.max_lora_rank else None,
        "prefix_reuse": False,
    }
    return checked(options, LoadOptions)


def _request(index: int, subject: Subject, prompt: list[int], decoding: Decoding, states: Rows | None) -> Request:
    if not subject.spec.decoder.cross_attention:
        return Request(id=index, prompt=prompt, decoding=decoding)
    start = [subject.generation.decoder_start_id or 0]
    return Request(id=index, prompt=start, decoding=decoding, source=None if states else prompt, encoder_output=states)


def _stand_in_states(spec: ModelSpec, prompt: list[int]) -> torch.Tensor | None:
    width = spec.decoder.encoder_hidden_size
    if spec.encoder or width is None:
        return None
    # Rounded, so that every dtype holds them exactly.
    states = torch.randn(len(prompt), width, generator=torch.Generator().manual_seed(len(prompt)))
    return (states * 16).round() / 16


def _as_rows(states: torch.Tensor | None, path: Path) -> Rows | None:
    if states is None:
        return None
    save_file({"rows": states}, path)
    return Rows(TensorFile(digest_file(path), str(path)), len(states))


def _complete(executor: Executor, requests: Sequence[Request]) -> list[list[Output]]:
    executor.submit(requests)
    outputs: list[list[Output]] = [[] for _ in requests]
    while not all(own and own[-1].final for own in outputs):
        for output in executor.poll(1.0):
            if output.details and output.details.failure:
                raise output.details.failure.error()
            outputs[output.request_id].append(output)
    return outputs


def _sample(request: Request, states: torch.Tensor | None, outputs: list[Output], why_cpu: str) -> Sample:
    details = [output.details for output in outputs if output.details]
    context = [_take_rows(one.context_logits) for one in details if one.context_logits]
    generation = [_take_rows(one.generation_logits) for one in details if one.generation_logits]
    # The prompt's last row is also the first generated token's.
    rows = [torch.cat(context)[:-1], *generation] if context else generation
    return Sample(
        source=request.source,
        encoder_output=states,
        prompt=request.prompt,
        generated=[token for output in outputs for token in output.token_ids],
        logits=torch.cat(rows) if rows else torch.empty(0, 0),
        why_cpu=why_cpu,
    )


def _take_rows(path: str) -> torch.Tensor:
    rows = torch.from_numpy(np.load(path))
    Path(path).unlink()
    return rows

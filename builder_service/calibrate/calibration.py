"""Calibration's prompts, and the ranges for FP8. It runs the converted model, so it works for every source format."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from builder_service.verify.prompts import encode
from builder_service.verify.samples import longest_prompt
from model_executors.native.devices import DeviceChoice, pick_device
from model_executors.native.model import load_transformer
from model_executors.native.model.ranges import RangeMeter
from model_formats.checkpoint.spec_file import read_spec
from model_formats.checkpoint.writer import stack_bytes
from model_formats.generation_defaults import read_defaults
from model_formats.spec.stack import ModelSpec
from model_formats.text.tokenizer import Tokenizer
from service_core.errors import InvalidArgument
from service_core.options.build import Limits
from service_core.processes.bounded import call_bounded
from service_core.progress import Progress, no_progress

_DEFAULT_TEXTS = Path(__file__).with_name("calibration.txt")
_MORE_TEXTS = Path(__file__).with_name("calibration_gptq.txt")
_RENDERING_SECONDS = 5
_MOST_CHAT_CHARACTERS = 1 << 16
_DEFAULT_CHATS = 4
_LONGEST_PROMPT = 2048
# A prompt alone shows nothing of an encoder-decoder model's decoder, so it generates this many tokens.
_NEW_TOKENS = 16


def measure_ranges(
    artifact: Path,
    texts: Sequence[str],
    limits: Limits,
    progress: Progress = no_progress,
    log: Callable[[str], None] = lambda _: None,
) -> dict[tuple[str, str], float]:
    """The largest magnitude that each scale has to cover, on `texts` or else on a default set."""
    spec = read_spec(artifact / "checkpoint")
    prompts = _prompts(artifact, spec, texts, longest_prompt(spec, limits, 0), _DEFAULT_TEXTS)
    device, why_cpu = _device(spec)
    log(f"Calibrating on the CPU, since {why_cpu}" if why_cpu else "Calibrating on the GPU")
    peaks = _measure(artifact, spec, torch.device(device), prompts, limits, progress)
    torch.cuda.empty_cache()
    return peaks


def gptq_prompts(artifact: Path, spec: ModelSpec, texts: Sequence[str]) -> list[list[int]]:
    """Its default set is larger, since it needs the inputs' correlations and not only their range."""
    return _prompts(artifact, spec, texts, (spec.encoder or spec.decoder).max_positions, _DEFAULT_TEXTS, _MORE_TEXTS)


def _prompts(artifact: Path, spec: ModelSpec, texts: Sequence[str], longest: int, *defaults: Path) -> list[list[int]]:
    length, vocab_size = min(longest, _LONGEST_PROMPT), (spec.encoder or spec.decoder).vocab_size
    encoded = (
        encode(artifact, [text for text in texts if text.strip()]) if texts else _default_prompts(artifact, defaults)
    )
    prompts = [kept for ids in encoded if (kept := [token for token in ids if token < vocab_size][:length])]
    if not prompts:
        raise InvalidArgument("INVALID_OPTIONS", "calibration_prompts hold no tokens. Give texts, or leave it unset.")
    return prompts


def _measure(
    artifact: Path, spec: ModelSpec, device: torch.device, prompts: list[list[int]], limits: Limits, progress: Progress
) -> dict[tuple[str, str], float]:
    # The positions decide LongRoPE's factors, so they are those that the artifact is served with.
    model = load_transformer(artifact / "checkpoint", device, max_positions=limits.max_seq_len)
    meter = RangeMeter(model, max(1 + _NEW_TOKENS, *map(len, prompts)))
    start = read_defaults(artifact).decoder_start_id
    for done, prompt in enumerate(prompts, 1):
        if spec.encoder:
            meter.run([start or 0], prompt, min(_NEW_TOKENS, limits.max_seq_len - 1))
        else:
            meter.run(prompt)
        progress(done, len(prompts))
    return {key: peak.item() for key, peak in meter.peaks.items()}


def _device(spec: ModelSpec) -> DeviceChoice:
    choice = pick_device()
    if choice.device == "cuda" and sum(map(stack_bytes, spec.stacks.values())) >= 0.8 * torch.cuda.mem_get_info()[0]:
        return DeviceChoice("cpu", "the GPU has no room for the model")
    return choice


def _default_prompts(artifact: Path, files: Sequence[Path]) -> list[list[int]]:
    texts = [text for file in files for text in file.read_text(encoding="utf-8").split("\n---\n")]
    return encode(artifact, texts) + _chats(artifact, texts[:_DEFAULT_CHATS])


def _chats(artifact: Path, texts: Sequence[str]) -> list[list[int]]:
    """A template's special tokens cause some of the largest activations."""
    tokenizer = Tokenizer(artifact / "tokenizer")
    if (template := tokenizer.chat) is None:
        return []
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": texts[-1]}] for text in texts]

    def render() -> list[str]:
        return [template.render(chat, {"add_generation_prompt": False})[:_MOST_CHAT_CHARACTERS] for chat in chats]

    # None from a template for other roles or kinds of content.
    rendered = call_bounded(render, list[str], _RENDERING_SECONDS) or []
    return [tokenizer.encode(text, add_special_tokens=False) for text in rendered]

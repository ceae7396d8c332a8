"""Faults that only a long prompt or a reused prefix can show."""

import pytest
import torch
from msgspec.structs import replace

from builder_service.verify.gate import verify
from builder_service.verify.reference import Original
from builder_service.verify.samples import Subject
from model_executors.native.executor import NativeExecutor
from model_executors.native.model import Transformer
from model_formats.checkpoint.spec_file import write_stack_spec
from model_formats.spec.attention import Attention
from service_core.errors import ServiceError
from tests.convert.helpers import convert

WIDE = {"sliding_window": 4096, "max_position_embeddings": 8192}


def verified(source, folder, change_window=lambda window: window, dtype="float32"):
    conversion = convert(source, folder / "artifact", dtype=dtype)
    if not conversion.spec.encoder:
        spec = conversion.spec.decoder.map(Attention, lambda block: replace(block, window=change_window(block.window)))
        write_stack_spec(folder / "artifact" / "checkpoint", spec)
    subject = Subject(folder=folder / "artifact", backend="native", limits=conversion.limits)
    return verify(subject, Original(source, None), None, lambda line: None)


@pytest.mark.parametrize(
    ("family", "config", "ending"),
    [
        ("llama", {}, "a long prompt and a reused prefix"),
        ("t5", {}, "a long prompt and a reused prefix"),
        ("mistral", {"sliding_window": 112}, "a long prompt and a reused prefix"),
        ("gemma2", WIDE, "a reused prefix, with any window 3984 tokens shorter"),
    ],
)
def test_a_right_conversion_says_what_it_crossed(source, tmp_path, family, config, ending):
    verification = verified(source(family, **config), tmp_path)
    assert verification.reason.endswith(ending)
    assert verification.max_error < 1e-3


@pytest.mark.parametrize("config", [WIDE, {"sliding_window": 112}], ids=str)
@pytest.mark.parametrize(
    ("change", "dtype"), [(lambda window: window + 1, "float32"), (lambda window: None, "bfloat16")], ids=["+1", "lost"]
)
def test_a_wrong_window_is_caught(source, tmp_path, config, change, dtype):
    with pytest.raises(ServiceError, match="in a long prompt its logits differ"):
        verified(source("mistral", **config), tmp_path, change, dtype)


def test_a_fault_in_a_later_chunk_is_caught(source, tmp_path, monkeypatch):
    right = Transformer.decode

    def wrong(model, batch, cache):
        hidden = right(model, batch, cache)
        later_chunk = len(batch.tiles) and batch.positions[int(batch.tiles[0, 0])] > 0
        return torch.where(batch.positions[:, None] > 100, -hidden, hidden) if later_chunk else hidden

    monkeypatch.setattr(Transformer, "decode", wrong)
    with pytest.raises(ServiceError, match="in a long prompt its logits differ"):
        verified(source("llama"), tmp_path, dtype="bfloat16")


def test_a_fault_after_a_prefix_hit_is_caught(source, tmp_path, monkeypatch):
    right, poll, hits = Transformer.logits, NativeExecutor.poll, [0]

    def watched(executor, timeout):
        outputs = poll(executor, timeout)
        hits[0] = executor.stats().cached_tokens
        return outputs

    monkeypatch.setattr(NativeExecutor, "poll", watched)
    monkeypatch.setattr(Transformer, "logits", lambda model, hidden: right(model, hidden * (1.1 if hits[0] else 1)))
    with pytest.raises(ServiceError, match="in a reused prefix its logits differ"):
        verified(source("llama"), tmp_path, dtype="bfloat16")

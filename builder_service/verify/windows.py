"""A prompt that crosses a window of thousands of tokens would take minutes, so both models get a shorter window.

The short prompts fit in it, so their logits stay those of the real model.
"""

import dataclasses
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from builder_service.verify.prompts import LONGEST_WINDOW
from builder_service.verify.samples import Subject
from model_executors import BACKENDS
from model_formats.checkpoint.spec_file import SPEC_FILE, write_stack_spec
from model_formats.spec.attention import Attention
from model_formats.spec.hf_modules import AttentionCall, HfLayer
from model_formats.spec.stack import StackSpec
from model_formats.trtllm.config import CONFIG_FILE
from service_core.textfiles import read_json

_A = TypeVar("_A", Attention, AttentionCall)


def window_cut(subject: Subject, source: Path) -> int:
    """How many tokens to take off every window. Each side subtracts from its own, so a misread size still shows."""
    if BACKENDS[subject.backend].runs_engine:
        return 0
    # The source's counts too, in case the conversion has lost it.
    config = read_json(source / "config.json")
    sizes = [(config.get("text_config") or config).get("sliding_window")]
    sizes += subject.spec.decoder.windows
    reached = [size for size in sizes if isinstance(size, int) and size < subject.limits.max_seq_len]
    return max(min(reached, default=0) - LONGEST_WINDOW, 0)


@contextmanager
def with_shorter_windows(subject: Subject, cut: int) -> Iterator[Subject]:
    if not cut:
        yield subject
        return
    with tempfile.TemporaryDirectory(dir=subject.folder.parent) as scratch:
        view = Path(scratch, "artifact")
        ignore = shutil.ignore_patterns(SPEC_FILE, CONFIG_FILE)
        shutil.copytree(
            subject.folder.absolute(), view, copy_function=lambda old, new: Path(new).symlink_to(old), ignore=ignore
        )
        for name, stack in subject.spec.stacks.items():
            write_stack_spec(view / "checkpoint" / name, _shorter(stack, cut))
        yield dataclasses.replace(subject, folder=view)


def _shorter(stack: StackSpec, cut: int) -> StackSpec:
    def shortened(attention: _A) -> _A:
        return replace(attention, window=attention.window and attention.window - cut)

    tuned = stack.map(Attention, shortened)
    return tuned.map(HfLayer, lambda layer: replace(layer, calls=tuple(map(shortened, layer.calls))))

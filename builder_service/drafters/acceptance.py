"""Runs an artifact with its drafter on the verification prompts."""

import dataclasses
import gc
from collections.abc import Callable
from contextlib import closing

import torch
from msgspec.structs import replace

from builder_service.verify.prompts import gate_prompts
from builder_service.verify.samples import Subject, load_options
from model_executors import open_executor
from model_executors.probes import complete
from model_executors.protocol import Decoding, Request
from service_core.errors import ResourceExhausted
from service_core.store.manifest import Verification

_NEW_TOKENS = 32
# Below this, a round gives hardly more than a plain step.
_LOW_ACCEPTANCE = 0.1


def with_acceptance(verification: Verification, subject: Subject, log: Callable[[str], None]) -> Verification:
    """A poor drafter is no reason to refuse a build: it changes no result, and `auto` leaves it unused."""
    log("Running the artifact with its drafter")
    try:
        drafted, accepted = _drafts(subject)
    except (ResourceExhausted, torch.OutOfMemoryError):
        # The GPU may be serving.
        drafted, accepted = _drafts(dataclasses.replace(subject, device="cpu"))
    finally:
        gc.collect()
        torch.cuda.empty_cache()
    if not drafted:
        return replace(verification, reason=f"{verification.reason}. Its limits leave no room for a draft")
    if accepted < _LOW_ACCEPTANCE * drafted:
        log("Few drafts were accepted. Check that the drafter was trained for this model")
    reason = f"{verification.reason}. Of {drafted} greedy drafts, {accepted} were accepted"
    return replace(verification, reason=reason, acceptance=accepted / drafted)


def _drafts(subject: Subject) -> tuple[int, int]:
    limits = subject.limits
    new_tokens = max(1, min(_NEW_TOKENS, limits.max_output_len, limits.max_seq_len // 2))
    prompts = gate_prompts(subject.folder, subject.spec, limits, new_tokens)
    options = replace(load_options(subject, [len(prompt) + new_tokens for prompt in prompts]), speculation="always")
    decoding = Decoding(max_tokens=new_tokens, end_ids=subject.generation.end_ids)
    with closing(open_executor(subject.backend, subject.folder, limits, options)) as executor:
        complete(executor, [Request(id=index, prompt=ids, decoding=decoding) for index, ids in enumerate(prompts)])
        stats = executor.stats()
    return stats.drafted_tokens, stats.accepted_tokens

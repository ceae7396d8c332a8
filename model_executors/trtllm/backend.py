"""The row of `trtllm` in the table of backends."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from model_executors.backend import Backend, Hindrance
from model_executors.protocol import Executor
from service_core.errors import FailedPrecondition, refusal_of
from service_core.hardware.machine import Machine
from service_core.hardware.target import Target, target_of
from service_core.options.build import BuildOptions, Limits
from service_core.options.load import LoadOptions

_LARGEST_DEFAULT_PAGE = 64


class Trtllm(Backend):
    name = "trtllm"
    # `support.py` has the combinations of these that it refuses.
    request_options = frozenset(
        {"source", "lora", "prompt_table"}
        | {"max_tokens", "min_tokens", "end_ids", "pad_id", "stop_sequences"}
        | {"temperature", "top_k", "top_p", "min_p", "top_p_decay", "top_p_min", "top_p_reset_id", "seed", "n"}
        | {"repetition_penalty", "presence_penalty", "frequency_penalty", "prompt_ignore_length"}
        | {"no_repeat_ngram_size", "bad_sequences", "logit_bias", "logits_processors"}
        | {"forced_first_id", "forced_last_id"}
        | {"beam_width", "length_penalty", "early_stopping"}
        | {"json_schema", "regex", "choices", "reply", "draft_tokens"}
        | {"logprobs", "prompt_logprobs", "context_logits", "generation_logits"}
        | {"priority", "deadline_seconds", "tenant", "cache_salt"}
    )
    load_options = frozenset(
        {"backend", "device", "device_ids", "ranks", "load_check"}
        | {"memory_fraction", "kv_cache_fraction", "kv_cache_tokens", "cross_kv_cache_fraction"}
        | {"max_batch_size", "max_num_tokens", "lora_slots", "lora_host_bytes"}
        | {"prefix_reuse", "chunked_prefill", "cuda_graphs", "overlap", "attention_window", "executor"}
    )
    lacks: ClassVar[Mapping[str, str]] = {
        "prompt_lookup_tokens": "TensorRT-LLM's executor has no prompt lookup",
        **dict.fromkeys(("speculation", "max_draft_tokens"), "only the native backend runs an artifact's drafter"),
        "kv_host_bytes": "only the native backend keeps prefixes in host memory",
        "target_gap_seconds": "TensorRT-LLM sizes chunks by max_num_tokens alone",
        "sink_tokens": "TensorRT-LLM 1.2 has no attention sinks",
    }
    runs_engine = True
    # TensorRT multiplies float32 with as few bits as float16 has.
    float32_precision = "float16"

    def open(self, folder: Path, limits: Limits, options: LoadOptions) -> Executor:
        from model_executors.trtllm.ranks import open_ranks

        return open_ranks(folder, limits, options)

    def examine(self, machine: Machine) -> tuple[bool, str]:
        if machine.problem:
            return False, machine.diagnosis
        caveat = "" if machine.mpirun else "; engines of several ranks need mpirun on PATH"
        return True, f"builds and serves engines for {self.target(machine)}{caveat}"

    def least_memory(self, limits: Limits, cached_tokens: int) -> Mapping[str, int]:
        # The library loads only with room for the beams of a sequence of the greatest length. A quarter more is
        # asked for, since with mixed windows the size of the cache is an estimate.
        longest = limits.max_seq_len + 2 * (limits.tokens_per_block or _LARGEST_DEFAULT_PAGE)
        return {"kv_cache_tokens": max(cached_tokens, limits.max_beam_width * longest * 5 // 4)}

    def target(self, machine: Machine) -> Target | None:
        return target_of(machine)

    def build_hindrance(self, options: BuildOptions, obstacles: Sequence[str], machine: Machine) -> Hindrance | None:
        target = self.target(machine)
        if target is None:
            message = f"No engine can be built here: {machine.diagnosis}"
            return Hindrance(str(machine.problem), FailedPrecondition("TRTLLM_UNAVAILABLE", message))
        if options.engine.gpu not in (None, target.gpu):
            cause = f"engine.gpu is {options.engine.gpu}, but this worker has {target}"
            return Hindrance(cause, FailedPrecondition("WRONG_GPU", cause))
        if options.drafter:
            obstacles = ["drafter: an engine cannot use one", *obstacles]
        if obstacles:
            refusal = refusal_of("TRTLLM_UNSUPPORTED", "TensorRT-LLM cannot build this (backend=native can)", obstacles)
            return Hindrance("TensorRT-LLM cannot build this: " + "; ".join(obstacles), refusal)
        return None

    def load_hindrance(
        self, options: LoadOptions, engine: Target | None, ranks: int, machine: Machine
    ) -> Hindrance | None:
        cause = _misfit(options, engine, ranks, machine)
        if cause is None:
            return None
        reason = "TRTLLM_UNAVAILABLE" if machine.problem else "ENGINE_MISMATCH"
        explained = machine.diagnosis if cause == machine.problem else cause
        return Hindrance(cause, FailedPrecondition(reason, f"backend=trtllm cannot serve this artifact: {explained}"))


def _misfit(options: LoadOptions, engine: Target | None, ranks: int, machine: Machine) -> str | None:
    if options.device == "cpu":
        return "device=cpu was asked for, and engines need a GPU"
    if machine.problem:
        return machine.problem
    if engine is None:
        return "the artifact has no engine (to get one, build it with backend=trtllm)"
    if options.ranks not in (None, ranks):
        return f"ranks={options.ranks} was asked for, and the engine has {ranks}"
    devices = options.device_ids or tuple(range(ranks))
    if len(devices) != ranks or len(set(devices)) != ranks:
        return f"the engine has {ranks} rank(s), so device_ids must name as many different GPUs"
    if max(devices) >= len(machine.gpus):
        return f"the engine needs GPU(s) {list(devices)}, and this machine has {len(machine.gpus)}"
    if ranks > 1 and not machine.mpirun:
        return f"the engine has {ranks} ranks, and mpirun is not on PATH (install Open MPI)"
    for device in devices:
        here = target_of(machine, device)
        if here and not here.accepts(engine):
            return f"the engine was compiled for {engine}, and this machine has {here} (build it again here)"
    return None

"""Checks a `SubmitBuildRequest`, and settles its spellings and defaults."""

import math
import re

from google.protobuf.message import Message

from builder_service.queue.builds import RANDOM_SCHEME, Submission
from builder_service.queue.client import MAX_PRIORITY
from enginehouse.names import default_name
from enginehouse.v1 import build_options_pb2, builder_pb2
from model_executors.choice import build_candidates, build_target, engine_is_optional
from service_core.errors import FailedPrecondition, InvalidArgument, refuse_all
from service_core.hardware.machine import Machine
from service_core.labels import checked_labels, relabelled
from service_core.options.build import BuildOptions
from service_core.rpc.messages import to_struct
from service_core.store.references import parse_tag
from service_core.store.uploads import UPLOAD_SCHEME

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "half": "float16"} | dict.fromkeys(
    ("fp32", "f32", "float"), "float32"
)
_FP8 = {"float8": "fp8"}
# For each option whose value is a word: other spellings of its values. The empty one means unset.
_SPELLINGS = {
    "backend": {"tensorrt-llm": "trtllm", "tensorrt_llm": "trtllm", "trt-llm": "trtllm"},
    "dtype": _DTYPES | {"auto": ""},
    "model_type": {},
    "implementation": {},
    "word_tokenizer": {},
    "quantization": _FP8
    | {"int8_wo": "int8", "w8a16": "int8", "int4_wo": "int4", "w4a16": "int4"}
    | {"int4_gptq": "int4-gptq", "fp8_dynamic": "fp8-dynamic", "int8_dynamic": "int8-dynamic"},
    "kv_cache_quantization": _FP8 | {"none": ""},
}
_ENGINE_SPELLINGS = {"gpu": {}, "gpt_attention_plugin": _DTYPES, "gemm_plugin": _DTYPES}


def read_submission(request: builder_pb2.SubmitBuildRequest) -> Submission:
    if not request.source:
        raise InvalidArgument("INVALID_LOCATION", "source is empty. Give a hub id, a path or an s3:// prefix.")
    if abs(request.priority) > MAX_PRIORITY:
        raise InvalidArgument(
            "INVALID_FIELD", f"priority cannot be {request.priority}: use -{MAX_PRIORITY} to {MAX_PRIORITY}."
        )
    if request.revision and request.source.startswith(RANDOM_SCHEME):
        raise InvalidArgument("INVALID_LOCATION", "A random source has no revision.")
    return Submission(
        source=request.source,
        revision=request.revision,
        name=str(parse_tag(request.name or _default_name(request.source))),
        options=_read_options(request.options),
        priority=request.priority,
        labels=relabelled({}, checked_labels(request.labels)),
    )


def check_build(options: BuildOptions, machine: Machine) -> None:
    """Refuse at submission what no worker could build. A build that names its GPU may wait for any worker."""
    engine = options.engine
    complaints = [
        f"engine.{name} cannot be false, since the executor needs {need}"
        for name, need in (("paged_kv_cache", "a paged KV cache"), ("remove_input_padding", "packed input"))
        if getattr(engine, name) is False
    ]
    dtypes = ("auto", "float16", "bfloat16", "float32")
    for name, allowed in (("gpt_attention_plugin", dtypes), ("gemm_plugin", (*dtypes, "fp8", "disable"))):
        if getattr(engine, name) not in (None, *allowed):
            complaints.append(f"engine.{name} is {getattr(engine, name)!r}; use one of {', '.join(allowed)}")
    if engine.multiple_profiles and engine.opt_num_tokens:
        complaints.append("engine.multiple_profiles and engine.opt_num_tokens exclude each other; drop one")
    if engine.gpu is not None and not re.fullmatch(r"sm\d{2,3}", engine.gpu):
        complaints.append(f"engine.gpu is {engine.gpu!r}; give a compute capability, such as sm90")
    if not build_candidates(options):
        complaints.append(f"engine.gpu asks for an engine, which backend={options.backend} does not build; drop one")
    refuse_all("INVALID_ENGINE_OPTIONS", "The engine cannot be built", complaints)
    if engine.gpu is None and not (engine_is_optional(options) or build_target(options, machine)):
        raise FailedPrecondition(
            "TRTLLM_UNAVAILABLE",
            f"backend={options.backend} cannot build here: {machine.diagnosis}. "
            "Or use backend=native, or set engine.gpu to wait for a worker that has that GPU.",
        )


def _read_options(message: build_options_pb2.BuildOptions) -> BuildOptions:
    _respell(message, _SPELLINGS)
    _respell(message.engine, _ENGINE_SPELLINGS)
    options = to_struct(message, BuildOptions)
    conflicts = {
        "max_loss is measured by verification, so it needs verify=true": options.max_loss is not None
        and not options.verify,
        "max_loss must be a finite number": not math.isfinite(options.max_loss or 0),
    }
    refuse_all("INVALID_OPTIONS", "The build's options are wrong", [text for text, holds in conflicts.items() if holds])
    return options


def _respell(message: Message, spellings: dict[str, dict[str, str]]) -> None:
    for field, value in message.ListFields():
        if field.name in spellings:
            word = value.strip().lower().removeprefix("torch.")
            if word := spellings[field.name].get(word, word):
                setattr(message, field.name, word)
            else:
                message.ClearField(field.name)


def _default_name(source: str) -> str:
    name = default_name(source.removeprefix(RANDOM_SCHEME))
    if not name or source.startswith(UPLOAD_SCHEME):
        raise InvalidArgument("INVALID_NAME", f"No artifact name follows from {source[:200]!r}. Give a name.")
    return name

"""The most that each field of a request may hold, checked before a servicer sees it.

These are not in the structs of build and load options, which must also read whatever an earlier release stored.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from google.protobuf.message import Message

from enginehouse.schema import is_map, is_repeated
from service_core.errors import InvalidArgument
from service_core.labels import MAX_LABELS
from service_core.rpc.wire import MAX_REQUEST_BYTES


class Most(NamedTuple):
    """The defaults hold for every field that is not listed."""

    value: float | None = None
    # Of a text, or of a list's texts together.
    characters: int = 4096
    entries: int = 4096


def _each(message: str, names: str, most: Most) -> dict[str, Most]:
    return {f"{message}.{name}": most for name in names.split()}


# Of one call to embed, rerank or classify.
MAX_TEXTS = 2048
MAX_TEXT_CHARACTERS = 1 << 24
MAX_DIMENSIONS = 1 << 15
# Of one request.
MAX_IMAGES = 64
_TEXTS = Most(characters=MAX_TEXT_CHARACTERS, entries=MAX_TEXTS)
_LABELS = Most(characters=1 << 15, entries=MAX_LABELS)

LIMITS = {
    **_each("EmbedRequest", "texts token_ids", _TEXTS),
    **_each("RerankRequest", "query documents", _TEXTS),
    **_each("ClassifyRequest", "texts second_texts token_ids chats", _TEXTS),
    "EmbedRequest.dimensions": Most(MAX_DIMENSIONS),
    "TokenIds.ids": Most(entries=1 << 22),
    "GenerateRequest.submissions": Most(entries=1 << 18),
    "GenerateRequest.cancels": Most(entries=1 << 18),
    # The model's own limit on a prompt is lower.
    "TokenizeRequest.text": Most(characters=MAX_REQUEST_BYTES),
    "TokenizeRequest.images": Most(entries=MAX_IMAGES),
    "DownloadArtifactRequest.paths": Most(characters=1 << 20),
    # It names the builds that were submitted in the same second as the page's last.
    "ListBuildsRequest.page_token": Most(characters=1 << 20),
    **{f"{message}Request.labels": _LABELS for message in ("SubmitBuild", "LabelArtifact", "LoadModel", "UpdateModel")},
    **{f"List{things}Request.labels": _LABELS for things in ("Builds", "Artifacts", "Models", "Adapters")},
    "AdapterHeader.labels": _LABELS,
    "LoadModelRequest.traffic": Most(1),
    "ResumableUpload.size": Most(1 << 50),
    "WeightsHeader.size": Most(1 << 50),
    **_each("SharedMemory", "pid descriptor", Most(1 << 30)),
    "BuildOptions.calibration_prompts": Most(characters=1 << 25, entries=1 << 16),
    "BuildOptions.lora_targets": Most(characters=1 << 16),
    **_each("BuildOptions", "tp pp max_beam_width", Most(1 << 10)),
    **_each("BuildOptions", "max_batch_size tokens_per_block max_lora_rank", Most(1 << 16)),
    **_each("BuildOptions", "max_input_len max_output_len max_seq_len max_virtual_tokens", Most(1 << 24)),
    "BuildOptions.max_num_tokens": Most(1 << 28),
    "EngineOptions.opt_num_tokens": Most(1 << 28),
    "LoadOptions.device_ids": Most(1 << 10, entries=1 << 10),
    **_each("LoadOptions", "max_batch_size lora_slots", Most(1 << 16)),
    **_each("LoadOptions", "attention_window sink_tokens", Most(1 << 24)),
    "LoadOptions.max_num_tokens": Most(1 << 28),
    **_each("LoadOptions", "kv_cache_tokens kv_host_bytes lora_host_bytes", Most(1 << 50)),
    **_each("ExecutorOptions", "medusa_choices eagle_choices", Most(characters=1 << 16)),
    **_each("ExecutorOptions", "lookahead_window lookahead_ngram lookahead_verification_set", Most(1 << 10)),
}
# Their structs declare their limits, and on a shared stream each must fail alone.
CHECKED_LATER = frozenset({"Request", "Chat", "Submission"})
_DEFAULT = Most()


def check_limits(message: Message, limits: Mapping[str, Most] = LIMITS) -> None:
    for field, value in message.ListFields():
        most = limits.get(f"{message.DESCRIPTOR.name}.{field.name}", _DEFAULT)
        values: Any = value if is_repeated(field) else [value]
        if len(values) > most.entries:
            raise too_many(field.name, len(values), "entries", most.entries)
        if field.type == field.TYPE_STRING or is_map(field):
            texts = [*values, *values.values()] if is_map(field) else values
            if (size := sum(len(text) for text in texts if isinstance(text, str))) > most.characters:
                raise too_many(field.name, size, "characters", most.characters)
        elif field.message_type:
            for inner in () if field.message_type.name in CHECKED_LATER else values:
                check_limits(inner, limits)
        elif most.value is not None and max(values) > most.value:
            raise InvalidArgument("INVALID_FIELD", f"{field.name} cannot be {max(values)}: the most is {most.value}.")


def too_many(name: str, count: int, unit: str, most: int) -> InvalidArgument:
    return InvalidArgument("INVALID_FIELD", f"{name} has {count} {unit}; the most is {most}.")

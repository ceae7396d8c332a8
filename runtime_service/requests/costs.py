"""What requests and their answers cost the runtime, and the limits on products that no single field can state."""

from collections.abc import Iterable

from model_executors.options import TokenIds
from model_executors.protocol import Decoding
from runtime_service.chat.conversation import Chat
from runtime_service.requests.inputs import Request, Texts
from runtime_service.requests.options import Options, going, sized_values
from service_core.errors import InvalidArgument, ResourceExhausted

# For the requests of one HTTP or Triton call, which may share what was sent only once.
MAX_CALL_WEIGHT = 1 << 21
CHARACTERS_PER_ENTRY = 16
_SEQUENCE_WEIGHT = 32
# Of tensors, and of a prompt's text.
_BYTES_PER_ENTRY = 256
_IDS_PER_ENTRY = 16
# No artifact has a larger batch, so a higher `n` is about to be refused for that.
_MOST_SEQUENCES = 1 << 16

# Rough sizes in memory.
DELTA_BYTES = 300
TOKEN_BYTES = 50
_LOGPROB_BYTES = 250
_ALTERNATIVE_BYTES = 80
_LOGIT_BYTES = 4
# Logits wait on disk, where there is this many times as much room.
DISK_FACTOR = 256
_CAN_END_EARLY = ("stop", "stop_sequences", "deadline_seconds", *going("guide"))


def weight(request: Request) -> int:
    """What it holds, counted in list entries."""
    tensors = filter(None, (request.prompt_embeddings, request.encoder_output))
    size = (sum(len(tensor.data) for tensor in tensors) + len(request.text or "")) // _BYTES_PER_ENTRY
    size += (len(request.token_ids.ids if request.token_ids else ()) + len(request.encoder_mask)) // _IDS_PER_ENTRY
    size += sum(map(len, (request.audio or b"", *request.images))) // _BYTES_PER_ENTRY
    if request.chat:
        size += _chat_weight(request.chat)
    if request.texts:
        size += _texts_weight(request.texts)
    return size + _SEQUENCE_WEIGHT * min(request.options.n, _MOST_SEQUENCES) + option_entries(request.options)


def _texts_weight(texts: Texts) -> int:
    """Each is a sequence, with its own copy of the prompt. A query that comes with every document is held once."""
    firsts = texts.texts[:1] if texts.task == "rerank" else texts.texts
    characters = sum(map(len, (*firsts, *texts.second_texts))) + len(texts.texts) * len(texts.prompt or "")
    size = characters // _BYTES_PER_ENTRY + sum(len(each.ids) for each in texts.token_ids) // _IDS_PER_ENTRY
    return size + sum(map(_chat_weight, texts.chats)) + _SEQUENCE_WEIGHT * texts.count


def _chat_weight(chat: Chat) -> int:
    calls, parts = chat.calls, chat.parts
    characters = sum(
        len(each.role) + len(each.content) + len(each.name) + len(each.reasoning) + len(each.tool_call_id)
        for each in chat.messages
    )
    characters += sum(len(tool.description) for tool in chat.tools) + sum(len(c.id) + len(c.name) for c in calls)
    characters += sum(len(part.text) + len(part.image or b"") for part in parts)
    entries = len(chat.messages) + len(chat.tools) + len(calls) + len(parts)
    return entries + characters // _BYTES_PER_ENTRY + chat.json_characters // CHARACTERS_PER_ENTRY


def option_entries(options: Options) -> int:
    entries = 0
    for value in filter(None, sized_values(options)):
        if isinstance(value, str):
            entries += len(value) // CHARACTERS_PER_ENTRY
            continue
        entries += len(value)
        if isinstance(first := next(iter(value)), str):
            entries += sum(map(len, value)) // CHARACTERS_PER_ENTRY
        elif isinstance(first, TokenIds):
            entries += sum(len(sequence.ids) for sequence in value)
    return entries


def within_call_limit(requests: Iterable[Request]) -> list[Request]:
    """Stops taking them as soon as they weigh too much. A lone request has the limits of its fields."""
    taken, total = [], 0
    for request in requests:
        taken.append(request)
        if (total := total + weight(request)) > MAX_CALL_WEIGHT and len(taken) > 1:
            raise call_too_heavy()
    return taken


def call_too_heavy() -> InvalidArgument:
    return InvalidArgument(
        "LIMIT_EXCEEDED",
        f"Each prompt has its own copy of the options and its own n sequences, and together these pass the weight of "
        f"{MAX_CALL_WEIGHT} list entries that one call may have. Send fewer prompts at once.",
    )


def logprob_bytes(alternatives: int | None) -> int:
    return 0 if alternatives is None else _LOGPROB_BYTES + _ALTERNATIVE_BYTES * alternatives


class AnswerLimit:
    """Bounds what is gathered before it can be sent: by one whole request, or by all the requests of one call."""

    def __init__(self, memory_bytes: int, logits_bytes: int) -> None:
        self._most = memory_bytes, logits_bytes
        self._expected = self._gathered = 0, 0
        self.error: ResourceExhausted | None = None

    def expect(self, decoding: Decoding, options: Options, prompt_length: int, vocab_size: int) -> None:
        """Refuse a request by what it is certain to produce. `max_tokens` is often far above what is generated."""
        length = decoding.min_tokens if decoding.end_ids else decoding.max_tokens
        tokens = 0 if any(getattr(options, name) for name in _CAN_END_EARLY) else length * decoding.n
        memory = tokens * (TOKEN_BYTES + logprob_bytes(decoding.logprobs))
        memory += prompt_length * logprob_bytes(decoding.prompt_logprobs)
        rows = tokens * decoding.generation_logits + prompt_length * decoding.context_logits
        self._expected = self._expected[0] + memory, self._expected[1] + rows * vocab_size * _LOGIT_BYTES
        if error := self._excess(*self._expected):
            raise error

    def reserve(self, memory_bytes: int) -> None:
        """For what a protocol adds to the outputs, such as a repeated prompt."""
        self._expected = self._expected[0] + memory_bytes, self._expected[1]
        self.add(memory_bytes, 0)
        if error := self._excess(*self._expected):
            raise error

    def add(self, memory_bytes: int, logits_bytes: int) -> None:
        self._gathered = self._gathered[0] + memory_bytes, self._gathered[1] + logits_bytes
        self.error = self.error or self._excess(*self._gathered)

    def _excess(self, memory_bytes: int, logits_bytes: int) -> ResourceExhausted | None:
        if logits_bytes > self._most[1]:
            problem = f"The logits pass the {self._most[1] / 2**20:g} MiB that this answer can hold"
        elif memory_bytes > self._most[0]:
            problem = f"The answer would take over {self._most[0] / 2**20:g} MiB of memory (--max-backlog-bytes)"
        else:
            return None
        return ResourceExhausted(
            "RESPONSE_TOO_LARGE", f"{problem}. Ask for less at once, or stream it with Generate or GenerateStream."
        )

"""What a body of any API is read into, and what writes its answer."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import msgspec

from enginehouse.encoding import EARLY_STOPPING
from runtime_service.api.http.fields import invalid, json_text
from runtime_service.api.transcripts import Transcript
from runtime_service.requests.costs import within_call_limit
from runtime_service.requests.inputs import Name, Request
from runtime_service.requests.options import Options
from runtime_service.requests.outputs import Delta
from service_core.options.validation import checked

Json = dict[str, Any]

# The runtime's own options may be sent too, but for those whose output has no place in the answer.
OPTIONS = set(Options.__struct_fields__) - {"logprobs", "prompt_logprobs", "context_logits", "generation_logits"}
# Longer than any prompt: OpenAI's penalties count generated tokens alone.
_WHOLE_PROMPT = 2**30


class Body(msgspec.Struct, kw_only=True):
    model: Name = ""
    stream: bool = False
    prompt_table: Name = ""
    session_id: Name = ""


class Call(msgspec.Struct):
    body: Body
    # Checked once, and shared by all its prompts.
    options: Options
    prompts: list[Json]
    # With `echo`, `max_tokens=0` scores the prompt; one token is generated and dropped.
    only_scores: bool = False

    def requests(self, model: str, adapter: Mapping[str, str]) -> list[Request]:
        shared: Json = {"model": model, "prompt_table": self.body.prompt_table, **adapter, "options": self.options}
        shared["session_id"] = self.body.session_id
        shared["joins_prompt"] = "chat" not in self.prompts[0]
        if self.body.prompt_table and "prompt_table" in adapter:
            raise invalid("model already names a prompt table, so prompt_table cannot be given too.")
        return within_call_limit(checked(shared | prompt, Request) for prompt in self.prompts)


class Writer(Protocol):
    """Makes the whole answer, or its chunks one after another."""

    transcript: Transcript

    def whole(self) -> bytes: ...

    def chunks(self, batch: Iterable[Delta]) -> bytes: ...

    def last_chunks(self) -> bytes: ...

    def failure(self, body: Json) -> bytes:
        """The end of a stream that has begun. `body` is what the refusal would have been before that."""

    def cost(self, batch: Iterable[Delta] | None = None) -> int:
        """Roughly the microseconds that `chunks(batch)` takes, or without a batch `whole()`."""


def event(value: Json, named: bool = False) -> bytes:
    """A server-sent event, which is named by its `type`."""
    name = f"event: {value['type']}\n".encode() if named else b""
    return name + b"data: " + msgspec.json.encode(value) + b"\n\n"


def read_options(fields: Mapping[str, Any]) -> Json:
    options = {name: value for name, value in fields.items() if name in OPTIONS}
    if isinstance(stop := options.get("stop"), str | list):
        options["stop"] = [stop] if isinstance(stop, str) else [each for each in stop if each != ""]
    if options.get("top_k") == -1:
        options["top_k"] = 0
    if isinstance(options.get("early_stopping"), bool):
        options["early_stopping"] = EARLY_STOPPING[options["early_stopping"]]
    if isinstance(options.get("seed"), int):
        options["seed"] %= 2**64
    if options.get("top_p") == 0:
        options |= {"top_p": None, "top_k": 1}
    if options.get("presence_penalty") or options.get("frequency_penalty"):
        options.setdefault("prompt_ignore_length", _WHOLE_PROMPT)
    try:
        options["logit_bias"] = {int(key): value for key, value in options.get("logit_bias", {}).items()}
    except (AttributeError, ValueError):
        raise invalid("logit_bias must map token ids to numbers.") from None
    if isinstance(options.get("json_schema"), dict):
        options["json_schema"] = json_text("json_schema", options["json_schema"])
    return options


def put(fields: Json, name: str, value: Any, given_as: str) -> None:
    """Set a field that the body has under another name, unless `value` is None."""
    if value is not None and fields.setdefault(name, value) != value:
        raise invalid(f"{name} and {given_as} differ. Give only one of them.")

"""What vLLM's answers say about a prompt, on request."""

import msgspec

from model_executors.protocol import Logprob
from runtime_service.api.http.calls import Json
from runtime_service.api.openai.offsets import LEAST_LOGPROB, Spelling
from runtime_service.api.transcripts import Transcript


def prompt_fields(transcript: Transcript, row: int, alternatives: int | None, spelling: Spelling) -> Json:
    fields: Json = {"prompt_token_ids": transcript.prompts[row]} if row in transcript.prompts else {}
    if alternatives is not None:
        extras = transcript.sequences(row)[0].extras
        entries = extras.prompt_logprobs if extras else []
        # Nothing predicts the first token.
        fields["prompt_logprobs"] = [None, *(_position(entry, alternatives, spelling) for entry in entries)]
    return fields


def _position(entry: Logprob, count: int, spelling: Spelling) -> msgspec.Raw:
    """The prompt's own token comes first. Its rank is known only if it is among the likeliest."""
    ranks = {token_id: rank for rank, token_id in enumerate(entry.top_ids, 1)}
    logprobs = {entry.token_id: entry.logprob} | dict(zip(entry.top_ids[:count], entry.top_logprobs, strict=False))
    position = {
        each: {"logprob": max(logprob, LEAST_LOGPROB), "rank": ranks.get(each), "decoded_token": spelling.token(each)}
        for each, logprob in logprobs.items()
    }
    return msgspec.Raw(msgspec.json.encode(position))

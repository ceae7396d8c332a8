"""`/v1/audio/transcriptions` and `/v1/audio/translations`, as OpenAI has them."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError
from msgspec import Meta

from runtime_service.api.http import guard, names
from runtime_service.api.http.calls import Json, event
from runtime_service.api.http.cors import refuse_other_origins
from runtime_service.api.http.fields import invalid
from runtime_service.api.http.streams import stream_answer
from runtime_service.api.transcripts import Transcript, start
from runtime_service.models.catalog import Models
from runtime_service.requests.admission import Admission
from runtime_service.requests.inputs import Name, Request
from runtime_service.requests.outputs import Delta, Segment, Summary
from runtime_service.requests.session import Session
from service_core import lanes
from service_core.errors import DeadlineExceeded, InvalidArgument
from service_core.options.validation import checked
from service_core.rpc.wire import MAX_REQUEST_BYTES

_MAX_PARTS = 64
_MAX_FIELD_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 18
_SEGMENT_COST = 8
_CONTENT_TYPES = {
    **dict.fromkeys(("json", "verbose_json"), "application/json"),
    **dict.fromkeys(("text", "srt"), "text/plain; charset=utf-8"),
    "vtt": "text/vtt; charset=utf-8",
}
_OPTIONS = ("temperature", "seed", "beam_width", "max_tokens", "priority", "deadline_seconds")


class AudioForm(msgspec.Struct, frozen=True, kw_only=True):
    file: bytes
    model: Name = ""
    language: Name = ""
    prompt: Annotated[str, Meta(max_length=_MAX_FIELD_BYTES)] | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: Literal["segment"] = "segment"
    stream: bool = False
    session_id: Name = ""
    # `Options` has their limits.
    temperature: float | None = None
    seed: int | None = None
    beam_width: int | None = None
    max_tokens: int | None = None
    priority: int | None = None
    deadline_seconds: float | None = None


async def hear(models: Models, admission: Admission, translate: bool, request: web.Request) -> web.StreamResponse:
    form = await _read_form(request)
    timed = form.response_format not in ("json", "text")
    if timed and form.stream:
        raise invalid(f"stream needs a response_format of json or text, not {form.response_format}.")
    model, adapter = await names.resolve(models, form.model)
    fields: dict[str, Any] = {
        "model": model,
        "audio": form.file,
        "text": form.prompt,
        "language": form.language,
        **adapter,
    }
    fields |= {"translate": translate, "timestamps": timed or None}
    options = {name: value for name in _OPTIONS if (value := getattr(form, name)) is not None}
    asked = checked({**fields, "session_id": form.session_id, "options": options}, Request)
    answer = _Transcription(form, translate)
    with Session(admission, guard.CALL_ID.get(), admission.answer_limit()) as session:
        await start(session, [asked], whole=not form.stream)
        if form.stream:
            return await stream_answer(request, session, answer)
        await answer.transcript.finish(session)
    body = await lanes.run(model, answer.cost(), answer.whole)
    return web.Response(body=body, headers=guard.headers(_CONTENT_TYPES[form.response_format]))


async def _read_form(request: web.Request) -> AudioForm:
    # A web page can post a form to a loopback port without the browser asking first.
    refuse_other_origins(request)
    if request.content_type != "multipart/form-data":
        raise web.HTTPUnsupportedMediaType(text="send a form, as multipart/form-data")
    fields: dict[str, Any] = {}
    try:
        reader = await request.multipart()
        for _ in range(_MAX_PARTS):
            if (part := await reader.next()) is None:
                return msgspec.convert(fields, AudioForm, strict=False)
            name = (getattr(part, "name", None) or "").removesuffix("[]")
            if name not in AudioForm.__struct_fields__ or not isinstance(part, BodyPartReader):
                raise InvalidArgument("UNSUPPORTED_FIELD", f"The field `{name[:100]}` is not supported.")
            if name in fields:
                raise invalid(f"The form has {name} twice.")
            if name == "file":
                fields[name] = await _read_part(part, MAX_REQUEST_BYTES)
            elif text := (await _read_part(part, _MAX_FIELD_BYTES)).decode():
                fields[name] = text
    except msgspec.ValidationError as error:
        raise invalid(f"The form cannot be used: {error!s:.300}") from None
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError) as error:
        raise invalid(f"The form is damaged: {error!s:.300}") from None
    raise invalid(f"The form has over {_MAX_PARTS} fields.")


async def _read_part(part: BodyPartReader, most: int) -> bytes:
    chunks, size = [], 0
    while not part.at_eof():
        chunks.append(await part.read_chunk(_CHUNK_BYTES))
        if (size := size + len(chunks[-1])) > most:
            raise web.HTTPRequestEntityTooLarge(most, size, text=f"{part.name} has over {most} bytes")
    return b"".join(chunks)


class _Transcription:
    """A `Writer`."""

    def __init__(self, form: AudioForm, translate: bool) -> None:
        self.transcript = Transcript()
        self._format, self._task = form.response_format, "translate" if translate else "transcribe"
        self._begun = False

    def whole(self) -> bytes:
        text, summary = self._ended()
        if self._format in ("srt", "vtt"):
            return subtitles(summary.segments, self._format == "vtt").encode()
        if self._format == "text":
            return f"{text}\n".encode()
        answer: Json = {"text": text, "usage": {"type": "duration", "seconds": summary.audio_seconds}}
        if self._format == "verbose_json":
            segments = [{"id": index, **msgspec.structs.asdict(each)} for index, each in enumerate(summary.segments)]
            answer |= {"task": self._task, "language": summary.language}
            answer |= {"duration": summary.audio_seconds, "segments": segments}
        return msgspec.json.encode(answer)

    def chunks(self, batch: Iterable[Delta]) -> bytes:
        text = "".join(delta.text for delta in batch)
        if not (text := text if self._begun else text.lstrip()):
            return b""
        self._begun = True
        return event({"type": "transcript.text.delta", "delta": text})

    def last_chunks(self) -> bytes:
        text, summary = self._ended()
        usage = {"input_tokens": summary.prompt_tokens, "output_tokens": summary.output_tokens}
        usage["total_tokens"] = sum(usage.values())
        return event({"type": "transcript.text.done", "text": text, "usage": {"type": "tokens", **usage}})

    def failure(self, body: Json) -> bytes:
        return event(body)

    def cost(self, batch: Iterable[Delta] | None = None) -> int:
        return _SEGMENT_COST * len(self.transcript.summaries[0].segments) if batch is None else 0

    def _ended(self) -> tuple[str, Summary]:
        """No field of the answer could tell a part of the transcript from the whole."""
        (answer,) = self.transcript.sequences(0)
        if answer.finish_reason == "deadline":
            raise DeadlineExceeded("DEADLINE_EXCEEDED", "deadline_seconds passed before the transcript was complete.")
        return answer.text.strip(), self.transcript.summaries[0]


def subtitles(segments: list[Segment], vtt: bool) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        rest = f"{milliseconds // 1000:02}{'.' if vtt else ','}{milliseconds % 1000:03}"
        return f"{minutes // 60:02}:{minutes % 60:02}:{rest}"

    cues = ["WEBVTT\n\n"] if vtt else []
    for number, each in enumerate(segments, 1):
        # A blank line would end the cue, and an arrow would begin another.
        text = " ".join(each.text.split()).replace("-->", "->")
        text = text.replace("&", "&amp;").replace("<", "&lt;") if vtt else text
        cues.append(("" if vtt else f"{number}\n") + f"{clock(each.start)} --> {clock(each.end)}\n{text}\n\n")
    return "".join(cues)

"""Checks a caller's request, pins what it uses, and makes the executor's request of it."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from model_executors import protocol
from model_executors.checks import check_request
from model_executors.protocol import Decoding, Rows, TensorFile
from model_formats.text.dialects.form import ReplyForm
from runtime_service.adapters.registry import AdapterRegistry
from runtime_service.chat.conversation import Chat
from runtime_service.media.image import Images
from runtime_service.media.sound import Sounds
from runtime_service.models.catalog import Models
from runtime_service.models.instance import ModelInstance
from runtime_service.requests import costs, inline_rows, prompts
from runtime_service.requests.decoding import Situation, resolve
from runtime_service.requests.inputs import Request, Tensor
from runtime_service.requests.options import Options
from runtime_service.requests.outputs import Summary
from runtime_service.requests.pictures import read_pictures
from runtime_service.requests.places import Places
from runtime_service.requests.quotas import Quotas, allowed_priority
from runtime_service.requests.recordings import read_recording
from runtime_service.requests.sequence import reading_of
from runtime_service.requests.usage import Usage
from runtime_service.text.reading import Reading
from runtime_service.updates.updates import require_unbound
from runtime_service.worker.handle import Worker
from service_core import lanes
from service_core.errors import InvalidArgument, Unavailable
from service_core.rpc.caller import caller
from service_core.rpc.health import shutting_down

_LEAST_DEADLINE_SECONDS = 1e-6
# An answer that is gathered may take this many times as much memory as output that is unread.
_ANSWER_FACTOR = 8
# In microseconds.
_WORD_COST = 32
_TENSOR_BYTES_PER_COST = 128


class Admitted(msgspec.Struct, frozen=True):
    request: protocol.Request
    worker: Worker
    reading: Reading
    vocab_size: int
    summary: Summary


class Admission:
    def __init__(self, models: Models, adapters: AdapterRegistry, max_requests: int, max_backlog_bytes: int) -> None:
        self.max_backlog_bytes = max_backlog_bytes
        self.draining = asyncio.Event()
        self._models = models
        self._adapters = adapters
        self._places = Places(max_requests)
        self._quotas = Quotas()
        self._sounds = Sounds()
        self._images = Images()
        self._ids = itertools.count(1)

    def serves(self, model: str) -> bool:
        return model in self._models.pool.records

    def answer_limit(self, logits_bytes: int | None = None) -> costs.AnswerLimit:
        """`logits_bytes` is what the protocol can carry, if it cannot send pieces."""
        backlog = self.max_backlog_bytes
        return costs.AnswerLimit(_ANSWER_FACTOR * backlog, logits_bytes or costs.DISK_FACTOR * backlog)

    async def tokenize(
        self,
        instance: ModelInstance,
        prompt: str | Chat,
        add_special_tokens: bool = True,
        images: tuple[bytes, ...] = (),
    ) -> list[int]:
        """The ids that a request would have."""
        request = (
            Request(chat=prompt, images=images) if isinstance(prompt, Chat) else Request(text=prompt, images=images)
        )
        with instance.in_use(), contextlib.ExitStack() as held:
            request, shown = await read_pictures(self._images, instance, request, held)
        if shown and shown.own_rows:
            raise InvalidArgument(
                "INVALID_PROMPT",
                f"The picture takes {shown.own_rows} positions, which have no token ids.",
            )
        return await prompts.tokenize(instance, request.chat or request.text or "", add_special_tokens, shown)

    async def drain(self) -> None:
        """Refuse new requests, and wait for the others to end."""
        self.draining.set()
        await self._places.vacated()

    async def admit(
        self, request: Request, whole: bool, arrival: float, usage: Usage, held: contextlib.ExitStack
    ) -> Admitted:
        """What the request needs until it ends is released by closing `held`."""
        if self.draining.is_set():
            raise shutting_down()
        held.enter_context(self._quotas.take(usage.caller))
        held.enter_context(self._places.take(request.model, costs.weight(request), usage.caller.tenant))
        instance = await self._models.route(
            request.model, request.session_id, bool(request.lora or request.prompt_table)
        )
        while True:
            usage.side = self._models.side_of(request.model, instance)
            try:
                with contextlib.ExitStack() as attempt:
                    admitted = await self._admit_to(instance, request, whole, arrival, usage, attempt)
                    self._charge(usage, admitted.summary, attempt)
                    held.push(attempt.pop_all())
                    return admitted
            except Unavailable as error:
                # Its adapter was put for an artifact that this replica is still loading.
                if error.reason != "MODEL_SWAPPING":
                    raise
            instance = await self._models.latest(request.model)

    def _charge(self, usage: Usage, summary: Summary, held: contextlib.ExitStack) -> None:
        """The balance is checked again, since others may have spent it while this prompt was read."""
        self._quotas.check_balance(usage.caller)
        self._quotas.spend(usage.caller, summary.prompt_tokens)
        held.callback(lambda: self._quotas.spend(usage.caller, summary.output_tokens))

    async def _admit_to(
        self,
        instance: ModelInstance,
        request: Request,
        whole: bool,
        arrival: float,
        usage: Usage,
        held: contextlib.ExitStack,
    ) -> Admitted:
        held.enter_context(instance.in_use())
        # First, since a model that wakes from disk may come back with other limits.
        held.enter_context(await instance.awake())
        request, shown = await read_pictures(self._images, instance, request, held)
        given = await prompts.read_input(instance, request, shown)
        ids, summary = given.ids, Summary(artifact=instance.artifact.digest, warnings=given.warnings)
        lora = await self._lora(instance, request, summary, held)
        table = await self._table(instance, request, summary, held)
        usage.lora, usage.prompt_table = request.lora.partition("@")[0], request.prompt_table.partition("@")[0]
        states = await _encoder_output(instance, request, held)
        summary.prompt_tokens = states.count if states else len(ids or ()) + (shown.own_rows if shown else 0)
        if request.audio is None:
            recording = None
            virtual_tokens = shown.virtual_tokens if shown else table.count if table else 0
            prompt = prompts.lay_out(instance, ids, request.options.decoder_prefix, virtual_tokens)
        else:
            recording = await read_recording(self._sounds, instance, request, summary, held)
            prompt = recording.prompt
        decoding, reading = await lanes.run(
            prompts.owner(instance), _cost(request.options), _settle, instance, request, prompt, given.form, whole
        )
        # The last wait before the worker has the request, so no update of weights can come in between.
        await self._models.updates.settled(instance)
        if usage.side != "canary" and (loss := self._models.updates.loss(request.model, instance)):
            raise loss
        summary.weights_version = instance.worker.weights_version
        require_unbound(summary.weights_version, lora, table.file if table else None)
        if (priority := allowed_priority(usage.caller, decoding.priority)) != decoding.priority:
            decoding = msgspec.structs.replace(decoding, priority=priority)
        ready = protocol.Request(
            id=next(self._ids),
            prompt=prompt.decoder,
            source=prompt.source,
            encoder_output=states,
            decoding=_with_time_left(decoding, arrival),
            lora=lora,
            prompt_table=table,
            tenant=usage.caller.tenant,
            pooling=given.pooling,
            pictures=shown.pictures if shown else (),
        )
        ready = recording.complete(ready) if recording else ready
        check_request(ready, instance.worker.capabilities, instance.backend)
        return Admitted(ready, instance.worker, reading, instance.spec.decoder.vocab_size, summary)

    async def _lora(
        self, instance: ModelInstance, request: Request, summary: Summary, held: contextlib.ExitStack
    ) -> TensorFile | None:
        if not request.lora:
            return None
        pinned = await self._adapters.pin(request.model, instance, "lora", request.lora, caller().tenant)
        held.callback(pinned.release)
        summary.lora = pinned.digest
        return pinned.file

    async def _table(
        self, instance: ModelInstance, request: Request, summary: Summary, held: contextlib.ExitStack
    ) -> Rows | None:
        if request.prompt_embeddings is not None:
            return await _written(held, inline_rows.write_prompt_embeddings, instance, request.prompt_embeddings)
        if not request.prompt_table:
            return None
        pinned = await self._adapters.pin(
            request.model, instance, "prompt_table", request.prompt_table, caller().tenant
        )
        held.callback(pinned.release)
        summary.prompt_table = pinned.digest
        return Rows(pinned.file, pinned.rows)


async def _encoder_output(instance: ModelInstance, request: Request, held: contextlib.ExitStack) -> Rows | None:
    if request.encoder_output is None:
        return None
    return await _written(
        held, inline_rows.write_encoder_output, instance, request.encoder_output, request.encoder_mask
    )


async def _written(
    held: contextlib.ExitStack, write: Callable[..., Rows], instance: ModelInstance, tensor: Tensor, *more: object
) -> Rows:
    """The file goes when the request ends, even if that is before the thread has written it."""
    # Even a small write can wait for the disk.
    cost = lanes.INLINE_COST + 1 + len(tensor.data) // _TENSOR_BYTES_PER_COST
    writing = asyncio.create_task(lanes.run(prompts.owner(instance), cost, write, instance, tensor, *more))
    held.callback(writing.add_done_callback, _delete_rows)
    return await asyncio.shield(writing)


def _delete_rows(writing: "asyncio.Future[Rows]") -> None:
    if not writing.cancelled() and not writing.exception():
        Path(writing.result().file.path).unlink(missing_ok=True)


def _cost(options: Options) -> int:
    characters = sum(map(len, (*options.bad_words, *options.stop)))
    return costs.option_entries(options) + _WORD_COST * len(options.bad_words) + characters


def _settle(
    instance: ModelInstance, request: Request, prompt: prompts.Prompt, form: ReplyForm | None, whole: bool
) -> tuple[Decoding, Reading]:
    situation = Situation(
        defaults=instance.defaults,
        tokenizer=instance.tokenizer,
        vocab_size=instance.spec.decoder.vocab_size,
        beam_width=instance.beam_width if whole else 1,
        prompt_length=len(prompt.decoder),
        room=prompt.room,
        reply=form if form and form.needs_grammar else None,
    )
    decoding = resolve(request.options, situation)
    return decoding, reading_of(instance, request, form).stopping_at(request.options.stop)


def _with_time_left(decoding: Decoding, arrival: float) -> Decoding:
    if decoding.deadline_seconds is None:
        return decoding
    left = max(arrival + decoding.deadline_seconds - time.monotonic(), _LEAST_DEADLINE_SECONDS)
    return msgspec.structs.replace(decoding, deadline_seconds=left)

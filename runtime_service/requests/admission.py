"""Checks a caller's request, pins what it uses, and makes the executor's request of it."""

import asyncio
import collections
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from model_executors import protocol
from model_executors.checks import check_request
from model_executors.protocol import Decoding, Rows, TensorFile
from model_formats.text.tokenizer import Tokenizer
from runtime_service.adapters.registry import AdapterRegistry
from runtime_service.models.catalog import Models
from runtime_service.models.instance import ModelInstance
from runtime_service.requests import inline_rows, prompts
from runtime_service.requests.decoding import Situation, resolve
from runtime_service.requests.inputs import Request
from runtime_service.requests.options import Options
from runtime_service.requests.outputs import Summary
from runtime_service.worker.handle import Worker
from service_core.errors import ResourceExhausted, Unavailable

_LEAST_DEADLINE_SECONDS = 1e-6


class Admitted(msgspec.Struct, frozen=True):
    request: protocol.Request
    worker: Worker
    tokenizer: Tokenizer
    summary: Summary


class Admission:
    def __init__(self, models: Models, adapters: AdapterRegistry, max_requests: int, max_backlog_bytes: int) -> None:
        self.max_backlog_bytes = max_backlog_bytes
        self.draining = asyncio.Event()
        self._models = models
        self._adapters = adapters
        self._max_requests = max_requests
        self._unfinished: collections.Counter[str] = collections.Counter()
        self._idle = asyncio.Event()
        self._ids = itertools.count(1)

    def serves(self, model: str) -> bool:
        return model in self._models.pool.records

    async def drain(self) -> None:
        """Refuse new requests, and wait for the others to end."""
        self.draining.set()
        while self._unfinished:
            self._idle.clear()
            await self._idle.wait()

    async def admit(self, request: Request, whole: bool, arrival: float, held: contextlib.ExitStack) -> Admitted:
        """What the request needs until it ends is released by closing `held`."""
        held.enter_context(self._place_in_queue(request.model))
        instance = await self._models.ready(request.model)
        while True:
            try:
                with contextlib.ExitStack() as attempt:
                    admitted = await self._admit_to(instance, request, whole, arrival, attempt)
                    held.push(attempt.pop_all())
                    return admitted
            except Unavailable as error:
                # Its adapter was put for an artifact that this replica is still loading.
                if error.reason != "MODEL_SWAPPING":
                    raise
            instance = await self._models.latest(request.model)

    async def _admit_to(
        self, instance: ModelInstance, request: Request, whole: bool, arrival: float, held: contextlib.ExitStack
    ) -> Admitted:
        held.enter_context(instance.in_use())
        summary = Summary(artifact=instance.artifact.digest)
        ids = await prompts.input_ids(instance, request)
        lora = await self._lora(instance, request, summary, held)
        table = await self._table(instance, request, summary, held)
        states = await _encoder_output(instance, request, held)
        prompt = prompts.lay_out(instance, ids, request.options.decoder_prefix, table.count if table else 0)
        summary.prompt_tokens = states.count if states else len(ids or ())
        ready = protocol.Request(
            id=next(self._ids),
            prompt=prompt.decoder,
            source=prompt.source,
            encoder_output=states,
            decoding=_decoding(instance, request.options, prompt, whole, arrival),
            lora=lora,
            prompt_table=table,
        )
        check_request(ready, instance.worker.capabilities, instance.backend)
        return Admitted(ready, instance.worker, instance.tokenizer, summary)

    @contextlib.contextmanager
    def _place_in_queue(self, model: str) -> Iterator[None]:
        if self.draining.is_set():
            raise shutting_down()
        if self._unfinished[model] >= self._max_requests:
            raise ResourceExhausted(
                "QUEUE_FULL",
                f"The model already has {self._max_requests} unfinished requests (--max-requests). Try again later.",
            )
        self._unfinished[model] += 1
        try:
            yield
        finally:
            self._unfinished[model] -= 1
            if not self._unfinished[model]:
                del self._unfinished[model]
                self._idle.set()

    async def _lora(
        self, instance: ModelInstance, request: Request, summary: Summary, held: contextlib.ExitStack
    ) -> TensorFile | None:
        if not request.lora:
            return None
        pinned = await self._adapters.pin(request.model, instance, "lora", request.lora)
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
        pinned = await self._adapters.pin(request.model, instance, "prompt_table", request.prompt_table)
        held.callback(pinned.release)
        summary.prompt_table = pinned.digest
        return Rows(pinned.file, pinned.rows)


def shutting_down() -> Unavailable:
    return Unavailable("SHUTTING_DOWN", "This server is shutting down. Try another.")


async def _encoder_output(instance: ModelInstance, request: Request, held: contextlib.ExitStack) -> Rows | None:
    if request.encoder_output is None:
        return None
    return await _written(
        held, inline_rows.write_encoder_output, instance, request.encoder_output, request.encoder_mask
    )


async def _written(held: contextlib.ExitStack, write: Callable[..., Rows], *arguments: object) -> Rows:
    """The file goes when the request ends, even if that is before the thread has written it."""
    writing = asyncio.get_running_loop().run_in_executor(None, write, *arguments)
    held.callback(writing.add_done_callback, _delete_rows)
    return await asyncio.shield(writing)


def _delete_rows(writing: "asyncio.Future[Rows]") -> None:
    if not writing.exception():
        Path(writing.result().file.path).unlink(missing_ok=True)


def _decoding(
    instance: ModelInstance, options: Options, prompt: prompts.Prompt, whole: bool, arrival: float
) -> Decoding:
    situation = Situation(
        defaults=instance.defaults,
        tokenizer=instance.tokenizer,
        vocab_size=instance.spec.decoder.vocab_size,
        beam_width=instance.beam_width if whole else 1,
        prompt_length=len(prompt.decoder),
        room=prompt.room,
    )
    decoding = resolve(options, situation)
    if decoding.deadline_seconds is None:
        return decoding
    left = max(arrival + decoding.deadline_seconds - time.monotonic(), _LEAST_DEADLINE_SECONDS)
    return msgspec.structs.replace(decoding, deadline_seconds=left)

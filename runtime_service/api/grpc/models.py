"""The part of `RuntimeService` that manages models."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any

import msgspec
from google.protobuf.message import Message

from enginehouse.schema import option_fields
from enginehouse.v1 import load_options_pb2
from enginehouse.v1 import runtime_pb2 as pb
from runtime_service.models.catalog import Models
from runtime_service.models.loading import AdapterChoice, Order
from runtime_service.models.replicas import Replicas, goal
from runtime_service.models.served import Served, state_of
from runtime_service.requests.decoding import shown_defaults
from service_core.errors import InvalidArgument, NotFound
from service_core.labels import checked_labels, has_labels
from service_core.options.load import LoadOptions
from service_core.rpc.handlers import Context
from service_core.rpc.health import shutting_down
from service_core.rpc.messages import to_message, to_struct
from service_core.rpc.paging import page
from service_core.store.history import History


class _Call(msgspec.Struct):
    """The fields of any of these requests."""

    name: str = ""
    artifact: str = ""
    options: LoadOptions | None = None
    adapters: AdapterChoice = None
    traffic: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None


class ModelServicer:
    def __init__(self, models: Models, history: History, replicas: Replicas, draining: asyncio.Event) -> None:
        self._models = models
        self._history = history
        self._replicas = replicas
        self._draining = draining

    async def LoadModel(self, request: pb.LoadModelRequest, context: Context) -> pb.LoadModelResponse:
        call = to_struct(request, _Call)
        order = Order(call.options, call.adapters, call.traffic, checked_labels(request.labels))
        return pb.LoadModelResponse(model=_describe(await self._models.load(call.name, call.artifact, order)))

    async def UpdateModel(self, request: pb.UpdateModelRequest, context: Context) -> pb.UpdateModelResponse:
        call, paths = to_struct(request, _Call), option_fields(load_options_pb2.LoadOptions.DESCRIPTOR)
        if unknown := [name for name in request.reset if name not in paths]:
            raise InvalidArgument("INVALID_FIELD", f"reset names {unknown[0][:100]!r}, which is no load option.")

        def changed(options: LoadOptions) -> LoadOptions:
            message = to_message(options, load_options_pb2.LoadOptions)
            for *groups, field in map(paths.__getitem__, request.reset):
                (getattr(message, groups[0].name) if groups else message).ClearField(field.name)
            _overwrite(message, request.options)
            return to_struct(message, LoadOptions)

        served = await self._models.update(call.name, changed, checked_labels(request.labels))
        return pb.UpdateModelResponse(model=_describe(served))

    async def PromoteCanary(self, request: pb.PromoteCanaryRequest, context: Context) -> pb.PromoteCanaryResponse:
        call = to_struct(request, _Call)
        return pb.PromoteCanaryResponse(model=_describe(await self._models.promote(call.name, call.adapters)))

    async def CancelCanary(self, request: pb.CancelCanaryRequest, context: Context) -> pb.CancelCanaryResponse:
        return pb.CancelCanaryResponse(model=_describe(await self._models.cancel_canary(request.name)))

    async def UnloadModel(self, request: pb.UnloadModelRequest, context: Context) -> pb.UnloadModelResponse:
        call = to_struct(request, _Call)
        return pb.UnloadModelResponse(kept_adapters=await self._models.unload(call.name, call.adapters))

    async def SleepModel(self, request: pb.SleepModelRequest, context: Context) -> pb.SleepModelResponse:
        return pb.SleepModelResponse(model=_describe(await self._models.sleep(request.name)))

    async def WakeModel(self, request: pb.WakeModelRequest, context: Context) -> pb.WakeModelResponse:
        return pb.WakeModelResponse(model=_describe(await self._models.wake(request.name)))

    async def GetModel(self, request: pb.GetModelRequest, context: Context) -> pb.GetModelResponse:
        return pb.GetModelResponse(model=_describe(await self._models.find(request.name)))

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        served = {each.name: each for each in self._models.visible()}
        names = served.keys() | (self._models.permitted(self._models.pool.unloaded) if request.include_unloaded else ())
        labels = {name: record.labels for name, record in self._models.pool.records.items()}
        chosen = (name for name in names if has_labels(labels.get(name, {}), request.labels))
        found, token = page(chosen, str, request.page_size, request.page_token)
        models = [_describe(served[name]) if name in served else _unloaded(name) for name in found]
        return pb.ListModelsResponse(models=models, next_page_token=token)

    async def ListModelVersions(
        self, request: pb.ListModelVersionsRequest, context: Context
    ) -> pb.ListModelVersionsResponse:
        record = await self._models.served_record(request.name)
        versions = await asyncio.to_thread(self._history.of_model, request.name, record)
        return pb.ListModelVersionsResponse(versions=[to_message(each, pb.ModelVersion) for each in versions])

    async def WatchModel(self, request: pb.WatchModelRequest, context: Context) -> AsyncIterator[pb.WatchModelResponse]:
        # So that the first message is about the latest change, whichever replica took it.
        await self._models.pool.read(request.name)
        last = None
        while not self._draining.is_set():
            changed = self._models.changed
            try:
                response = await self._rollout(request.name)
            except NotFound:
                if last is None:
                    raise
                yield pb.WatchModelResponse(model=_unloaded(request.name))
                return
            if (essence := _without_stats(response)) != last:
                last = essence
                yield response
            await changed.wait()
        raise shutting_down()

    async def _rollout(self, name: str) -> pb.WatchModelResponse:
        standings = await self._replicas.standings(name)
        served = await self._models.find(name)
        wanted = goal(served.record) if served.record and not served.loads else None
        replicas = [
            to_message(standing, pb.Replica, name=replica, converged=standing.reached == wanted)
            for replica, standing in standings.items()
        ]
        converged = all(replica.converged for replica in replicas)
        return pb.WatchModelResponse(model=_describe(served), replicas=replicas, converged=converged)


def _overwrite(message: Any, changes: Message) -> None:
    """`MergeFrom` would append to a list."""
    for field, value in changes.ListFields():
        if isinstance(value, Message):
            _overwrite(getattr(message, field.name), value)
        else:
            message.ClearField(field.name)
            message.MergeFrom(type(message)(**{field.name: value}))


def _without_stats(response: pb.WatchModelResponse) -> pb.WatchModelResponse:
    copy = pb.WatchModelResponse()
    copy.CopyFrom(response)
    for message in (copy.model, copy.model.canary):
        message.stats.Clear()
    return copy


def _unloaded(name: str) -> pb.Model:
    return pb.Model(name=name, state=pb.MODEL_STATE_UNLOADED)


def _describe(served: Served) -> pb.Model:
    record, instance = served.record, served.stable.instance
    fields: dict[str, object] = {"name": served.name, "state": served.state}
    fields |= {"error": served.loss or served.stable.failure, "weights_version": served.weights_version}
    if record:
        fields |= {"artifact": record.artifact, "previous_artifact": record.previous_artifact}
        fields |= {"options": record.options, "previous_options": record.previous_options, "labels": record.labels}
    if record and record.canary:
        slot, running = served.canary, served.canary.running(record.canary.version)
        state = state_of(running) if running else "failed" if slot.failure else "loading"
        fields["canary"] = to_message(
            record.canary, pb.Canary, state=state, error=slot.failure, stats=running and running.stats
        )
    if instance:
        capabilities, spec = instance.worker.capabilities, instance.spec
        fields |= {
            "artifact": instance.artifact.reference,
            "options": instance.options,
            "backend": instance.backend,
            "backend_reason": instance.backend_reason,
            "device": capabilities.device,
            "device_reason": capabilities.device_reason,
            "load_check": instance.worker.load_check,
            "limits": instance.limits,
            "defaults": shown_defaults(instance.defaults, instance.beam_width),
            "unapplied_options": capabilities.unapplied_options,
            "stats": instance.stats,
            "vocab_size": spec.decoder.vocab_size,
            "hidden_size": (spec.encoder or spec.decoder).hidden_size,
            "encoder_decoder": spec.decoder.cross_attention,
            "chat": instance.prompt_tokenizer.chat is not None,
            "dialect": instance.chat_format.name,
            "implementation": instance.artifact.implementation,
            "drafter": capabilities.drafter,
            "tasks": instance.artifact.tasks,
            "asleep_in": instance.asleep,
            "awake_bytes": capabilities.footprint.awake,
            "asleep_bytes": capabilities.footprint.host,
        }
        if instance.framing and (pooler := spec.decoder.pooler):
            width = 0 if pooler.labels else pooler.widths(spec.decoder.hidden_size)[-1]
            fields |= {"embedding_size": min(width, pooler.dimensions or width), "classes": pooler.labels}
            fields |= {"prompts": instance.framing.prompts, "defaults": None}
    return to_message(fields, pb.Model)

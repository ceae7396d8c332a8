"""`inference.GRPCInferenceService`."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Mapping
from importlib import metadata

from runtime_service.adapters.registry import AdapterRegistry
from runtime_service.api.transcripts import MAX_PROMPTS
from runtime_service.api.triton import kserve_pb2 as pb
from runtime_service.api.triton.inference import (
    DECOUPLED_SUFFIX,
    INPUTS,
    OUTPUTS,
    VERSION,
    Inference,
    read_arrays,
    served_name,
)
from runtime_service.api.triton.rows import Spec
from runtime_service.api.triton.sent_loras import SentLoras
from runtime_service.api.triton.stream import Stream
from runtime_service.api.triton.tensors import MAX_OUTPUT_BYTES
from runtime_service.models.catalog import Models
from runtime_service.models.served import SERVING
from runtime_service.requests.admission import Admission
from runtime_service.requests.session import Session
from service_core.rpc import failures
from service_core.rpc.handlers import Context, header
from service_core.rpc.server import Server

_NAME = "enginehouse"
_STATES = {"ready": "READY", "asleep": "READY", "loading": "LOADING", "failed": "UNAVAILABLE"}


def add_triton(
    server: Server, models: Models, admission: Admission, adapters: AdapterRegistry, healthy: asyncio.Event
) -> None:
    service = pb.DESCRIPTOR.services_by_name["Inference"]
    methods = list(service.methods_by_name)
    servicer = TritonServicer(models, admission, SentLoras(models, adapters), healthy)
    server.add(service, servicer, methods, alias="inference.GRPCInferenceService")


class TritonServicer:
    def __init__(self, models: Models, admission: Admission, loras: SentLoras, healthy: asyncio.Event) -> None:
        self._models = models
        self._admission = admission
        self._loras = loras
        self._healthy = healthy

    async def ServerLive(self, request: pb.Nothing, context: Context) -> pb.Answer:
        return pb.Answer(yes=True)

    async def ServerReady(self, request: pb.Nothing, context: Context) -> pb.Answer:
        return pb.Answer(yes=self._healthy.is_set() and not self._admission.draining.is_set())

    async def ModelReady(self, request: pb.ModelName, context: Context) -> pb.Answer:
        name = request.name.removesuffix(DECOUPLED_SUFFIX)
        serves = any(served.name == name and served.state in SERVING for served in self._models.visible())
        return pb.Answer(yes=serves and request.version in ("", VERSION))

    async def ServerMetadata(self, request: pb.Nothing, context: Context) -> pb.ServerDescription:
        versions = [distribution.version for distribution in metadata.distributions(name=_NAME)]
        return pb.ServerDescription(name=_NAME, version=versions[0] if versions else "")

    async def ModelMetadata(self, request: pb.ModelName, context: Context) -> pb.ModelDescription:
        await self._models.find(served_name(request.name, request.version))
        return pb.ModelDescription(
            name=request.name, versions=[VERSION], platform=_NAME, inputs=_listed(INPUTS), outputs=_listed(OUTPUTS)
        )

    async def ModelConfig(self, request: pb.ModelName, context: Context) -> pb.ConfigResponse:
        await self._models.find(served_name(request.name, request.version))
        config = pb.Config(name=request.name, platform=_NAME, backend=_NAME, max_batch_size=MAX_PROMPTS)
        config.model_transaction_policy.decoupled = request.name.endswith(DECOUPLED_SUFFIX)
        for name, spec in INPUTS.items():
            config.input.add(name=name, data_type=spec.datatype, dims=spec.dims, optional=True)
        for name, spec in OUTPUTS.items():
            config.output.add(name=name, data_type=spec.datatype, dims=spec.dims)
        return pb.ConfigResponse(config=config)

    async def RepositoryIndex(self, request: pb.IndexRequest, context: Context) -> pb.IndexResponse:
        response = pb.IndexResponse()
        for served in self._models.visible():
            if served.state in SERVING or not request.only_ready:
                reason = served.stable.failure.message if served.stable.failure else ""
                response.models.add(name=served.name, version=VERSION, state=_STATES[served.state], reason=reason)
        return response

    async def ModelInfer(self, request: pb.InferRequest, context: Context) -> pb.InferResponse:
        return await (await self._prepare(context, MAX_OUTPUT_BYTES, request)).answer()

    async def ModelStreamInfer(
        self, requests: AsyncIterator[pb.InferRequest], context: Context
    ) -> AsyncIterator[pb.StreamResponse]:
        stream = Stream(functools.partial(self._prepare, context, None), self._admission.draining)
        async with contextlib.aclosing(stream.serve(requests)) as responses:
            async for response in responses:
                yield response

    async def _prepare(self, context: Context, logits_bytes: int | None, request: pb.InferRequest) -> Inference:
        call_id = failures.call_id(request.id or header(context, failures.CALL_ID_HEADER))
        session = Session(self._admission, call_id, self._admission.answer_limit(logits_bytes))
        return Inference(request, await read_arrays(request), session, self._models, self._loras.references)


def _listed(specs: Mapping[str, Spec]) -> list[pb.ModelDescription.Tensor]:
    return [
        pb.ModelDescription.Tensor(name=name, datatype=spec.datatype, shape=[-1, *spec.dims])
        for name, spec in specs.items()
    ]

"""`PoolingService`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginehouse.v1 import common_pb2, generation_pb2
from enginehouse.v1 import pooling_pb2 as pb
from runtime_service.api.pooling import TextOptions, pool, pooled_request, rerank_fields
from runtime_service.chat.conversation import Chat
from runtime_service.requests.admission import Admission
from runtime_service.requests.inputs import Request
from service_core import lanes
from service_core.rpc.handlers import Context, call_id
from service_core.rpc.messages import to_message, to_struct

# A `generate` token may call these.
POOLING_METHODS = ("Embed", "Rerank", "Classify")
_BYTES_PER_COST = 32
_Call = pb.EmbedRequest | pb.RerankRequest | pb.ClassifyRequest


class PoolingServicer:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        values, summary = await self._pool(request, _embed_fields, context)
        return pb.EmbedResponse(embeddings=_tensor(values), summary=summary)

    async def Rerank(self, request: pb.RerankRequest, context: Context) -> pb.RerankResponse:
        values, summary = await self._pool(request, lambda own: rerank_fields(own.query, own.documents[:]), context)
        return pb.RerankResponse(scores=values[:, 0].tolist(), summary=summary)

    async def Classify(self, request: pb.ClassifyRequest, context: Context) -> pb.ClassifyResponse:
        values, summary = await self._pool(request, _classify_fields, context)
        return pb.ClassifyResponse(logits=_tensor(values), summary=summary)

    async def _pool(
        self, message: _Call, fields: Callable[[Any], dict[str, Any]], context: Context
    ) -> tuple[NDArray[np.float32], generation_pb2.Summary]:
        def read() -> Request:
            return pooled_request(message.model, to_struct(message.options, TextOptions), fields(message))

        request = await lanes.run("", message.ByteSize() // _BYTES_PER_COST, read)
        values, summary = await pool(self._admission, request, call_id(context))
        return values, to_message(summary, generation_pb2.Summary)


def _inputs(message: pb.EmbedRequest | pb.ClassifyRequest) -> dict[str, Any]:
    return {"texts": message.texts[:], "token_ids": [{"ids": each.ids[:]} for each in message.token_ids]}


def _embed_fields(message: pb.EmbedRequest) -> dict[str, Any]:
    dimensions = message.dimensions if message.HasField("dimensions") else None
    return {"task": "embed", "dimensions": dimensions, "normalize": message.normalize, **_inputs(message)}


def _classify_fields(message: pb.ClassifyRequest) -> dict[str, Any]:
    chats = [to_struct(chat, Chat) for chat in message.chats]
    return {"task": "classify", "second_texts": message.second_texts[:], "chats": chats, **_inputs(message)}


def _tensor(values: NDArray[np.float32]) -> common_pb2.Tensor:
    return common_pb2.Tensor(dtype="float32", shape=values.shape, data=values.tobytes())

"""The part of `RuntimeService` that updates weights."""

import math
import re
import uuid
from collections.abc import AsyncIterator
from contextlib import ExitStack
from functools import partial

from enginehouse.v1 import runtime_pb2 as pb
from model_executors.commands import StageTensors
from model_formats.spec.tensors import stack_tensors
from runtime_service.models.catalog import Models
from runtime_service.models.instance import ModelInstance
from runtime_service.updates.files import holds_shared, open_shared, receive_pieces
from service_core.errors import InvalidArgument, ResourceExhausted, Unimplemented
from service_core.rpc.handlers import Context
from service_core.rpc.messages import refuse_unknown_fields

_VERSION = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")
# Two 4-bit codes in a stored byte, each sent as float64. The rest is for the index and tensors that are passed over.
_BYTES_PER_ELEMENT = 16
_SPARE_BYTES = 1 << 28

Parts = AsyncIterator[pb.UpdateWeightsRequest]


class WeightServicer:
    _models: Models

    async def UpdateWeights(self, requests: Parts, context: Context) -> pb.UpdateWeightsResponse:
        header = _checked_header(await anext(parts := aiter(requests), None))
        version, instance = header.version or uuid.uuid4().hex, await self._models.ready(header.name)
        _check_size(instance, header.size)
        with ExitStack() as held:
            if shared := header.HasField("shared_memory"):
                if await anext(parts, None) is not None:
                    raise InvalidArgument("INVALID_UPLOAD", "Give either shared_memory or pieces, and not both.")
                memory = header.shared_memory
                path = open_shared(memory.pid, memory.descriptor, memory.secret, header.size, held)
                caller_waits = partial(holds_shared, memory.pid, memory.descriptor, memory.secret)
            else:
                path = await receive_pieces(_pieces(parts), header.size, instance.scratch.parent, held)
                caller_waits = None
            command = StageTensors(str(path), shared, header.whole)
            outcome = await self._models.update_weights(header.name, command, version, held.pop_all(), caller_waits)
        return pb.UpdateWeightsResponse(version=version, tensors=len(outcome.written), ignored=outcome.ignored)


def _checked_header(first: pb.UpdateWeightsRequest | None) -> pb.WeightsHeader:
    if first is None or not first.HasField("header"):
        raise InvalidArgument("INVALID_UPLOAD", "The first message must be the header.")
    header = first.header
    refuse_unknown_fields(header)
    if header.version and not _VERSION.fullmatch(header.version):
        raise InvalidArgument("INVALID_FIELD", "version takes up to 128 letters, digits and marks of `._:-`.")
    return header


def _check_size(instance: ModelInstance, size: int) -> None:
    """Before anything is sent."""
    if instance.backend != "native":
        raise Unimplemented(
            "OPTION_UNSUPPORTED", f"The {instance.backend} backend cannot update weights. Load with backend=native."
        )
    infos = (info for stack in instance.spec.stacks.values() for info in stack_tensors(stack).values())
    most = _BYTES_PER_ELEMENT * sum(math.prod(info.shape) for info in infos) + _SPARE_BYTES
    if size > most:
        raise ResourceExhausted("UPLOAD_TOO_LARGE", f"An update of this model holds up to {most} bytes, not {size}.")


async def _pieces(parts: Parts) -> AsyncIterator[bytes]:
    async for part in parts:
        if part.WhichOneof("part") != "data":
            raise InvalidArgument("INVALID_UPLOAD", "Only pieces may follow the header.")
        yield part.data

"""One inference call, in either dialect."""

from collections.abc import AsyncGenerator, Awaitable, Callable

from runtime_service.api.transcripts import Transcript, one_side, start
from runtime_service.api.triton import kserve_pb2 as pb
from runtime_service.api.triton.ensemble import Ensemble
from runtime_service.api.triton.nemo import Nemo
from runtime_service.api.triton.rows import Row, reading_weight, split_rows
from runtime_service.api.triton.tensors import MAX_STRINGS, Array, add_output, bad_tensor, read_inputs
from runtime_service.models.catalog import Models
from runtime_service.requests.costs import within_call_limit
from runtime_service.requests.inputs import Request
from runtime_service.requests.outputs import Delta
from runtime_service.requests.session import Session
from service_core import lanes
from service_core.errors import InvalidArgument, NotFound
from service_core.options.validation import checked
from service_core.rpc.limits import Most, check_limits
from service_core.rpc.wire import MAX_REQUEST_BYTES

VERSION = "1"
# PyTriton's streaming client needs a model whose config says "decoupled", and its other client one that does not.
DECOUPLED_SUFFIX = ":stream"
# NeMo's client takes the type of its answer from the first output.
OUTPUTS = Nemo.outputs | Ensemble.outputs
INPUTS = Nemo.inputs | Ensemble.inputs

_EMPTY_FINAL = "triton_enable_empty_final_response"
# The last three steer Triton's queue or its HTTP encoding, and cannot change a result.
_PARAMETERS = {_EMPTY_FINAL, "session_id", "priority", "timeout", "binary_data_output"}
LIMITS = {
    **{f"InferRequest.{name}": Most(entries=64) for name in ("inputs", "outputs", "raw_inputs", "parameters")},
    "Tensor.shape": Most(entries=8),
    "Contents.strings": Most(entries=MAX_STRINGS),
    **{
        f"Contents.{name}": Most(entries=MAX_REQUEST_BYTES)
        for name in ("booleans", "int32s", "int64s", "uint32s", "uint64s", "floats", "doubles")
    },
}
# For the lanes, in microseconds.
_BYTES_PER_COST = 16
_ENTRY_COST = 4
_ROW_COST = 64


def served_name(name: str, version: str) -> str:
    if version not in ("", VERSION):
        raise NotFound("MODEL_NOT_FOUND", f"Every model has only version {VERSION}, not {version[:100]!r}.")
    return name.removesuffix(DECOUPLED_SUFFIX)


def response_to(request: pb.InferRequest, final: bool | None = None) -> pb.InferResponse:
    response = pb.InferResponse(model_name=request.model_name, model_version=VERSION, id=request.id)
    if final is not None:
        response.parameters["triton_final_response"].boolean = final
    return response


async def read_arrays(request: pb.InferRequest) -> dict[str, Array]:
    check_limits(request, LIMITS)
    _check_extensions(request)
    return await lanes.run("", request.ByteSize() // _BYTES_PER_COST, read_inputs, request)


class Inference:
    def __init__(
        self,
        request: pb.InferRequest,
        arrays: dict[str, Array],
        session: Session,
        models: Models,
        loras: Callable[[str, list[Row]], Awaitable[list[str]]],
    ) -> None:
        """`loras` takes the model's name and the rows, and gives the adapter that each row's `lora_task_id` names."""
        self._request = request
        self._arrays = arrays
        self._session = session
        self._models = models
        self._loras = loras
        self._wanted = {output.name for output in request.outputs} or OUTPUTS.keys()
        self._empty_final = _EMPTY_FINAL in request.parameters and request.parameters[_EMPTY_FINAL].boolean
        self._transcript = Transcript()
        self._count = 0
        self._echo_cost = 0
        self._cancelled = False

    @property
    def is_stop(self) -> bool:
        """Whether it only asks to end the earlier request with its id."""
        return "stop" in self._arrays and bool(self._arrays["stop"].any())

    def cancel(self) -> None:
        self._cancelled = True
        for row in range(self._count):
            self._session.cancel(row)

    async def answer(self) -> pb.InferResponse:
        if self.is_stop:
            raise bad_tensor("stop", "ends a request of the same stream. To end this kind of call, cancel it")
        with self._session:
            dialect = await self._start(on_stream=False)
            await self._transcript.finish(self._session)
        cost = self._transcript.cost + self._echo_cost
        return await lanes.run("", cost, lambda: self._response(dialect.answer(self._transcript), None))

    async def updates(self) -> AsyncGenerator[pb.InferResponse, None]:
        """The last is marked final. If the caller allows, that is an empty one, since PyTriton drops its data."""
        with self._session:
            dialect = await self._start(on_stream=True)
            async for batch in self._transcript.follow(self._session):
                cost = dialect.cost(batch, self._transcript) + self._echo_cost
                for response in await lanes.run("", cost, self._responses, dialect, batch):
                    yield response
        if self._empty_final:
            yield response_to(self._request, final=True)

    async def _start(self, on_stream: bool) -> Nemo | Ensemble:
        model = served_name(self._request.model_name, self._request.model_version)
        kind = Nemo if Nemo.prompts in self._arrays else Ensemble
        if kind.prompts not in self._arrays:
            given = ", ".join(f"`{name}`" for name in self._arrays) or "none"
            raise InvalidArgument(
                "INVALID_TENSOR", f"Give the tensor `prompts` or `text_input`. This call has {given}."
            )
        if not self._wanted & kind.outputs.keys():
            raise bad_tensor(min(self._wanted), f"is not an output for `{kind.prompts}`")
        rows = split_rows(self._arrays, kind.inputs, kind.prompts)
        loras = await self._loras(model, rows)
        parameters = self._request.parameters
        session_id = one_side(parameters["session_id"].text if "session_id" in parameters else "")
        adapted = any(map(Nemo.names_adapter, rows) if kind is Nemo else loras)
        dialect = kind(rows, await self._models.route(model, session_id, adapted), on_stream)
        shared = {"model": model, "session_id": session_id}
        built = (checked({**shared, "lora": loras[row.index], **dialect.request(row)}, Request) for row in rows)
        cost = _ROW_COST * len(rows) + _ENTRY_COST * reading_weight(rows) + self._request.ByteSize() // _BYTES_PER_COST
        requests = await lanes.run(model, cost, within_call_limit, built)
        echoed = sum(len(each.text or "") * each.options.n for each in requests if each.joins_prompt)
        if self._session.limit:
            self._session.limit.reserve(echoed)
        self._echo_cost = echoed // _BYTES_PER_COST
        await start(self._session, requests, dialect.whole)
        self._count = len(rows)
        if self._cancelled:
            self.cancel()
        return dialect

    def _responses(self, dialect: Nemo | Ensemble, batch: list[Delta]) -> list[pb.InferResponse]:
        updates = list(dialect.updates(batch, self._transcript))
        ends = len(self._transcript.summaries) == self._count and not self._empty_final
        return [self._response(outputs, ends and outputs is updates[-1]) for outputs in updates]

    def _response(self, outputs: dict[str, Array], final: bool | None) -> pb.InferResponse:
        response = response_to(self._request, final)
        for name, array in outputs.items():
            if name in self._wanted:
                add_output(response, name, array)
        return response


def _check_extensions(request: pb.InferRequest) -> None:
    if unknown := set(request.parameters) - _PARAMETERS:
        raise InvalidArgument("INVALID_FIELD", f"The request parameter `{min(unknown)}` is not supported.")
    for output in request.outputs:
        if output.name not in OUTPUTS:
            raise bad_tensor(output.name, f"is not an output. The outputs are {', '.join(OUTPUTS)}")
        if output.parameters:
            raise bad_tensor(output.name, f"has the unsupported parameter `{min(output.parameters)}`")

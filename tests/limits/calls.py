"""Every way in, each as a plain request with the edges of its fields."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc
import numpy as np
from google.protobuf.message_factory import GetMessageClass
from msgspec import inspect as types

from enginehouse.endpoint import METHODS
from enginehouse.v1 import generation_pb2
from runtime_service.api.anthropic.bodies import MessagesBody
from runtime_service.api.http.audio import AudioForm
from runtime_service.api.http.pooling import EmbeddingsBody, PooledBody, RerankBody
from runtime_service.api.http.routes import application
from runtime_service.api.openai.bodies import ChatBody, CompletionBody
from runtime_service.api.openai.chats import ChatFields
from runtime_service.api.openai.response_bodies import ResponsesBody
from runtime_service.api.transcripts import MAX_PROMPTS
from runtime_service.api.triton import inference, kserve_pb2
from runtime_service.api.triton.ensemble import Ensemble
from runtime_service.api.triton.nemo import Nemo
from runtime_service.api.triton.rows import ANY
from runtime_service.api.vllm import fields as vllm
from runtime_service.api.vllm.tokens import DetokenizeBody, TokenizeBody
from runtime_service.chat.conversation import MAX_MESSAGES
from runtime_service.requests.inputs import Request
from service_core.options.validation import field_type
from service_core.rpc.limits import MAX_TEXTS
from tests.limits.edges import FILLER, Edge, edges, filled
from tests.support.forms import send_form
from tests.support.http import send

TRITON = kserve_pb2.DESCRIPTOR.services_by_name["Inference"].methods_by_name
_HTTP_CODES = {200: "OK", 400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED"}
# JSON can put anything anywhere.
_ODD_JSON = [10**30, -1, 0.5, True, FILLER * 5000, [[]] * 5000, {FILLER * 5000: {}}]
_ODD_TENSORS = {
    "BYTES": ["", FILLER * 70_000],
    "BOOL": [True],
    "FP": [math.nan, 1e30, -1.0],
    "INT": [-1, 2**31 - 1, 2**63 - 1],
}


class Way(NamedTuple):
    """`call(*edges)` gives the status code's name and the error's message."""

    name: str
    edges: list[Edge]
    call: Callable[..., tuple[str, str]]


class _Field(NamedTuple):
    """Stands in for a proto field, for what no proto declares."""

    name: str


def ways(client, model):
    return [*_own_rpcs(client, model), *_triton_calls(client, model), *_http_routes(client, model)]


def _own_rpcs(client, model):
    request = {"model": model, "text": "Hi", "options": {"max_tokens": 2}}
    # What would build, load, delete or collect is aimed at things that do not exist.
    plain = {"request": request, "submissions": [{"request": request}], "model": model, "text": "Hi"}
    plain |= {"source": "/absent", "name": "absent", "reference": "absent", "tag": "absent", "dry_run": True}
    plain |= {"header": {"model": "absent", "name": "absent"}}
    for name, method in METHODS.items():
        service = method.containing_service
        on_builder = service.name in ("BuilderService", "ArtifactService")
        address = client.builder_address if on_builder else client.runtime_address
        base = {key: value for key, value in plain.items() if key in method.input_type.fields_by_name}
        base |= {"header": {"name": "absent"}} if name == "UpdateWeights" else {}
        call = functools.partial(_call_with, address, f"/{service.full_name}/{name}", method, base)
        yield Way(name, list(edges(method.input_type)), call)


def _triton_calls(client, model):
    for name, method in TRITON.items():
        call = functools.partial(_call_with, client.runtime_address, f"/inference.GRPCInferenceService/{name}", method)
        found = list(edges(method.input_type, inference.LIMITS))
        if method.input_type.name != "InferRequest":
            yield Way(name, [edge._replace(past=None) for edge in found], functools.partial(call, {}))
            continue
        base = {"model_name": model, "inputs": [_tensor("text_input", "Hi"), _tensor("max_tokens", 2)]}
        yield Way(name, found, functools.partial(call, base))
        for dialect, length in ((Ensemble, "max_tokens"), (Nemo, "max_output_len")):
            plain = {dialect.prompts: "Hi", length: 2}
            yield Way(
                f"{name} {dialect.prompts}", list(_tensor_edges(dialect)), functools.partial(_infer, call, model, plain)
            )


def _tensor_edges(dialect):
    """Where `past` is None, either answer is right."""
    yield Edge((_Field(dialect.prompts),), [["Hi"]] * 64, False)
    yield Edge((_Field(dialect.prompts),), [["Hi"]] * (MAX_PROMPTS + 1), True)
    for name, spec in dialect.inputs.items():
        values = next(values for kind, values in _ODD_TENSORS.items() if kind in spec.datatype)
        if name != "stop":
            yield from (Edge((_Field(name),), value, None) for value in values)
        if spec.dims == ANY:
            entry = FILLER if spec.datatype == "BYTES" else 1.0
            yield Edge((_Field(name),), [entry] * MAX_PROMPTS, None)
            yield Edge((_Field(name),), [entry] * (MAX_PROMPTS + 1), True)


def _tensor(name, value):
    array = np.array(value, ndmin=1)
    datatype, field = {"U": ("BYTES", "strings"), "b": ("BOOL", "booleans"), "i": ("INT64", "int64s")}.get(
        array.dtype.kind, ("FP64", "doubles")
    )
    values = [each.encode() if field == "strings" else each for each in array.ravel().tolist()]
    return {"name": name, "datatype": datatype, "shape": array.shape, "contents": {field: values}}


def _infer(call, model, plain, *chosen):
    values = plain | {edge.name: edge.value for edge in chosen}
    return call({"model_name": model, "inputs": [_tensor(*each) for each in values.items()]})


@functools.cache
def _channel(address):
    return grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])


def _call_with(address, path, method, base, *chosen):
    """On the wire, every kind of call looks like a stream. A stream's request may fail inside an answer."""
    data = GetMessageClass(method.input_type)(**filled(base, *chosen)).SerializeToString()
    call = _channel(address).stream_stream(path, response_deserializer=GetMessageClass(method.output_type).FromString)
    try:
        answers = list(call(iter([data]), timeout=300))
    except grpc.RpcError as error:
        return error.code().name, error.details()
    for answer in answers:
        if getattr(answer, "error_message", ""):
            # This protocol has no codes. An unexpected error starts with its class.
            return "INTERNAL" if "Error: " in answer.error_message[:40] else "INVALID_ARGUMENT", answer.error_message
        for delta in getattr(answer, "deltas", ()):
            if delta.summary.HasField("error"):
                codes = {code.value[0]: code.name for code in grpc.StatusCode}
                return codes[delta.summary.error.code], delta.summary.error.message
    return "OK", ""


def _http_routes(client, model):
    message = {"role": "user", "content": "Hi"}
    posts: dict[str, Any] = {
        "/v1/completions": (CompletionBody, "prompt", "Hi", "Hi", MAX_PROMPTS),
        "/v1/chat/completions": (ChatBody, "messages", [message], message, MAX_MESSAGES),
        "/v1/responses": (ResponsesBody, "input", "Hi", message, MAX_MESSAGES),
        "/v1/messages": (MessagesBody, "messages", [message], message, MAX_MESSAGES),
        "/v1/messages/count_tokens": (MessagesBody, "messages", [message], message, MAX_MESSAGES),
        "/v1/embeddings": (EmbeddingsBody, "input", "Hi", "Hi", MAX_TEXTS),
        "/v1/rerank": (RerankBody, "documents", ["Hi"], "Hi", MAX_TEXTS),
        "/tokenize": (TokenizeBody, "messages", [message], message, MAX_MESSAGES),
        "/detokenize": (DetokenizeBody, "tokens", [5], 5, 1 << 20),
    }
    options = field_type(types.type_info(Request), "options")
    declared = list(edges(generation_pb2.GenerationOptions.DESCRIPTOR, expected=options, tabled=False))
    # HTTP reads these values in its own way: see docs/clients.md.
    declared = [edge for edge in declared if (edge.name, edge.value) not in [("top_k", -1), ("top_p", 0), ("seed", -1)]]
    for route in application(None, None, None, None).router.routes():
        path = route.resource.canonical
        if route.method == "GET":
            ids = [Edge((_Field("id"),), value, None) for value in (FILLER * 4000, f"{model}:{FILLER * 4000}", "%ff")]
            yield Way(f"GET {path}", ids, functools.partial(_get, client, path))
        elif path.startswith("/v1/audio/"):
            own = [Edge((_Field(each),), value, None) for each in AudioForm.__struct_fields__ for value in _ODD_JSON]
            own += [Edge((_Field(each),), FILLER * 5000, True) for each in ("language", "session_id")]
            yield Way(f"POST {path}", own, functools.partial(_post_form, client, path, {"model": model, "file": b"1"}))
        elif route.method != "HEAD":
            kind, name, prompt, entry, most = posts[path]
            generates = "token" not in path and not issubclass(kind, PooledBody)
            own = [edge for edge in declared if generates and edge.path[0].name not in kind.__struct_fields__]
            own += [Edge((_Field(name),), [entry] * 64, False), Edge((_Field(name),), [entry] * (most + 1), True)]
            names = {*kind.__struct_fields__}
            if kind in (CompletionBody, ChatBody):
                names |= {
                    *options.cls.__struct_fields__,
                    *ChatFields.__struct_fields__,
                    *vllm.FIELDS,
                    *vllm.CHAT_FIELDS,
                }
            own += [Edge((_Field(each),), value, None) for each in sorted(names) for value in _ODD_JSON]
            base = {"model": model, name: prompt} | ({"max_tokens": 2} if generates else {})
            base |= {"query": "Hi"} if kind is RerankBody else {}
            yield Way(f"POST {path}", own, functools.partial(_post, client, path, base))


def _get(client, path, *chosen):
    return _outcome(send(client.runtime, path.format(id=chosen[-1].value)))


def _post(client, path, base, *chosen):
    for edge in chosen:
        base = base | ({edge.name: edge.value} if len(edge.path) == 1 else filled({}, edge))
    return _outcome(send(client.runtime, path, base))


def _post_form(client, path, base, *chosen):
    return _outcome(send_form(client.runtime, path, base | {edge.name: edge.value for edge in chosen}))


def _outcome(reply):
    return _HTTP_CODES.get(reply.status, f"HTTP {reply.status}"), "" if reply.status == 200 else reply.data.decode()

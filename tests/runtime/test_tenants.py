"""What one tenant can see, use and change of another's, by every way in; and each one's limits and share."""

import contextlib
import json
import urllib.request
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from google.protobuf.message_factory import GetMessageClass
from prometheus_client.parser import text_string_to_metric_families

import enginehouse
from enginehouse.endpoint import METHODS
from runtime_service.api.http.routes import application
from runtime_service.api.triton import kserve_pb2
from tests.adapters.peft_files import random_peft
from tests.runtime.support import ENDLESS, LONG_CONTEXT, refused, runtime
from tests.support.forms import send_form
from tests.support.http import send
from tests.support.services import wait_until

pytestmark = pytest.mark.slow

LINES = {
    "boss": "manage {} name=boss",
    "ants": "adapt {} tenant=ants name=ant-1 models=open,other-* max_priority=5 max_adapters=1",
    "bees": "adapt {} tenant=bees",
    "plain": "generate {}",
    "few": "generate {} tenant=few max_requests=2 max_priority=-1",
    "slow": "generate {} tenant=slow tokens_per_minute=60",
}
# The bees', and a model that the ants' token does not cover.
ADAPTER, MODEL = "honey", "hive"
TRITON = kserve_pb2.DESCRIPTOR.services_by_name["Inference"].methods_by_name
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}


def token(who):
    return f"{who}-token-for-these-tests"


@pytest.fixture(scope="module")
def fleet(client, serve, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    (folder / "tokens").write_text("".join(line.format(token(who)) + "\n" for who, line in LINES.items()))
    served = serve(config=LONG_CONTEXT, max_lora_rank=8, max_virtual_tokens=8)
    settings = {"tokens_file": folder / "tokens", "http_listen": "127.0.0.1:0", "metrics_listen": "127.0.0.1:0"}
    with runtime(client.home / "store", folder, echo=False, **settings) as own, contextlib.ExitStack() as stack:
        clients = {
            who: stack.enter_context(enginehouse.Client(runtime=own.runtime_address, token=token(who), retries=0))
            for who in LINES
        }
        fleet = SimpleNamespace(runtime=own, store=client.home / "store", **clients)
        fleet.loras = [random_peft(served.folder, folder / f"lora-{seed}", seed) for seed in range(2)]
        for name in ("open", MODEL):
            fleet.boss.load(name, served.artifact, max_batch_size=8)
            fleet.honey = fleet.bees.put_lora(name, ADAPTER, fleet.loras[0])
        yield fleet
        for name in ("open", MODEL):
            fleet.boss.unload(name, adapters="drop")


def request(model, adapter):
    return {"model": model, "lora": adapter, "text": "Hi", "options": {"max_tokens": 1}}


def named(model, adapter):
    return {"model": model, "name": adapter}


def put(model, adapter):
    return {"header": {"model": model, "name": "x"}}


def inference(model, adapter):
    tensors = {"prompts": "Hi", "lora_uids": adapter}
    inputs = [
        {"name": name, "datatype": "BYTES", "shape": [1, 1], "contents": {"strings": [value.encode()]}}
        for name, value in tensors.items()
    ]
    inputs.append({"name": "max_output_len", "datatype": "INT64", "shape": [1, 1], "contents": {"int64s": [1]}})
    return {"model_name": model, "inputs": inputs}


def posted(**fields):
    return lambda model, adapter: {"model": f"{model}:{adapter}", **fields}


CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
# Only a manager may call it.
MANAGERS = None
# Its answer names no model and no adapter.
NAMELESS = ((), lambda model, adapter: {})
# What the answer tells of, and the request that asks about a model and an adapter.
BY_MODEL, BY_BOTH, LISTS = ("model",), ("model", "adapter"), ("lists",)
RULES = {
    **dict.fromkeys(["SubmitBuild", "GetBuild", "ListBuilds", "WatchBuild", "CancelBuild"], MANAGERS),
    **dict.fromkeys(["UploadSource", "GetSourceUpload", "GetArtifact", "ListArtifacts", "TagArtifact"], MANAGERS),
    **dict.fromkeys(["LabelArtifact", "DownloadArtifact", "DeleteArtifact", "CollectGarbage"], MANAGERS),
    **dict.fromkeys(["LoadModel", "UpdateModel", "PromoteCanary", "CancelCanary", "UnloadModel"], MANAGERS),
    **dict.fromkeys(["ListModelVersions", "WatchModel", "UpdateWeights", "SleepModel", "WakeModel"], MANAGERS),
    "GetModel": (BY_MODEL, lambda model, _: {"name": model}),
    "ListModels": (LISTS, lambda *_: {"include_unloaded": True}),
    "Tokenize": (BY_MODEL, lambda model, _: {"model": model, "text": "Hi"}),
    "Generate": (BY_BOTH, lambda *names: {"submissions": [{"request": request(*names)}]}),
    "GenerateStream": (BY_BOTH, lambda *names: {"request": request(*names)}),
    "GenerateOnce": (BY_BOTH, lambda *names: {"request": request(*names)}),
    # These go on as GenerateOnce does, to a model that refuses their task before it looks at an adapter.
    "Embed": (BY_MODEL, lambda model, _: {"model": model, "texts": ["Hi"]}),
    "Classify": (BY_MODEL, lambda model, _: {"model": model, "texts": ["Hi"]}),
    "Rerank": (BY_MODEL, lambda model, _: {"model": model, "query": "Hi", "documents": ["Hi"]}),
    # A put's name is always in the caller's own space: see the tests below, also for the upload's id.
    "PutLora": (BY_MODEL, put),
    "PutPromptTable": (BY_MODEL, put),
    "GetAdapterUpload": NAMELESS,
    "GetAdapter": (BY_BOTH, named),
    "ListAdapterVersions": (BY_BOTH, named),
    "DeleteAdapter": (BY_BOTH, named),
    "ListAdapters": (BY_MODEL + LISTS, lambda model, _: {"model": model}),
    **dict.fromkeys(["ServerLive", "ServerReady", "ServerMetadata", "GET /health"], NAMELESS),
    **dict.fromkeys(["ModelReady", "ModelMetadata", "ModelConfig"], (BY_MODEL, lambda model, _: {"name": model})),
    "RepositoryIndex": (LISTS, lambda *_: {}),
    "ModelInfer": (BY_BOTH, inference),
    "ModelStreamInfer": (BY_BOTH, inference),
    "GET /v1/models": (LISTS, lambda *_: {}),
    "GET /v1/models/{id}": (BY_BOTH, lambda model, adapter: {"id": f"{model}:{adapter}"}),
    "POST /v1/completions": (BY_BOTH, posted(prompt="Hi", max_tokens=1)),
    "POST /v1/chat/completions": (BY_BOTH, posted(**CHAT, max_tokens=1)),
    "POST /v1/responses": (BY_BOTH, posted(input="Hi", max_output_tokens=1)),
    "POST /v1/messages": (BY_BOTH, posted(**CHAT, max_tokens=1)),
    "POST /v1/messages/count_tokens": (BY_BOTH, posted(**CHAT)),
    "POST /v1/embeddings": (BY_BOTH, posted(input="Hi")),
    "POST /v1/rerank": (BY_BOTH, posted(query="Hi", documents=["Hi"])),
    "POST /v1/audio/transcriptions": (BY_BOTH, posted(file=b"RIFF")),
    "POST /v1/audio/translations": (BY_BOTH, posted(file=b"RIFF")),
    "POST /tokenize": (BY_BOTH, posted(prompt="Hi")),
    "POST /detokenize": (BY_BOTH, posted(tokens=[5])),
}
ROUTES = [
    f"{route.method} {route.resource.canonical}"
    for route in application(None, None, None, None).router.routes()
    if route.method != "HEAD"
]


def call(address, way, who, *messages):
    """All that the caller gets, as text, without the times that differ from call to call."""
    method = METHODS.get(way) or TRITON[way]
    service = method.containing_service.full_name if way in METHODS else "inference.GRPCInferenceService"
    data = [GetMessageClass(method.input_type)(**fields).SerializeToString() for fields in messages]
    with grpc.insecure_channel(address) as channel:
        stub = channel.stream_stream(f"/{service}/{way}", None, GetMessageClass(method.output_type).FromString)
        try:
            answers = list(stub(iter(data), metadata=[("authorization", f"Bearer {token(who)}")], timeout=120))
        except grpc.RpcError as error:
            return f"{error.code().name} {error.details()}"
    return "".join(line for answer in answers for line in str(answer).splitlines(True) if "_seconds" not in line)


def ask(fleet, way, who, fields):
    if way not in ROUTES:
        return call(fleet.runtime.runtime_address, way, who, fields)
    verb, path = way.split()
    headers = {"Authorization": f"Bearer {token(who)}", "x-request-id": "1"}
    body, path = (fields, path) if verb == "POST" else (None, path.format(**fields))
    reply = (send_form if "file" in fields else send)(fleet.runtime.service, path, body, headers)
    return f"{reply.status} {reply.data.decode()}"


def test_every_rpc_and_route_has_a_rule():
    assert RULES.keys() == {*METHODS, *TRITON, *ROUTES}


@pytest.mark.parametrize("way", [way for way, rule in RULES.items() if rule is not MANAGERS])
def test_to_a_tenant_anothers_things_do_not_exist(fleet, way):
    tells_of, fields = RULES[way]

    def answer(who, model, adapter):
        return ask(fleet, way, who, fields(model, adapter))

    def tells_apart(who, there, absent):
        (name,), (other,) = set(there) - set(absent), set(absent) - set(there)
        return answer(who, *there).replace(name, other) != answer(who, *absent)

    cases = {"model": [(MODEL, ADAPTER), ("nest", ADAPTER)], "adapter": [("open", ADAPTER), ("open", "syrup")]}
    for subject in cases.keys() & tells_of:
        assert not tells_apart("ants", *cases[subject]), subject
        if way != "DeleteAdapter":
            assert tells_apart("bees", *cases[subject]), subject
    shown = {who: answer(who, "open", "syrup") for who in ("ants", "bees")}
    assert not any(name in shown["ants"] for name in (MODEL, ADAPTER, fleet.honey.digest))
    assert any(name in shown["bees"] for name in (MODEL, ADAPTER)) == ("lists" in tells_of)
    assert [fleet.bees.get_adapter(name, ADAPTER).digest for name in ("open", MODEL)] == [fleet.honey.digest] * 2


def test_a_tenant_may_call_nothing_that_is_for_managers(fleet):
    """The builder has no call for any other role: test_security.py."""
    for way in (way for way, rule in RULES.items() if rule is MANAGERS):
        if METHODS[way].containing_service.name == "RuntimeService":
            fields = {"header": {"name": "open"}} if way == "UpdateWeights" else {"name": "open"}
            assert ask(fleet, way, "bees", fields).startswith("PERMISSION_DENIED"), way


def test_each_tenant_has_its_own_names_beside_the_shared_ones(fleet):
    ants, bees, boss = fleet.ants, fleet.bees, fleet.boss
    shared = boss.put_lora("open", "common", fleet.loras[0])
    own = ants.put_lora("open", ADAPTER, fleet.loras[1], labels={"for": "ants"})
    assert (own.tenant, own.version, shared.tenant) == ("ants", 1, "")
    used = [who.generate("open", "Hi", lora=ADAPTER, **GREEDY).summary.lora for who in (ants, bees)]
    assert used == [own.digest, fleet.honey.digest] and own.digest != fleet.honey.digest
    for who, listed in [(ants, ["", "ants"]), (fleet.plain, [""]), (boss, ["", "ants", "bees"])]:
        assert [adapter.tenant for adapter in who.list_adapters("open")] == listed
    assert [adapter.tenant for adapter in boss.list_adapters("open", labels={"for": "ants"})] == ["ants"]
    assert ants.generate("open", "Hi", lora="common", **GREEDY).summary.lora == shared.digest
    assert "MODEL_NOT_FOUND" in ask(fleet, "POST /tokenize", "plain", {"model": ADAPTER, "prompt": "Hi"})

    with refused("PERMISSION_DENIED", "ADAPTER_IS_SHARED"):
        ants.delete_adapter("open", "common")
    with refused("PERMISSION_DENIED", "SOURCE_NOT_ALLOWED"):
        ants.rollback_adapter("open", "common", version=1)
    with refused("FAILED_PRECONDITION", "TOO_MANY_ADAPTERS"):
        ants.put_lora("open", "second", own.digest)
    with refused("PERMISSION_DENIED", "ROLE_MISSING"):
        fleet.few.put_lora("open", "mine", fleet.loras[0])
    with refused("INVALID_ARGUMENT", "INVALID_NAME"):
        ants.generate("open", "Hi", lora=f"bees/{ADAPTER}")
    for act in (ants.get_adapter, ants.list_adapter_versions, ants.delete_adapter):
        with refused("PERMISSION_DENIED", "ROLE_MISSING"):
            act("open", ADAPTER, tenant="bees")
    with refused("PERMISSION_DENIED", "ROLE_MISSING"):
        ants.put_lora("open", ADAPTER, fleet.loras[1], tenant="bees")
    boss.delete_adapter("open", "common")
    for source in (fleet.honey.digest, "owner/repository", "/absent"):
        with refused("PERMISSION_DENIED", "SOURCE_NOT_ALLOWED"):
            ants.put_lora("open", "copy", source)
    boss.delete_adapter("open", ADAPTER, tenant="ants")
    assert ants.list_adapters("open") == []

    changes = [line for line in fleet.runtime.log_lines() if line["message"] == "Changed"]
    assert [(line["caller"], line["action"], line["adapter"]) for line in changes[-4:]] == [
        ("boss", "put_lora", "common"),
        ("ant-1", "put_lora", f"ants/{ADAPTER}"),
        ("boss", "delete_adapter", "common"),
        ("boss", "delete_adapter", f"ants/{ADAPTER}"),
    ]
    assert "token-for-these" not in fleet.runtime.service.log.read_text()


def test_a_tenant_returns_to_an_earlier_version_of_its_adapter(fleet):
    versions = [fleet.ants.put_prompt_table("open", "rows", np.full((2, 64), value, np.float32)) for value in (1, 2)]
    back = fleet.ants.rollback_adapter("open", "rows")
    assert (back.version, back.digest) == (3, versions[0].digest)
    assert [each.version for each in fleet.ants.list_adapter_versions("open", "rows")] == [3, 2, 1]
    with refused("PERMISSION_DENIED", "SOURCE_NOT_ALLOWED"):
        fleet.bees.put_prompt_table("open", "rows", versions[1].digest)
    fleet.ants.delete_adapter("open", "rows")


def test_an_unfinished_upload_is_its_tenants(fleet):
    header = {"model": "open", "name": "part", "resumable": {"id": "same", "size": 9}}
    parts = [{"header": header}, {"chunk": {"path": "a", "data": b"1234"}}]
    assert call(fleet.runtime.runtime_address, "PutLora", "bees", *parts).startswith("UNAVAILABLE")
    assert [ask(fleet, "GetAdapterUpload", who, {"id": "same"}) for who in ("bees", "ants")] == ["received: 4\n", ""]


def test_tenants_share_no_cached_prefix(fleet):
    prompt = list(range(5, 105))
    hits = [getattr(fleet, who).generate("open", prompt, **GREEDY).summary for who in ("ants", "bees", "plain", "ants")]
    assert [summary.cached_tokens > 0 for summary in hits] == [False, False, False, True]


def test_priority_is_bounded(fleet):
    assert fleet.ants.generate("open", "Hi", priority=5, **GREEDY).token_ids
    assert fleet.plain.generate("open", "Hi", priority=1000, **GREEDY).token_ids
    for who, priority in [(fleet.ants, 6), (fleet.bees, 1), (fleet.few, 1)]:
        with refused("PERMISSION_DENIED", "PRIORITY_TOO_HIGH"):
            who.generate("open", "Hi", priority=priority)


def test_a_limit_on_requests_says_when_to_try_again_by_every_protocol(fleet):
    with fleet.few.session() as session:
        *admitted, excess = (session.submit("open", "Hi", **ENDLESS) for _ in range(3))
        first = next(results := session.results())
        error = first.summary.error
        assert (first.request_id, error.reason, error.retry_seconds) == (excess, "TOO_MANY_REQUESTS", 1)
        for each in admitted:
            session.cancel(each)
        assert [result.finish_reason for result in results] == ["cancelled"] * 2
    body, headers = {"model": "open", "prompt": ["Hi"] * 3, **ENDLESS}, {"Authorization": f"Bearer {token('few')}"}
    reply = send(fleet.runtime.service, "/v1/completions", body, headers)
    assert (reply.status, reply.headers["Retry-After"]) == (429, "1")


def test_tokens_a_minute_are_limited_counted_and_logged(fleet):
    """test_tokens_file.py has the allowance's refilling."""
    assert fleet.slow.generate("open", [5] * 400, max_tokens=10, ignore_eos=True).summary.output_tokens == 10
    with pytest.raises(enginehouse.Error) as caught:
        fleet.slow.generate("open", "Hi")
    # 350 tokens too many, at one a second.
    assert caught.value.reason == "TOKEN_RATE_EXCEEDED" and 200 < caught.value.retry_seconds <= 351
    assert "RESOURCE_EXHAUSTED" in ask(fleet, "ModelInfer", "slow", inference("open", "-1"))

    with urllib.request.urlopen(f"http://{fleet.runtime.service.addresses['metrics']}/metrics") as page:
        samples = [each for family in text_string_to_metric_families(page.read().decode()) for each in family.samples]
    own = [each for each in samples if each.labels.get("tenant") == "slow"]
    counts = {each.labels.get("kind") or each.labels["outcome"]: each.value for each in own}
    assert (counts["prompt"], counts["output"], counts["length"], counts["TOKEN_RATE_EXCEEDED"]) == (400, 10, 1, 2)
    line = next(line for line in fleet.runtime.log_lines() if line.get("tenant") == "slow")
    assert (line["model"], line["prompt_tokens"], line["output_tokens"]) == ("open", 400, 10)
    assert 0 < line["queue_seconds"] <= line["first_token_seconds"] <= line["total_seconds"]


def test_a_first_token_waits_for_a_full_batch_of_its_own_and_not_for_anothers_flood(fleet):
    """The batch has 8 places. tests/native/test_tenants.py counts the steps."""

    @contextlib.contextmanager
    def keeping_busy(who, requests):
        with who.session() as session:
            ids = [session.submit("open", [5 + index % 200] * 8, whole=True, **ENDLESS) for index in range(requests)]
            wait_until(lambda: load() == (8, requests - 8))
            yield
            for each in ids:
                session.cancel(each)
            assert {result.finish_reason for result in session.results()} == {"cancelled"}

    def load():
        stats = fleet.boss.get_model("open").stats
        return stats.running, stats.waiting

    with fleet.ants.session() as own:
        with keeping_busy(fleet.ants, 8):
            own.submit("open", [300] * 32, max_tokens=1)
            wait_until(lambda: load() == (8, 1))
        assert next(own.results()).summary.error is None
    with keeping_busy(fleet.bees, 400):
        summary = fleet.ants.generate("open", [301] * 32, max_tokens=1, ignore_eos=True, deadline_seconds=120).summary
    print(f"The first token beside a flood: {summary.first_token_seconds * 1e3:.1f} ms")
    assert summary.output_tokens == 1


def test_only_a_record_with_something_new_has_a_format_that_the_first_release_refuses(fleet):
    def stored_format():
        (path,) = fleet.store.glob(f"records/pools/*/{MODEL}.json")
        return json.loads(path.read_text())["format_version"]

    assert stored_format() == 2
    fleet.bees.delete_adapter(MODEL, ADAPTER)
    assert stored_format() == 1
    fleet.boss.update_model(MODEL, labels={"a": "b"})
    assert stored_format() == 2
    fleet.boss.update_model(MODEL, labels={"a": ""})
    assert stored_format() == 1
    fleet.bees.put_lora(MODEL, ADAPTER, fleet.loras[0])

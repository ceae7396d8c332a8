"""Work that is counted before it is done, and answers that are bounded while they gather."""

import asyncio
import json
import random
import threading
from types import SimpleNamespace

import grpc
import pytest

from builder_service.api.listing import page_of_builds
from enginehouse.encoding import encode_request
from enginehouse.v1 import builder_pb2, generation_pb2, runtime_pb2, runtime_pb2_grpc
from model_executors.protocol import Decoding
from model_formats.generation_defaults import GenerationDefaults
from model_formats.text.tokenizer import Tokenizer
from runtime_service.api.openai.bodies import read_completion
from runtime_service.requests.costs import MAX_CALL_WEIGHT, AnswerLimit
from runtime_service.requests.decoding import Situation, resolve
from runtime_service.requests.inputs import Request
from runtime_service.requests.options import Options
from runtime_service.requests.places import Places
from service_core import lanes
from service_core.errors import InvalidArgument, ResourceExhausted
from service_core.rpc import messages, wire
from service_core.rpc.limits import check_limits
from tests.limits.bystander import bystander
from tests.support.http import send
from tests.support.tiny_tokenizers import write_byte_level


def order_of(jobs):
    """The order in which `(owner, cost)` jobs begin, if all arrive while their lane is busy."""
    busy, done = [threading.Event(), threading.Event()], []

    async def main():
        blockers = [asyncio.create_task(lanes.run(str(each), jobs[0][1], each.wait)) for each in busy]
        await asyncio.sleep(0)
        tasks = [asyncio.create_task(lanes.run(*job, done.append, job)) for job in jobs]
        await asyncio.sleep(0)
        tasks.pop(0).cancel()
        await asyncio.sleep(0.01)
        busy[0].set()
        await asyncio.gather(*tasks)
        busy[1].set()
        await asyncio.gather(*blockers)

    asyncio.run(main())
    return done


def test_short_work_and_another_models_work_pass_a_flood_and_abandoned_work_is_not_done():
    done = order_of([("gone", 100_000), *[("a", 100_000)] * 30, ("a", 3000), ("b", 100_000)])
    assert done.index(("a", 3000)) <= 1
    assert done.index(("b", 100_000)) <= 3
    assert len(done) == 32


def test_short_work_runs_while_every_thread_for_long_work_is_busy():
    release = threading.Event()

    async def main():
        long = [asyncio.create_task(lanes.run("a", 10**6, release.wait, 60)) for _ in range(8)]
        await asyncio.sleep(0)
        await lanes.run("a", 3000, release.set)
        return await asyncio.gather(*long)

    assert all(asyncio.run(main()))


def test_a_list_is_counted_before_it_is_converted(monkeypatch):
    read = []
    monkeypatch.setattr(messages, "refuse_unknown_fields", read.append)
    with pytest.raises(InvalidArgument, match="stop_sequences has 65 entries; the most is 64"):
        messages.to_struct(generation_pb2.Request(options={"stop_sequences": [{}] * 65}), Request)
    assert len(read) == 2


def test_a_message_is_counted_before_it_is_parsed(monkeypatch):
    monkeypatch.setattr(wire, "MAX_FIELDS", 5000)
    monkeypatch.setattr(wire, "_UNCOUNTED_BYTES", 5000)

    def parsed(data):
        return asyncio.run(wire.parse(data, generation_pb2.Request))

    fits = generation_pb2.Request(text="a" * 10**6, options={"stop_sequences": [{}] * 4990, "temperature": 1})
    assert parsed(fits.SerializeToString()) == fits
    assert len(parsed(encode_request("m", [300] * 79_000).SerializeToString()).token_ids.ids) == 79_000
    for name, fields in (("stop", {"options": {"stop": [""] * 5000}}), ("ids", {"token_ids": {"ids": [1] * 81_000}})):
        with pytest.raises(InvalidArgument, match=f"^{name} takes the message past 5000"):
            parsed(generation_pb2.Request(**fields).SerializeToString())
    rng, data = random.Random(0), fits.SerializeToString()[-6000:]
    for _ in range(50):
        with pytest.raises(InvalidArgument):
            parsed(rng.randbytes(9) + data + b"\xff")


def test_a_models_queue_is_bounded_by_what_its_requests_hold():
    places = Places(max_requests=100)
    full, alone = places.take("a", 4 * MAX_CALL_WEIGHT), places.take("b", 100 * MAX_CALL_WEIGHT)
    with full, alone, pytest.raises(ResourceExhausted, match="--max-requests"), places.take("a", 1):
        pass
    with places.take("a", 1), places.take("a", 1):
        pass


def test_many_prompts_share_their_options_whose_words_are_tokenized_once(tmp_path):
    write_byte_level(tmp_path, 320)
    tokenizer, body = Tokenizer(tmp_path), {"prompt": ["a"] * 30, "bad_words": ["one", "two"]}
    sizes = {"vocab_size": 320, "beam_width": 1, "prompt_length": 1, "room": 9}
    requests = read_completion(json.dumps(body).encode()).requests("m", {})
    for request in requests:
        assert request.options is requests[0].options
        resolve(request.options, Situation(defaults=GenerationDefaults(), tokenizer=tokenizer, **sizes))
    assert tokenizer.encode_words.cache_info()[:2] == (29, 1)


def test_the_product_of_prompts_and_options_is_limited(client, serve):
    body = {"model": serve().name, "max_tokens": 1, "bad_words": [f"w{number}" for number in range(4096)]}
    assert len(send(client.runtime, "/v1/completions", body | {"prompt": ["a"] * 3}).json()["choices"]) == 3
    for options in ({}, {"bad_words": [], "draft_tokens": [5] * 100_000}, {"bad_words": [], "n": 64, "temperature": 1}):
        reply = send(client.runtime, "/v1/completions", body | options | {"prompt": ["a"] * 4096})
        assert (reply.status, reply.json()["error"]["code"]) == (400, "LIMIT_EXCEEDED")


@pytest.mark.slow
def test_the_largest_messages_stall_nobody(client, serve):
    name = serve().name
    request = runtime_pb2.GenerateOnceRequest(request={"model": name, "text": "Hi"}).SerializeToString()
    options = runtime_pb2.GenerateOnceRequest(request={"options": {"stop_sequences": [{}] * 1000}}).SerializeToString()
    with bystander(client, name), grpc.insecure_channel(client.runtime_address) as channel:
        with pytest.raises(grpc.RpcError, match="stop_sequences"):
            channel.unary_unary("/enginehouse.v1.RuntimeService/GenerateOnce")(request + options * 30_000)
        for entry in (b"[],", b"5,"):
            body = b'{"model":"%s","echo":true,"prompt":[%s5]}' % (name.encode(), entry * 20_000_000)
            assert send(client.runtime, "/v1/completions", body).status == 400


@pytest.mark.parametrize("prompt", [[5] * 600 + [-1], [5] * 600 + [2**70]])
def test_an_echoed_prompt_is_measured_before_it_is_decoded(client, serve, prompt):
    reply = send(client.runtime, "/v1/completions", {"model": serve().name, "prompt": prompt, "echo": True})
    assert (reply.status, reply.json()["error"]["code"]) == (400, "PROMPT_TOO_LONG")


@pytest.mark.parametrize(
    ("fields", "fits"),
    [
        ({"generation_logits": True}, False),
        ({"generation_logits": True, "end_ids": (2,)}, True),
        ({"generation_logits": True, "end_ids": (2,), "min_tokens": 26}, False),
        ({"generation_logits": True, "max_tokens": 25}, True),
        ({"context_logits": True, "end_ids": (2,)}, False),
        ({"logprobs": 20, "n": 8}, False),
        ({"logprobs": 20}, True),
    ],
)
def test_an_answer_is_refused_by_what_it_is_certain_to_hold(fields, fits):
    limit, decoding = AnswerLimit(10**6, 10**5), Decoding(**{"max_tokens": 100, **fields})
    if fits:
        limit.expect(decoding, Options(), prompt_length=26, vocab_size=1000)
    else:
        with pytest.raises(ResourceExhausted):
            limit.expect(decoding, Options(), prompt_length=26, vocab_size=1000)


def test_logits_that_one_message_cannot_carry_are_refused_before_any_step(client, serve):
    name = serve(config={"vocab_size": 4096}).name
    request = encode_request(name, "Hi", n=64, temperature=1, max_tokens=500, ignore_eos=True, generation_logits=True)
    steps = client.get_model(name).stats.steps
    with grpc.insecure_channel(client.runtime_address) as channel, pytest.raises(grpc.RpcError, match="256 MiB"):
        runtime_pb2_grpc.RuntimeServiceStub(channel).GenerateOnce(runtime_pb2.GenerateOnceRequest(request=request))
    assert client.get_model(name).stats.steps <= steps + 2


def test_the_token_of_a_page_of_builds_is_taken_back_however_many_share_a_second():
    builds = [SimpleNamespace(id=f"{number:020x}", created=1000) for number in range(1000)]
    queue = SimpleNamespace(newest=lambda states, limit=None, since=None, until=1000: builds[:limit] * (until >= 1000))
    request = builder_pb2.ListBuildsRequest(page_token=page_of_builds(queue, [], 100, "")[1])
    check_limits(request)
    assert page_of_builds(queue, [], 100, request.page_token)[0] == builds[100:200]

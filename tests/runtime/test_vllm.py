"""The routes and fields that scripts written for vLLM use."""

import contextvars
import functools
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from runtime_service.api.http.names import _in_full
from service_core.errors import InvalidArgument
from service_core.options.load import LoadOptions
from service_core.rpc.caller import CALLER, Caller
from service_core.store.pools import ModelRecord
from tests.runtime.test_http import CHAT, MESSAGE, meaning
from tests.support.http import send

PROMPT = list(range(5, 85))


@pytest.fixture
def ask(client, serve):
    def ask(path="/v1/completions", **body):
        plain = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0} if path == "/v1/completions" else {}
        reply = send(client.runtime, path, {"model": serve().name, **plain, **body})
        assert reply.status == 200, reply.data
        return reply.events() if body.get("stream") else reply.json()

    return ask


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"guided_json": {"const": None}, "guided_decoding_backend": "xgrammar"}, {"json_schema": '{"const": null}'}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
        ({"guided_choice": ["a"]}, {"choices": ["a"]}),
        ({"structured_outputs": {"choice": ["a"], "disable_fallback": False}}, {"choices": ["a"]}),
        ({"structured_outputs": {"json_object": True}}, {"response_format": {"type": "json_object"}}),
        ({"add_generation_prompt": False}, {"chat_template_kwargs": {"add_generation_prompt": False}}),
        ({"continue_final_message": True}, {"chat_template_kwargs": {"continue_final_message": True}}),
        ({"thinking_token_budget": 5, "add_special_tokens": False}, {"max_reasoning_tokens": 5}),
    ],
)
def test_fields_under_other_names(sent, meant):
    assert meaning(CHAT | sent) == meaning(CHAT | meant)


@pytest.mark.parametrize(
    "sent", [{"guided_grammar": "a"}, {"structured_outputs": {"grammar": "a"}}, {"guided_regex": "a", "regex": "b"}]
)
def test_guides_that_cannot_be_honoured_are_refused(sent):
    with pytest.raises(InvalidArgument, match=next(iter(sent))):
        meaning(CHAT | sent)


def test_tokenize_and_detokenize_agree_with_transformers(client, serve, ask):
    tokenizer, length = AutoTokenizer.from_pretrained(serve().folder), client.get_model(serve().name).limits.max_seq_len
    ids = tokenizer.encode("Hi there")
    expected = {"count": len(ids), "max_model_len": length, "tokens": ids}
    names = tokenizer.convert_ids_to_tokens(ids)
    assert ask("/tokenize", prompt="Hi there", return_token_strs=True) == expected | {"token_strs": names}
    assert ask("/detokenize", tokens=ids) == {"prompt": tokenizer.decode(ids)}
    assert ask("/detokenize", tokens=[]) == {"prompt": ""}
    text = tokenizer.apply_chat_template([MESSAGE], add_generation_prompt=False, tokenize=False)
    chat = ask("/tokenize", messages=[MESSAGE], add_generation_prompt=False)
    assert chat["tokens"] == tokenizer.encode(text, add_special_tokens=False)
    assert send(client.runtime, f"/v1/models/{serve().name}").json()["max_model_len"] == length


def test_token_ids_and_running_usage(client, serve, ask):
    own = client.generate(serve().name, PROMPT, max_tokens=4, temperature=0).token_ids
    (choice,) = ask(return_token_ids=True)["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (PROMPT, own)
    running = {"include_usage": True, "continuous_usage_stats": True}
    body = {"messages": [MESSAGE], "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
    *chunks, _ = ask("/v1/chat/completions", **body, stream=True, stream_options=running)
    prompt, count = client.tokenize(serve().name, messages=[MESSAGE]), 0
    assert [chunk.get("prompt_token_ids") for chunk in chunks] == [prompt] + [None] * (len(chunks) - 1)
    for chunk in chunks:
        count += len(chunk["choices"][0]["token_ids"])
        assert (chunk["usage"]["prompt_tokens"], chunk["usage"]["completion_tokens"]) == (len(prompt), count)
    assert count == 4


def test_prompt_logprobs(client, serve, ask):
    own = client.generate(serve().name, PROMPT, max_tokens=1, prompt_logprobs=2).prompt_logprobs
    first, *positions = ask(prompt_logprobs=2)["choices"][0]["prompt_logprobs"]
    assert first is None
    for position, entry in zip(positions, own, strict=True):
        assert position[str(entry.token_id)]["logprob"] == pytest.approx(entry.logprob, abs=1e-4)
        assert [position[str(token_id)]["rank"] for token_id in entry.top_ids] == [1, 2]


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_stop_token_ids(ask, ignore_eos):
    body = {"stop_token_ids": [9], "logit_bias": {9: 100}, "min_tokens": 2, "ignore_eos": ignore_eos}
    (choice,) = ask(**body, return_token_ids=True)["choices"]
    assert (choice["finish_reason"], len(choice["token_ids"])) == ("stop", 2)


def test_truncation_keeps_the_prompts_end(client, serve, ask):
    assert ask(truncate_prompt_tokens=3, echo=True)["choices"] == ask(prompt=PROMPT[-3:], echo=True)["choices"]
    limits = client.get_model(serve().name).limits
    usage = ask(prompt=[5] * (limits.max_seq_len + 9), truncate_prompt_tokens=-1, ignore_eos=True)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (
        min(limits.max_input_len, limits.max_seq_len - 4),
        4,
    )


def test_a_prefix_is_shared_only_under_one_salt(ask):
    counts = [ask(cache_salt=f"vllm-{salt}")["usage"]["prompt_tokens_details"]["cached_tokens"] for salt in "aab"]
    assert [count > 0 for count in counts] == [False, True, False]


def test_aliases_and_bare_adapters():
    def record(aliases, adapters):
        return ModelRecord(options=LoadOptions(aliases=aliases), adapters=dict.fromkeys(adapters))

    records = {"a": record(("org/A", "b"), {"sql", "both"}), "b": record((), {"both", "a"})}
    models = SimpleNamespace(pool=SimpleNamespace(records=records), permitted=dict)
    in_full = functools.partial(contextvars.Context().run, lambda name: CALLER.set(Caller()) and _in_full(models, name))
    meant = {"org/A": "a", "org/A:sql": "a:sql", "sql": "a:sql", "sql@sha256:0": "a:sql@sha256:0", "a": "a", "b": "b"}
    assert {name: in_full(name) for name in meant} == meant
    with pytest.raises(InvalidArgument, match="a:both, b:both"):
        in_full("both")


def test_a_name_with_a_slash_and_an_alias(client, serve, ask):
    client.load("Org/Tiny", serve().artifact, aliases=["tiny-latest"])
    try:
        assert client.collect_garbage(dry_run=True) is not None
        listed = {card["id"]: card["root"] for card in send(client.runtime, "/v1/models").json()["data"]}
        assert listed["Org/Tiny"] == listed["tiny-latest"] == send(client.runtime, "/v1/models/Org/Tiny").json()["id"]
        assert ask(model="Org/Tiny")["choices"] == ask(model="tiny-latest")["choices"] == ask()["choices"]
    finally:
        client.unload("Org/Tiny")

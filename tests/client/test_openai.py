"""OpenAI's own package against the runtime's HTTP port."""

import json
from typing import Literal

import pytest

from enginehouse.launch import start_all
from tests.runtime.support import ENDLESS, cut_short
from tests.support.http import connect

# The package marks its completions call as deprecated.
pytestmark = [pytest.mark.tools, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
openai = pytest.importorskip("openai", reason="openai is not installed")

GREEDY = {"max_tokens": 8, "temperature": 0}
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def api(client):
    with connect(client.runtime) as api:
        yield api


def test_a_model_can_name_an_adapter_of_either_kind(api, client, adapted):
    name, _ = adapted
    assert {name, f"{name}:7", f"{name}:task"} <= {model.id for model in api.models.list()}
    assert api.models.retrieve(f"{name}:7").id == f"{name}:7"
    answers = [api.completions.create(model=name + suffix, prompt="a", **GREEDY) for suffix in ("", ":7", ":task")]
    expected = client.generate_many(
        name, ["a", {"prompt": "a", "lora": "7"}, {"prompt": "a", "prompt_table": "task"}], **GREEDY
    )
    assert [answer.choices[0].text for answer in answers] == [result.text for result in expected]


def test_chat_whole_and_streamed_with_usage_and_log_probabilities(api, client, serve):
    name = serve().name
    expected = client.generate(name, messages=MESSAGES, logprobs=2, **GREEDY)
    call = {"model": name, "messages": MESSAGES, "logprobs": True, "top_logprobs": 2, **GREEDY}
    with api.chat.completions.stream(**call, stream_options={"include_usage": True}) as stream:
        gathered = stream.until_done().current_completion_snapshot
    for answer in (api.chat.completions.create(**call), gathered):
        (choice,) = answer.choices
        assert (choice.message.role, choice.message.content, choice.finish_reason) == (
            "assistant",
            expected.text,
            "length",
        )
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (expected.summary.prompt_tokens, 8)
        for theirs, ours in zip(choice.logprobs.content, expected.logprobs, strict=True):
            assert [top.logprob for top in theirs.top_logprobs] == pytest.approx(ours.top_logprobs, abs=1e-4)
            assert theirs.token == theirs.top_logprobs[0].token


def test_an_earlier_answer_and_text_parts_can_be_sent_back(api, client, serve):
    name = serve().name
    reply = api.chat.completions.create(model=name, messages=MESSAGES, **GREEDY).choices[0].message
    parts = {"role": "user", "content": [{"type": "text", "text": "More"}]}
    answer = api.chat.completions.create(model=name, messages=[*MESSAGES, reply.model_dump(), parts], **GREEDY)
    plain = [*MESSAGES, {"role": "assistant", "content": reply.content}, {"role": "user", "content": "More"}]
    assert answer.choices[0].message.content == client.generate(name, messages=plain, **GREEDY).text


def test_chat_template_kwargs_reach_the_template(api, serve):
    call = {"model": serve().name, "messages": MESSAGES, **GREEDY}
    unprompted = api.chat.completions.create(**call, extra_body={"chat_template_kwargs": {"add_generation_prompt": 0}})
    assert unprompted.usage.prompt_tokens < api.chat.completions.create(**call).usage.prompt_tokens


def test_several_prompts_and_samples_keep_their_indexes(api, client, serve):
    name, prompts, options = serve().name, [[5, 6], [7]], {"n": 2, "seed": 1, "temperature": 1.5, "max_tokens": 6}
    expected = [
        each.text for result in client.generate_many(name, prompts, top_k=9, **options) for each in result.sequences
    ]
    call = {"model": name, "prompt": prompts, "extra_body": {"top_k": 9}, **options}
    assert [(choice.index, choice.text) for choice in api.completions.create(**call).choices] == list(
        enumerate(expected)
    )
    choices = [choice for chunk in api.completions.create(stream=True, **call) for choice in chunk.choices]
    assert ["".join(choice.text for choice in choices if choice.index == index) for index in range(4)] == expected
    assert sorted(choice.index for choice in choices if choice.finish_reason) == [0, 1, 2, 3]


def test_penalties_count_only_generated_tokens(api, client, serve):
    name, prompt = serve().name, list(range(5, 300))
    answer = api.completions.create(model=name, prompt=prompt, presence_penalty=2, **GREEDY).choices[0].text
    assert answer == client.generate(name, prompt, presence_penalty=2, prompt_ignore_length=len(prompt), **GREEDY).text
    assert answer != client.generate(name, prompt, presence_penalty=2, **GREEDY).text


def test_echo_scores_a_prompt(api, client, serve):
    name, prompt = serve().name, "the cat sat"
    (choice,) = api.completions.create(model=name, prompt=prompt, echo=True, logprobs=1, max_tokens=0).choices
    expected = client.generate(name, prompt, max_tokens=1, prompt_logprobs=1).prompt_logprobs
    assert (choice.text, "".join(choice.logprobs.tokens[1:]), choice.logprobs.token_logprobs[0]) == (
        prompt,
        prompt,
        None,
    )
    assert choice.logprobs.token_logprobs[1:] == pytest.approx([entry.logprob for entry in expected], abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize(("prompt", "starts"), [("é the", [0, 0, 0, 1]), ([1, 3, 2], [0, 3, 12])])
def test_text_offsets_point_into_the_text(api, client, serve, prompt, starts, echo, stream):
    name = serve().name
    # A special token, which the text leaves out, and then a word again and again.
    (word,) = client.tokenize(name, " the", add_special_tokens=False)
    call = {"model": name, "prompt": prompt, "echo": echo, "logprobs": 0, "max_tokens": 4, "temperature": 0}
    answer = api.completions.create(**call, logit_bias={word: 100}, stream=stream, extra_body={"forced_first_id": 3})
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    text = "".join(choice.text for choice in choices)
    start = len(text) - len(" the" * 3)
    expected = [*(starts if echo else []), start, start, start + 4, start + 8]
    assert text[start:] == " the" * 3
    assert [offset for choice in choices for offset in choice.logprobs.text_offset] == expected


def test_a_final_message_can_be_continued(api, client, serve):
    name, messages = serve().name, [*MESSAGES, {"role": "assistant", "content": "The"}]
    extra = {"chat_template_kwargs": {"continue_final_message": True}}
    answer = api.chat.completions.create(model=name, messages=messages, extra_body=extra, **GREEDY)
    ids = client.tokenize(name, messages=MESSAGES) + client.tokenize(name, "The", add_special_tokens=False)
    assert answer.usage.prompt_tokens == len(ids)
    assert answer.choices[0].message.content == client.generate(name, ids, **GREEDY).text


def test_nested_fields_that_change_nothing_are_accepted(api, serve):
    schema = {"name": "one", "description": "The number.", "strict": False, "schema": {"const": 1}}
    chunks = api.chat.completions.create(
        model=serve().name,
        messages=MESSAGES,
        response_format={"type": "json_schema", "json_schema": schema},
        stream=True,
        stream_options={"include_obfuscation": False},
    )
    assert json.loads("".join(chunk.choices[0].delta.content for chunk in chunks)) == 1


def test_response_format_gives_an_object_that_parses(api, serve):
    class Verdict(openai.BaseModel):
        colour: Literal["red", "green"]
        sure: bool

    answer = api.chat.completions.parse(model=serve().name, messages=MESSAGES, response_format=Verdict, temperature=0)
    assert (answer.choices[0].finish_reason, type(answer.choices[0].message.parsed)) == ("stop", Verdict)
    assert json.loads(answer.choices[0].message.content).keys() == {"colour", "sure"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "complaint"),
    [
        ({"model": "absent"}, 404, "absent"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "`tools` cannot be honoured"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, 400, "max_completion_tokens differ"),
        ({"temperature": -1}, 400, "temperature"),
        ({"response_format": {"type": "json_object", "schema": {}}}, 400, "`response_format.schema`"),
        ({"response_format": {"type": "json_object", "json_schema": {"schema": {}}}}, 400, "json_schema is used only"),
        ({"response_format": {"type": "text", "json_schema": {"schema": {}}}}, 400, "json_schema is used only"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {}, "x": 1}}}, 400, "json_schema.x`"),
        ({"stream_options": {"chunk_size": True}}, 400, "`stream_options.chunk_size`"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, 400, "`chat_template`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "text": "a"}]}]}, 400, "type `text`"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "a", "x": 1}]}]}, 400, "`content.x`"),
        ({"messages": [{"role": "user", "content": 0}]}, 400, "content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "type `text`"),
        ({"messages": [{"role": "user", "content": "long " * 2000}]}, 400, "at most"),
    ],
)
def test_a_refusal_has_its_status_and_names_the_cause(api, serve, stream, fields, status, complaint):
    with pytest.raises(openai.APIStatusError, match=complaint) as caught:
        api.chat.completions.create(**{"model": serve().name, "messages": MESSAGES, "stream": stream, **fields})
    assert caught.value.status_code == status


def test_hanging_up_frees_the_request(api, client, serve):
    call = {"prompt": "a", "stream": True, "extra_body": ENDLESS}
    with cut_short(client, serve) as name, api.completions.create(model=name, **call) as stream:
        next(stream)


def test_both_surfaces_need_the_runtimes_token(tmp_path):
    triton = pytest.importorskip("tritonclient.grpc")
    token = "a-token-for-this-test"
    (tmp_path / "tokens").write_text(f"generate {token}\n")
    settings = {
        "home": tmp_path,
        "listen": "127.0.0.1:0",
        "http_listen": "127.0.0.1:0",
        "tokens_file": tmp_path / "tokens",
    }
    (runtime,) = start_all({"runtime": settings}, tmp_path)
    try:
        assert list(connect(runtime, token).models.list()) == []
        with pytest.raises(openai.AuthenticationError):
            connect(runtime).completions.create(model="m", prompt="a")
        with triton.InferenceServerClient(runtime.address) as server:
            assert server.is_server_live(headers={"authorization": f"Bearer {token}"})
            with pytest.raises(triton.InferenceServerException, match="UNAUTHENTICATED"):
                server.infer("m", [])
    finally:
        runtime.stop()

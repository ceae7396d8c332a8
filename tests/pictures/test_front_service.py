"""From a file to tokens through real services, beside transformers' own processor and `generate`."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers
from PIL import ExifTags, Image

import enginehouse
from enginehouse.cli import command_parser, generating
from enginehouse.results import join
from tests.pictures.files import anthropic_part, claiming, data_url, openai_part, saved
from tests.pictures.tiny import IMAGE, picture, write_source
from tests.support.http import send
from tests.support.services import wait_until

pytestmark = pytest.mark.slow
GREEDY = {"max_tokens": 5, "temperature": 0, "ignore_eos": True}
PICTURES = [picture(seed) for seed in (0, 1)]
ONE, TWO = FILES = [saved(each) for each in PICTURES]
WHAT = {"type": "text", "text": "What is it?"}


@pytest.fixture(scope="module")
def served(client, tmp_path_factory):
    """`served(family)` gives the model's name and its source."""
    sources = {}

    def served(family):
        if (name := f"front-{family}") not in sources:
            sources[name] = write_source(family, tmp_path_factory.mktemp(family), seed=21)
            client.build(sources[name], name, dtype="float32", verify=False).wait()
            client.load(name)
        return name, sources[name]

    yield served
    for name in sources:
        client.unload(name)


def user(*content):
    return {"role": "user", "content": list(content)}


@torch.no_grad()
def logits_of(source, **inputs):
    model = transformers.AutoModelForImageTextToText.from_pretrained(source)
    plain = {"do_sample": False, "eos_token_id": None, "forced_eos_token_id": None}
    output = model.generate(**inputs, **plain, max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
    return torch.cat(output.logits)


def test_a_chat_with_several_pictures_is_transformers(client, served):
    name, source = served("llava")

    def chat(one, two):
        said = {"role": "assistant", "content": [{"type": "text", "text": "A house."}]}
        return [user({"type": "image", "image": one}, WHAT), said, user(WHAT, {"type": "image", "image": two})]

    processor, results = transformers.AutoProcessor.from_pretrained(source), []
    for order in ((0, 1), (1, 0), (0, 1)):
        whole = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(chat(*(PICTURES[each] for each in order)), **whole)
        messages = chat(*(FILES[each] for each in order))
        results.append(result := client.generate(name, messages=messages, generation_logits=True, **GREEDY))
        assert client.tokenize(name, messages=messages) == inputs.input_ids[0].tolist()
        assert result.summary.prompt_tokens == inputs.input_ids.shape[1]
        np.testing.assert_allclose(result.generation_logits, logits_of(source, **inputs), atol=2e-4)
    assert results[1].summary.cached_tokens <= inputs.input_ids[0].tolist().index(IMAGE)
    assert results[2].summary.cached_tokens > 32
    # This template leaves out a content that is a string.
    alone = processor.apply_chat_template([user(WHAT)], **whole).input_ids[0].tolist()
    assert client.tokenize(name, messages=[{"role": "user", "content": WHAT["text"]}]) == alone


def test_a_picture_stays_with_its_result_when_results_come_out_of_order(client, served):
    client.load("with-tools", served("llava")[0], dialect="hermes")
    calls = [{"id": each, "type": "function", "function": {"name": "f", "arguments": "{}"}} for each in "ab"]

    def logits(**pictures):
        results = [
            {"role": "tool", "tool_call_id": call, "content": [{"type": "image", "image": file}]}
            for call, file in pictures.items()
        ]
        messages = [user(WHAT), {"role": "assistant", "content": "", "tool_calls": calls}, *results]
        return client.generate("with-tools", messages=messages, generation_logits=True, **GREEDY).generation_logits

    in_order, out_of_order, swapped = logits(a=ONE, b=TWO), logits(b=TWO, a=ONE), logits(a=TWO, b=ONE)
    client.unload("with-tools")
    np.testing.assert_allclose(out_of_order, in_order, atol=2e-4)
    assert not np.allclose(swapped, in_order, atol=0.01)


def test_every_way_to_ask_gives_one_answer(client, served, tmp_path, monkeypatch, capsys):
    name, _ = served("llava")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 3
    (path := tmp_path / "turned.png").write_bytes(saved(PICTURES[0].rotate(180), exif=exif))
    expected = client.generate(name, messages=[user({"type": "image", "image": ONE}, WHAT)], **GREEDY)
    count, ids = expected.summary.prompt_tokens, client.tokenize(name, WHAT["text"], images=[ONE])
    assert expected.text != client.generate(name, WHAT["text"], images=[TWO], **GREEDY).text
    for result in (
        client.generate(name, messages=[user(WHAT)], images=[path], **GREEDY),
        client.generate(name, ids, images=[ONE], **GREEDY),
        join(list(client.stream(name, WHAT["text"], images=[ONE], **GREEDY))),
    ):
        assert (result.token_ids, result.summary.prompt_tokens) == (expected.token_ids, count)

    def post(route, **body):
        return send(client.runtime, route, {"model": name, **body}).json()

    chat, blocks = [user(openai_part(data_url(ONE)), WHAT)], [user(anthropic_part(ONE), WHAT)]
    answer = post("/v1/chat/completions", messages=chat, **GREEDY)
    assert (answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]) == (expected.text, count)
    assert post("/tokenize", messages=chat)["tokens"] == ids
    assert post("/v1/messages/count_tokens", messages=blocks) == {"input_tokens": count}

    def command(*words):
        flags = ["--max-tokens=5", "--temperature=0", "--ignore-eos"]
        arguments = command_parser(words[0]).parse_args([*map(str, words[1:]), *flags])
        assert not arguments.handler(arguments)
        return capsys.readouterr().out

    # In place of services of its own, which other tests start.
    monkeypatch.setattr(generating, "private_model", lambda *_: nullcontext((client, client.get_model(name))))
    assert command("run", name, "--image", path, WHAT["text"]) == expected.text + "\n"
    (tmp_path / "in").write_text(json.dumps({"prompt": WHAT["text"], "images": [str(path)]}))
    files = ["--input", tmp_path / "in", "--output", tmp_path / "out"]
    command("generate", name, *files, "--runtime", client.runtime_address)
    assert json.loads((tmp_path / "out").read_text())["token_ids"] == expected.token_ids


def test_a_model_that_reads_one_picture(client, served):
    name, source = served("nougat")
    inputs = transformers.AutoImageProcessor.from_pretrained(source)(PICTURES[0], return_tensors="pt")
    result = client.generate(name, images=[ONE], generation_logits=True, **GREEDY)
    np.testing.assert_allclose(result.generation_logits, logits_of(source, **inputs), atol=2e-4)
    answer = send(client.runtime, "/v1/messages", {"model": name, "messages": [user(anthropic_part(ONE))], **GREEDY})
    assert answer.json()["content"][0]["text"] == result.text


def test_a_picture_before_a_text(client, served):
    name, source = served("blip2")
    pixels = transformers.AutoImageProcessor.from_pretrained(source)(PICTURES[0], return_tensors="pt").pixel_values
    model = transformers.AutoModelForImageTextToText.from_pretrained(source)
    with torch.no_grad():
        queries = model.qformer(model.query_tokens, encoder_hidden_states=model.vision_model(pixels)[0])[0]
        table = model.language_projection(queries)[0]
    for text in ("What is it?", ""):
        options = {"generation_logits": True, **GREEDY}
        ours = client.generate(name, text or None, images=[ONE], **options)
        given = client.generate(name, client.tokenize(name, text), prompt_embeddings=table, **options)
        np.testing.assert_allclose(ours.generation_logits, given.generation_logits, atol=2e-4)
        assert ours.summary.prompt_tokens == given.summary.prompt_tokens + len(table)


def test_bad_requests_fail_alone_and_by_name(client, served, serve):
    (chatty, _), (reader, _) = served("llava"), served("nougat")
    shown = [user({"type": "image", "image": ONE})]
    cases = [
        (chatty, {"images": [ONE, TWO[:-40]]}, "INVALID_PICTURE", "index 1"),
        (chatty, {"images": [claiming(8193)]}, "PICTURE_TOO_LARGE", "67108864 pixels"),
        # Scaled until its short side fits, this one takes gigabytes.
        (chatty, {"images": [saved(Image.new("1", (1, 1_000_000)))]}, "LIMIT_EXCEEDED", "GiB"),
        (chatty, {"images": [ONE] * 65}, "INVALID_FIELD", "the most is 64"),
        (chatty, {"messages": shown * 65}, "INVALID_FIELD", "the most is 64"),
        (chatty, {"prompt": "<image><image>", "images": [ONE]}, "PICTURE_COUNT", "marks 2"),
        (chatty, {"messages": shown, "images": [ONE]}, "INVALID_PROMPT", "not both"),
        (chatty, {"images": [ONE], "truncate_prompt_tokens": 4}, "INVALID_PROMPT", "truncate_prompt_tokens"),
        (reader, {"images": [ONE, TWO]}, "PICTURE_COUNT", "one picture"),
        (reader, {"images": [ONE], "prompt": "Read it."}, "INVALID_PROMPT", "no text"),
        (reader, {"messages": shown, "reasoning_effort": "low"}, "INVALID_PROMPT", "one user message"),
        (reader, {"prompt": "Read it."}, "INVALID_PROMPT", "images"),
        (serve().name, {"messages": shown}, "INVALID_PROMPT", "no vision tower"),
    ]
    requests = [{"model": model, **request} for model, request, *_ in cases]
    *refused, last = client.generate_many(chatty, [*requests, {"images": [ONE]}], raise_errors=False, **GREEDY)
    for result, (*_, reason, words) in zip(refused, cases, strict=True):
        assert (result.summary.error.reason, words in str(result.summary.error)) == (reason, True), result.summary.error
    assert len(last.token_ids) == 5
    with pytest.raises(enginehouse.Error, match="no token ids"):
        client.tokenize(reader, "", images=[ONE])
    # What the pictures became is removed, just after the answer.
    folders = [path.parents[2] for path in client.home.glob("runtime/*/model-*/artifact/tokenizer/pictures.json")]
    wait_until(lambda: folders and not any(file for folder in folders for file in folder.glob("*.safetensors")))

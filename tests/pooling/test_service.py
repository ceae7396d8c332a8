"""Embed, Rerank and Classify through the SDK, HTTP and the command line."""

import base64
import json
import subprocess
import sys

import numpy as np
import pytest
import transformers

import enginehouse
from tests.pooling.tiny import TEXTS, expected, tiny, with_modules
from tests.support.http import connect, send


def served(client, name, source, **options):
    client.load(name, client.build(source, name, **options).wait())
    yield source
    client.unload(name, adapters="drop")


@pytest.fixture(scope="module")
def embedder(client, tmp_path_factory):
    source = with_modules(tiny("bert", tmp_path_factory.mktemp("embedder")), prompts={"query": "question: "})
    yield from served(client, "embedder", source, verify=False)


@pytest.fixture(scope="module")
def reward(client, tmp_path_factory):
    yield from served(client, "reward", tiny("llama", tmp_path_factory.mktemp("reward"), labels=1), dtype="float32")


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def refusal(call, *arguments, **options):
    with pytest.raises(enginehouse.Error) as caught:
        call(*arguments, **options)
    return caught.value.reason


def test_embed(client, embedder):
    truth, model = unit(expected(embedder, TEXTS)), client.get_model("embedder")
    assert (model.tasks, model.embedding_size, model.prompts) == (["embed"], 32, {"query": "question: "})
    assert client.get_artifact("embedder").tasks == ["embed"]
    found = client.embed("embedder", TEXTS)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, truth, atol=1e-5)
    np.testing.assert_allclose(client.embed("embedder", TEXTS, dimensions=8), unit(truth[:, :8]), atol=1e-5)
    prompted = unit(expected(embedder, ["question: Hello"]))
    np.testing.assert_allclose(client.embed("embedder", ["Hello"], prompt_name="query"), prompted, atol=1e-5)
    ids = [client.tokenize("embedder", text) for text in TEXTS[:3]]
    np.testing.assert_allclose(client.embed("embedder", ids), truth[:3], atol=1e-5)


def test_more_texts_than_a_call_takes_keep_their_order(client, embedder):
    found = client.embed("embedder", TEXTS[:3] * 700)
    np.testing.assert_allclose(found, np.tile(unit(expected(embedder, TEXTS[:3])), (700, 1)), atol=1e-5)


def test_bad_calls_are_refused_by_name(client, embedder):
    for texts, options, reason in [
        ([], {}, "PROMPT_EMPTY"),
        ("Hello", {}, "INVALID_OPTION"),
        (["a", [4]], {}, "INVALID_PROMPT"),
        ([[]], {}, "PROMPT_EMPTY"),
        ([[4, 320]], {}, "TOKEN_OUT_OF_RANGE"),
        ([[4] * 161], {}, "PROMPT_TOO_LONG"),
        (TEXTS, {"truncate": False}, "PROMPT_TOO_LONG"),
        (["a" * (2**20 + 1)], {}, "PROMPT_TOO_LONG"),
        (["a"], {"dimensions": 33}, "INVALID_FIELD"),
        (["a"], {"dimensions": 0}, "INVALID_FIELD"),
        (["a"], {"prompt_name": "passage"}, "UNKNOWN_PROMPT"),
        (["a"], {"prompt_name": "query", "prompt": ""}, "INVALID_PROMPT"),
        (["a"], {"temperature": 1}, "UNKNOWN_OPTION"),
        (["a"], {"deadline_seconds": 1e-9}, "DEADLINE_EXCEEDED"),
    ]:
        assert refusal(client.embed, "embedder", texts, **options) == reason, (reason, options)


def test_a_model_refuses_the_tasks_that_it_lacks(client, embedder, serve):
    generator = serve().name
    assert client.get_model(generator).tasks == ["generate"]
    assert refusal(client.generate, "embedder", "Hello") == "TASK_UNSUPPORTED"
    assert refusal(client.rerank, "embedder", "a", ["b"]) == "TASK_UNSUPPORTED"
    assert refusal(client.classify, "embedder", ["a"]) == "TASK_UNSUPPORTED"
    assert refusal(client.embed, generator, ["a"]) == "TASK_UNSUPPORTED"


def test_the_embeddings_route(client, embedder):
    truth = client.embed("embedder", TEXTS)

    def post(**body):
        return send(client.runtime, "/v1/embeddings", {"model": "embedder", **body})

    answer = post(input=TEXTS, user="someone").json()
    assert [(each["object"], each["index"]) for each in answer["data"]] == [("embedding", n) for n in range(len(TEXTS))]
    np.testing.assert_allclose([each["embedding"] for each in answer["data"]], truth, atol=1e-6)
    tokens = sum(min(len(client.tokenize("embedder", text)), 160) for text in TEXTS)
    assert answer["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}
    assert answer["warnings"] == ["1 of 7 texts were cut to the model's 160 tokens."]
    ids = client.tokenize("embedder", TEXTS[2])
    for given in (TEXTS[2], ids, [ids]):
        (only,) = post(input=given, encoding_format="base64", dimensions=8).json()["data"]
        np.testing.assert_allclose(
            [np.frombuffer(base64.b64decode(only["embedding"]), "<f4")], unit(truth[2:3, :8]), atol=1e-6
        )
    for bad in (
        {},
        {"input": []},
        {"input": ["a", None]},
        {"input": ["a", 4]},
        {"input": "a", "encoding_format": "int8"},
    ):
        assert post(**bad).status == 400, bad


@pytest.mark.tools
def test_the_openai_library_embeds(client, embedder):
    answer = connect(client.runtime).embeddings.create(model="embedder", input=TEXTS)
    np.testing.assert_allclose([each.embedding for each in answer.data], client.embed("embedder", TEXTS), atol=1e-6)


@pytest.mark.slow
def test_classify_and_rerank(client, reward):
    model = client.get_model("reward")
    assert (model.tasks, model.classes, model.load_check[:6]) == (["classify", "rerank"], ["LABEL_0"], "passed")
    np.testing.assert_allclose(client.classify("reward", TEXTS), expected(reward, TEXTS), atol=1e-4)
    logits = expected(reward, [TEXTS[2]] * len(TEXTS), TEXTS)
    np.testing.assert_allclose(client.classify("reward", [(TEXTS[2], text) for text in TEXTS]), logits, atol=1e-4)
    scores = 1 / (1 + np.exp(-logits[:, 0]))
    np.testing.assert_allclose(client.rerank("reward", TEXTS[2], TEXTS), scores, atol=1e-5)

    body = {"model": "reward", "query": TEXTS[2], "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 3}
    results, best = send(client.runtime, "/v1/rerank", body).json()["results"], np.argsort(-scores)[:3]
    assert [(each["index"], each["document"]["text"]) for each in results] == [(n, TEXTS[n]) for n in best]
    np.testing.assert_allclose([each["relevance_score"] for each in results], scores[best], atol=1e-5)


@pytest.mark.slow
def test_a_reward_model_scores_chats(client, reward):
    chats = [[{"role": "user", "content": "Hello"}, {"role": "assistant", "content": text}] for text in TEXTS[:3]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(reward)
    texts = [tokenizer.apply_chat_template(chat, tokenize=False).removeprefix("<s>") for chat in chats]
    np.testing.assert_allclose(client.classify("reward", chats), expected(reward, texts), atol=1e-4)


@pytest.mark.slow
def test_the_commands(client, embedder, reward):
    def command(*arguments, text=""):
        words = [sys.executable, "-m", "enginehouse", *map(str, arguments)]
        return subprocess.run(words, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout

    truth = client.embed("embedder", TEXTS[:2])
    lines = command("embed", "embedder", "--runtime", client.runtime_address, text="\n".join(TEXTS[:2])).splitlines()
    np.testing.assert_allclose(list(map(json.loads, lines)), truth, atol=1e-6)
    assert "PASSED" in command("verify", "reward", "--home", client.home, "--prompt", "Hello there")

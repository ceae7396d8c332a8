"""The three generate RPCs on real models, through the generated stubs."""

import grpc
import numpy as np
import pytest
import torch
import transformers

from enginehouse.encoding import encode_request
from enginehouse.v1 import common_pb2, runtime_pb2, runtime_pb2_grpc
from tests.runtime.reference import greedy
from tests.runtime.support import ENDLESS, cut_short, refused
from tests.support.services import wait_until
from tests.support.tiny_models import reference_model

PROMPT = "The quick brown fox"


@pytest.fixture(scope="module")
def stub(client):
    """With gRPC's default limits."""
    with grpc.insecure_channel(client.runtime_address) as channel:
        yield runtime_pb2_grpc.RuntimeServiceStub(channel)


def streamed(stub, request):
    responses = stub.GenerateStream(runtime_pb2.GenerateStreamRequest(request=request))
    return [delta for response in responses for delta in response.deltas]


def shared(stub, request):
    message = runtime_pb2.GenerateRequest(submissions=[{"request_id": 2**63, "request": request}])
    deltas = [delta for response in stub.Generate(iter([message])) for delta in response.deltas]
    assert {delta.request_id for delta in deltas} == {2**63}
    return deltas


def rows(deltas, field):
    tensors = [getattr(delta, field) for delta in deltas if delta.HasField(field)]
    return np.concatenate([np.frombuffer(tensor.data, "<f4").reshape(tensor.shape) for tensor in tensors])


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_each_rpc_gives_transformers_tokens_and_text(stub, serve, family):
    served = serve(family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(served.folder)
    prompt = tokenizer(PROMPT).input_ids
    tokens = greedy(reference_model(served.folder), prompt, 24)
    request = encode_request(served.name, PROMPT, max_tokens=24)
    once = stub.GenerateOnce(runtime_pb2.GenerateOnceRequest(request=request))
    streams = [streamed(stub, request), shared(stub, request)]
    for deltas in (once.sequences, *streams):
        assert [token for delta in deltas for token in delta.token_ids] == tokens
        assert "".join(delta.text for delta in deltas) == tokenizer.decode(tokens, skip_special_tokens=True)
        assert sum(bool(delta.finish_reason) for delta in deltas) == 1
    for deltas in streams:
        assert [delta.HasField("summary") for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    for summary in (once.summary, *(deltas[-1].summary for deltas in streams)):
        assert (summary.prompt_tokens, summary.output_tokens) == (len(prompt), len(tokens))
        assert summary.artifact == served.artifact.digest
        assert 0 < summary.first_token_seconds <= summary.total_seconds


def test_a_chat_has_the_templates_ids_and_so_one_bos(client, stub, serve):
    served = serve()
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi 🦊"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(served.folder)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert client.tokenize(served.name, messages=chat) == ids
    assert ids.count(tokenizer.bos_token_id) == 1
    assert client.generate(served.name, messages=chat, max_tokens=8).token_ids == greedy(
        reference_model(served.folder), ids, 8
    )
    unprompted = {"messages": chat, "template_variables": '{"add_generation_prompt": false}'}
    shorter = stub.Tokenize(runtime_pb2.TokenizeRequest(model=served.name, chat=unprompted)).token_ids
    assert shorter == tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"] != ids
    long = PROMPT * 200
    assert client.tokenize(served.name, long) == tokenizer(long).input_ids
    assert client.tokenize(served.name, PROMPT, add_special_tokens=False) == tokenizer(PROMPT).input_ids[1:]


def test_end_tokens_min_tokens_and_ignore_eos(client, serve):
    served = serve()
    model, prompt = reference_model(served.folder), [1, 40, 50]
    plain = client.generate(served.name, prompt, max_tokens=20, ignore_eos=True).token_ids
    ends = [plain[9], plain[4]]
    ended = client.generate(served.name, prompt, max_tokens=20, end_ids=ends)
    assert (ended.token_ids, ended.finish_reason) == (greedy(model, prompt, 20, eos_token_id=ends), "end")
    late = client.generate(served.name, prompt, max_tokens=20, end_ids=ends, min_tokens=12)
    assert late.token_ids == greedy(model, prompt, 20, eos_token_id=ends, min_new_tokens=12)
    assert client.generate(served.name, prompt, max_tokens=20, end_ids=ends, ignore_eos=True).token_ids == plain


def test_a_stop_string_cuts_text_logprobs_and_logits_alike(client, serve):
    name, others = serve("t5").name, set(client.home.glob("runtime/*/*.npy"))
    options = {"max_tokens": 30, "ignore_eos": True, "logprobs": 0, "generation_logits": True}
    whole = client.generate(name, PROMPT, **options)
    stop = whole.text[12:17]
    cut = client.generate(name, PROMPT, stop=[stop], **options)
    count = len(cut.token_ids)
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert cut.token_ids == whole.token_ids[:count]
    assert len(cut.logprobs) == len(cut.generation_logits) == cut.summary.output_tokens == count < 30
    assert cut.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in whole.logprobs[:count]), abs=1e-4)
    wait_until(lambda: set(client.home.glob("runtime/*/*.npy")) <= others)


def test_logits_come_in_pieces_that_a_default_client_takes(stub, serve):
    served = serve(config={"vocab_size": 8000})
    prompt = list(range(5, 205))
    request = encode_request(served.name, prompt, max_tokens=4, context_logits=True, generation_logits=True)
    deltas = streamed(stub, request)
    tokens = [token for delta in deltas for token in delta.token_ids]
    with torch.inference_mode():
        logits = reference_model(served.folder)(torch.tensor([prompt + tokens])).logits[0].numpy()
    assert rows(deltas, "context_logits").nbytes > 4 << 20
    np.testing.assert_allclose(rows(deltas, "context_logits"), logits[:200], atol=1e-4)
    np.testing.assert_allclose(rows(deltas, "generation_logits"), logits[199:203], atol=1e-4)
    # This model's tokenizer knows only a few hundred of its ids.
    assert max(tokens) > 1000


def test_inline_embeddings_act_as_the_tokens_that_they_equal(client, stub, serve):
    served, others = serve(max_virtual_tokens=4), set(client.home.glob("runtime/*/model-*/*.safetensors"))
    table = reference_model(served.folder).get_input_embeddings().weight.detach()[[1, 70, 80]]
    expected = client.generate(served.name, [1, 70, 80, 90], max_tokens=8).token_ids
    assert client.generate(served.name, [90], prompt_embeddings=table, max_tokens=8).token_ids == expected

    halves = table.bfloat16()
    request = encode_request(served.name, [90], max_tokens=1, generation_logits=True)
    data = halves.view(torch.int16).numpy().tobytes()
    request.prompt_embeddings.CopyFrom(common_pb2.Tensor(dtype="bfloat16", shape=[3, 64], data=data))
    exact = client.generate(served.name, [90], prompt_embeddings=halves, max_tokens=1, generation_logits=True)
    np.testing.assert_allclose(rows(streamed(stub, request), "generation_logits"), exact.generation_logits, atol=1e-5)

    for bad, word in ((table[:, :5], "shape"), (table.repeat(2, 1), "max_virtual_tokens"), (table * np.nan, "NaN")):
        with refused("INVALID_ARGUMENT", "INVALID_TENSOR", "prompt_embeddings", word):
            client.generate(served.name, [90], prompt_embeddings=bad)
    wait_until(lambda: set(client.home.glob("runtime/*/model-*/*.safetensors")) <= others)


def test_an_encoders_output_stands_for_its_source(client, serve):
    served = serve("t5")
    source = [30, 40, 50, 1]
    states = reference_model(served.folder).encoder(torch.tensor([source])).last_hidden_state[0]
    padded, mask = torch.cat([states, torch.ones(2, 64)]), [True] * 4 + [False] * 2
    result = client.generate(served.name, encoder_output=padded, encoder_mask=mask, max_tokens=10)
    assert result.token_ids == client.generate(served.name, source, max_tokens=10).token_ids
    with refused("INVALID_ARGUMENT", "INVALID_TENSOR", "encoder_mask"):
        client.generate(served.name, encoder_output=padded, encoder_mask=mask[1:])
    with refused("INVALID_ARGUMENT", "INVALID_PROMPT", "prompt_embeddings", "encoder_output"):
        client.generate(served.name, encoder_output=states, prompt_embeddings=states)


def test_bad_requests_fail_alone_and_name_their_cause(client, serve):
    name = serve().name
    bad = [
        ({"prompt": ""}, "PROMPT_EMPTY", "empty"),
        ({"prompt": []}, "PROMPT_EMPTY", "empty"),
        ({"messages": []}, "PROMPT_EMPTY", "no messages"),
        ({"prompt": [5] * 600}, "PROMPT_TOO_LONG", "600 tokens"),
        ({"prompt": "x" * (2 << 20)}, "PROMPT_TOO_LONG", "characters"),
        ({"prompt": [5, 320]}, "TOKEN_OUT_OF_RANGE", "320"),
        ({"prompt": [-1]}, "TOKEN_OUT_OF_RANGE", "-1"),
        ({"temperature": float("nan")}, "INVALID_FIELD", "temperature"),
        ({"model": "nobody"}, "MODEL_NOT_FOUND", "nobody"),
        ({"model": "../x"}, "INVALID_NAME", "../x"),
        ({"lora": "nothing"}, "ADAPTER_NOT_FOUND", "nothing"),
        ({"beam_width": 99}, "LIMIT_EXCEEDED", "max_beam_width"),
        ({"logprobs": 5000}, "LIMIT_EXCEEDED", "logprobs"),
        ({"logits_processors": ["mine"]}, "LIMIT_EXCEEDED", "mine"),
        ({"decoder_prefix": [4]}, "INVALID_OPTIONS", "decoder_prefix"),
        ({"encoder_output": [[1.0]]}, "INVALID_PROMPT", "encoder_output"),
    ]
    own = [case if {"messages", "encoder_output"} & case.keys() else {"prompt": PROMPT, **case} for case, _, _ in bad]
    first, *failed, last = client.generate_many(name, [PROMPT, *own, PROMPT], max_tokens=12, raise_errors=False)
    assert first.token_ids == last.token_ids == client.generate(name, PROMPT, max_tokens=12).token_ids
    for result, (_, reason, word) in zip(failed, bad, strict=True):
        assert result.summary.error.reason == reason
        assert word in result.summary.error.message
    with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
        list(client.stream("nobody", PROMPT))


def test_a_dropped_client_frees_its_work(client, stub, serve):
    with cut_short(client, serve) as name:
        request = encode_request(name, PROMPT, **ENDLESS)
        call = stub.GenerateStream(runtime_pb2.GenerateStreamRequest(request=request))
        next(call)
        call.cancel()

"""Triton's own client against the runtime's port."""

import queue

import numpy as np
import pytest

from tests.runtime.support import ENDLESS, cut_short

pytestmark = pytest.mark.tools
triton = pytest.importorskip("tritonclient.grpc", reason="tritonclient is not installed")
utils = pytest.importorskip("tritonclient.utils")

GREEDY = {"max_tokens": 8, "temperature": 0}


@pytest.fixture
def server(client):
    with triton.InferenceServerClient(client.runtime_address) as server:
        yield server


def tensors(**values):
    """A scalar stands for a batch of one."""
    inputs = []
    for name, value in values.items():
        array = np.array(value if np.ndim(value) else [[value]])
        array = array.astype(object) if array.dtype.kind == "U" else array
        inputs.append(triton.InferInput(name, array.shape, utils.np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def texts(result, name="text_output"):
    return [text.decode() for text in result.as_numpy(name).flat]


def is_final(result):
    return result.get_response().parameters["triton_final_response"].bool_param


def streamed(server, model, *calls, **settings):
    """The results and errors of calls on one stream."""
    arrived = []
    server.start_stream(lambda result, error: arrived.append(result or error))
    for number, call in enumerate(calls):
        server.async_stream_infer(model, tensors(**call), request_id=str(number), **settings)
    server.stop_stream()
    return arrived


def test_health_metadata_and_config(server, serve):
    name = serve().name
    assert server.is_server_live() and server.is_server_ready() and server.is_model_ready(name, "1")
    assert not server.is_model_ready("absent")
    assert server.get_server_metadata().name == "enginehouse"
    assert (name, "READY") in [(entry.name, entry.state) for entry in server.get_model_repository_index().models]
    inputs = {tensor.name: (tensor.datatype, tensor.shape) for tensor in server.get_model_metadata(name).inputs}
    assert (inputs["prompts"], inputs["max_tokens"]) == (("BYTES", [-1, 1]), ("INT32", [-1, 1]))
    config = server.get_model_config(f"{name}:stream", as_json=True)["config"]
    assert config["output"][0] == {"name": "outputs", "data_type": "TYPE_STRING", "dims": ["1"]}
    assert config["model_transaction_policy"] == {"decoupled": True}
    listed = {entry["name"]: entry["data_type"].replace("STRING", "BYTES") for entry in config["input"]}
    assert listed == {name: f"TYPE_{datatype}" for name, (datatype, _) in inputs.items()}


@pytest.mark.parametrize("width", [np.uint8, np.int16, np.uint32, np.int64, np.float32])
def test_any_number_type_and_zero_for_unset(server, client, serve, width):
    name = serve().name
    result = server.infer(name, tensors(text_input="Hello", max_tokens=width(8), top_k=width(0), top_p=0.0))
    assert texts(result) == [client.generate(name, "Hello", **GREEDY).text]


def test_each_nemo_prompt_has_its_own_values_adapter_and_logits(server, client, adapted):
    name, _ = adapted
    call = {"prompts": [["a"], ["a"], ["longer"]], "max_output_len": [[8], [8], [3]], "task_id": [[""], [""], ["task"]]}
    call |= {"lora_uids": [["-1", "7", "-1"]] * 3, "output_generation_logits": True, "output_context_logits": True}
    result = server.infer(name, tensors(**call))
    own = ["a", {"prompt": "a", "lora": "7"}, {"prompt": "longer", "prompt_table": "task", "max_tokens": 3}]
    expected = client.generate_many(name, own, generation_logits=True, context_logits=True, **GREEDY)
    assert texts(result, "outputs") == [each.text for each in expected]
    assert expected[0].text != expected[1].text
    for kind in ("generation_logits", "context_logits"):
        for padded, logits in zip(result.as_numpy(kind), [getattr(each, kind) for each in expected], strict=True):
            np.testing.assert_allclose(padded[0, : len(logits)], logits, atol=1e-4)
            assert not padded[0, len(logits) :].any()


def test_nemo_streams_the_text_so_far_and_can_end_with_an_empty_response(server, client, serve):
    name, call = serve().name, {"prompts": [["a"], ["b"]], "top_k": 5, "random_seed": 3, "max_output_len": 40}
    *updates, last = streamed(server, f"{name}:stream", call, enable_empty_final_response=True)
    expected = client.generate_many(name, ["a", "b"], top_k=5, seed=3, max_tokens=40)
    assert texts(updates[-1], "outputs") == [each.text for each in expected]
    assert all(expected[0].text.startswith(texts(update, "outputs")[0]) for update in updates)
    assert (any(map(is_final, updates)), is_final(last), last.as_numpy("outputs")) == (False, True, None)


def test_the_ensemble_streams_new_text_and_a_bad_call_fails_alone(server, client, serve):
    name = serve().name
    call = {"text_input": [["a"], ["b"]], "max_tokens": 8, "stream": True, "return_log_probs": True}
    arrived = streamed(server, name, {"text_input": "a", "draft_input_ids": 1}, call)
    (error,) = [each for each in arrived if isinstance(each, Exception)]
    assert "`draft_input_ids` is not supported" in str(error)
    results = [each for each in arrived if each is not error]
    assert [is_final(each) for each in results] == [False] * (len(results) - 1) + [True]
    for row, expected in enumerate(client.generate_many(name, ["a", "b"], logprobs=0, **GREEDY)):
        own = [each for each in results if each.as_numpy("batch_index").item() == row]
        assert "".join(texts(each)[0] for each in own) == expected.text
        logprobs = np.concatenate([each.as_numpy("output_log_probs")[0, 0] for each in own])
        np.testing.assert_allclose(logprobs, [entry.logprob for entry in expected.logprobs], atol=1e-4)
        assert own[-1].as_numpy("cum_log_probs").item() == pytest.approx(expected.cumulative_logprob, abs=1e-3)


def test_several_prompts_get_a_row_each_as_the_metadata_says(server, client, serve):
    name, asked = serve().name, {"return_log_probs": True, "return_generation_logits": True}
    call = {"text_input": [["a"], ["b"], ["c"]], "max_tokens": 4, "end_id": -1, "top_k": 5, "seed": 1, **asked}
    result = server.infer(name, tensors(**call, num_return_sequences=[[2], [1], [2]]))
    listed = {tensor.name: tensor.shape for tensor in server.get_model_metadata(name).outputs}
    for output in result.get_response().outputs:
        assert all(stated in (-1, size) for stated, size in zip(listed[output.name], output.shape, strict=True))
    assert result.as_numpy("generation_logits").shape[:3] == result.as_numpy("output_log_probs").shape == (3, 2, 4)
    assert result.as_numpy("sequence_index").ravel().tolist() == [0, 1, 0, -1, 0, 1]
    options = {"max_tokens": 4, "ignore_eos": True, "top_k": 5, "seed": 1, "logprobs": 0}
    for row, (prompt, n) in enumerate([("a", 2), ("b", 1), ("c", 2)]):
        expected = client.generate(name, prompt, n=n, **options).sequences
        assert [text.decode() for text in result.as_numpy("text_output")[row, :n]] == [each.text for each in expected]
        sums = [each.cumulative_logprob for each in expected]
        np.testing.assert_allclose(result.as_numpy("cum_log_probs")[row, :n], sums, atol=1e-3)
    # As from the real ensemble, whose clients read `text_output[0]`.
    alone = server.infer(name, tensors(**call | {"text_input": "a"}, num_return_sequences=2))
    assert (alone.as_numpy("text_output").shape, alone.as_numpy("cum_log_probs").shape) == ((2,), (1, 2))


def test_the_ensembles_options_mean_what_ours_do(server, client, adapted):
    name, table = adapted
    plain = client.generate(name, "a", **GREEDY)
    (biased,) = client.tokenize(name, "z", add_special_tokens=False)
    cases = [
        ({"beam_width": 2}, {"beam_width": 2, "n": 2}),
        ({"stop_words": [[plain.text[3:5], ""]]}, {"stop": plain.text[3:5]}),
        ({"end_id": plain.token_ids[2]}, {"end_ids": [plain.token_ids[2]]}),
        ({"prompt_embedding_table": table[None], "prompt_vocab_size": 4}, {"prompt_table": "task"}),
        ({"lora_task_id": 7}, {"lora": "7"}),
        ({"embedding_bias_words": "z", "embedding_bias_weights": 50.0}, {"logit_bias": {biased: 50}}),
        ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[0-9]{3}"}, {"regex": "[0-9]{3}"}),
        (
            {"top_p": 0.5, "seed": 1, "num_return_sequences": 2},
            {"top_p": 0.5, "temperature": 1, "top_k": 0, "seed": 1, "n": 2},
        ),
    ]
    for theirs, ours in cases:
        expected = [sequence.text for sequence in client.generate(name, "a", **GREEDY | ours).sequences]
        call = {"text_input": "a", "max_tokens": 8, **theirs}
        assert texts(server.infer(name, tensors(**call))) == expected != [plain.text]
        assert [text for each in streamed(server, name, call) for text in texts(each)] == expected
    echoed = server.infer(name, tensors(text_input="a", max_tokens=8, exclude_input_in_output=False))
    assert texts(echoed) == ["a" + plain.text]


def test_an_adapter_sent_as_tensors_stays_under_its_task_id(server, client, adapted, serve, tmp_path):
    from tests.adapters.peft_files import packed
    from tests.adapters.peft_models import make_lora

    (name, _), base, expected = adapted, serve().folder, []
    for seed in range(2):
        weights, config = packed(make_lora(base, tmp_path / str(seed), seed))
        client.put_lora(name, "from-peft", tmp_path / str(seed))
        expected.append(client.generate(name, "a", lora="from-peft", **GREEDY).text)
        by_id = {"text_input": "a", "max_tokens": 8, "lora_task_id": 99}
        whole = by_id | {"lora_weights": weights[None], "lora_config": config[None]}
        assert [texts(each) for each in streamed(server, name, whole, by_id, whole)] == [expected[-1:]] * 3
    assert expected[0] != expected[1]
    assert client.get_adapter(name, "99").version == 2


def test_the_stop_tensor_ends_the_request_with_its_id(server, client, serve):
    arrived = queue.Queue()
    server.start_stream(lambda result, error: arrived.put(result or error))
    with cut_short(client, serve) as name:
        call = tensors(text_input="a", max_tokens=ENDLESS["max_tokens"], end_id=-1, stream=True)
        server.async_stream_infer(name, call, request_id="long")
        assert not is_final(arrived.get(timeout=120))
        server.async_stream_infer(name, tensors(stop=True), request_id="long")
        server.stop_stream()
    assert is_final(arrived.queue[-1])


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ({"input_ids": 1}, "This call has `input_ids`"),
        ({"prompts": "a", "add_BOS": True}, "`add_BOS` is not supported"),
        ({"text_input": "a", "max_tokens": 2.5}, "`max_tokens` takes whole numbers"),
        ({"text_input": "a", "max_tokens": "8"}, "`max_tokens` takes numbers"),
        ({"text_input": "a", "top_k": [[1], [2]]}, "`top_k` has 2 values"),
        ({"text_input": "a", "temperature": float("nan")}, "temperature cannot be nan"),
        ({"text_input": "a", "stream": True}, "only on ModelStreamInfer"),
        ({"text_input": "a", "top_k": 2, "seed": 1e30}, "seed must be below"),
        ({"text_input": "a", "seed": 1, "random_seed": 2}, "`random_seed` disagrees"),
        ({"text_input": "a", "lora_task_id": 1, "lora_weights": 1.0}, "`lora_weights` is one of three"),
        ({"text_input": "a", "decoder_text_input": "b" * 70_000}, "`decoder_text_input` has over"),
        ({"text_input": b"\xff"}, "`text_input` cannot be read"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, serve, call, complaint):
    with pytest.raises(utils.InferenceServerException, match=complaint) as caught:
        server.infer(serve().name, tensors(**call))
    assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"


def test_our_messages_can_share_a_process_with_tritonclients():
    from runtime_service.api.triton import kserve_pb2, tensors

    theirs = triton.service_pb2.ModelInferRequest()
    theirs.inputs.add(name="n", datatype="UINT16", shape=[1, 2], contents={"uint_contents": [3, 4]})
    ours = kserve_pb2.InferRequest.FromString(theirs.SerializeToString())
    assert tensors.read_inputs(ours)["n"].tolist() == [[3, 4]]

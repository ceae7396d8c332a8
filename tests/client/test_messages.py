"""Keyword arguments in, plain values out."""

import dataclasses
import re

import grpc
import numpy as np
import pytest

import enginehouse
from enginehouse import values
from enginehouse.bench import Workload
from enginehouse.decoding import decode, decode_options, decode_tensor
from enginehouse.encoding import encode_request, fill
from enginehouse.endpoint import METHODS
from enginehouse.nemo import TensorRTLLM, generation
from enginehouse.schema import comment
from enginehouse.v1 import builder_pb2, common_pb2, generation_pb2, runtime_pb2

VALUE_CLASSES = [kind for kind in vars(values).values() if dataclasses.is_dataclass(kind)]


@pytest.mark.parametrize("kind", VALUE_CLASSES)
def test_a_value_has_every_field_of_its_message(kind):
    message = common_pb2.DESCRIPTOR.pool.FindMessageTypeByName(f"enginehouse.v1.{kind.__name__}")
    assert {field.name for field in dataclasses.fields(kind)} == set(message.fields_by_name)


def test_the_blocking_client_has_every_call():
    public = {name for name in dir(enginehouse.AsyncClient) if not name.startswith("_")}
    assert public <= set(dir(enginehouse.Client()))


def test_options_take_their_natural_python_forms():
    request = encode_request(
        "m", np.array([5, 6]), lora="a", stop="\n", stop_sequences=[[1, 2], [3]], logit_bias={"7": -1},
        json_schema={"type": "string"}, early_stopping=True, temperature=0, top_k=None, seed=np.int64(3),
    )  # fmt: skip
    assert (list(request.token_ids.ids), request.lora) == ([5, 6], "a")
    assert decode_options(request.options) == {
        "stop": ["\n"], "stop_sequences": [[1, 2], [3]], "logit_bias": {7: -1.0}, "temperature": 0.0,
        "json_schema": '{"type": "string"}', "early_stopping": "first", "seed": 3,
    }  # fmt: skip


def test_a_set_does_where_order_means_nothing():
    assert encode_request("m", "x", stop={"b", "a"}) == encode_request("m", "x", stop=["a", "b"])
    assert [sorted(words) for words in generation.words_per_prompt("stop", {"b", "a"}, 2)] == [["a", "b"]] * 2


@pytest.mark.parametrize("given", [{"q1": "Hello"}, {"a", "b"}, b"ab", "ab"], ids=lambda given: type(given).__name__)
def test_keys_characters_and_sets_are_not_taken_for_a_list(given, dead_address, tmp_path):
    with enginehouse.Client(dead_address, dead_address) as client:
        calls = {
            "prompts": lambda: client.generate_many("m", given),
            "loras": lambda: Workload(loras=given),
            "lora_ckpt_list": lambda: TensorRTLLM(tmp_path, given),
        }
        if not isinstance(given, str):  # these take one text in place of a list
            calls["input_texts"] = lambda: TensorRTLLM(tmp_path).forward(given)
            calls["task_ids"] = lambda: generation.per_prompt("task_ids", given, 2)
            calls["token_ids"] = lambda: client.generate("m", given)
        for name, call in calls.items():
            with pytest.raises(enginehouse.Error, match=f"`{name}` (takes a list|cannot be)"):
                call()


def test_an_empty_prompt_reaches_the_server_as_a_prompt():
    assert encode_request("m", []).WhichOneof("input") == "token_ids"
    assert encode_request("m", "").WhichOneof("input") == "text"


def test_nested_groups_can_be_given_flat_or_as_mappings():
    flat = fill(builder_pb2.SubmitBuildRequest(), {"tp": 2, "gemm_plugin": "auto"})
    assert flat == fill(builder_pb2.SubmitBuildRequest(), {"options": {"tp": 2, "engine": {"gemm_plugin": "auto"}}})
    assert flat.options.engine.gemm_plugin == "auto"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"max_token": 3}, "Did you mean `max_tokens`?"),
        ({"max_tokens": 2.5}, "`max_tokens` cannot be 2.5"),
        ({"max_tokens": 2**40}, "`max_tokens` cannot be"),
        ({"logprobs": True}, "takes a whole number"),
        ({"ignore_eos": "false"}, "takes true or false"),
        ({"temperature": "hot"}, "takes a number"),
        ({"stop_sequences": [1, 2]}, "lists of token ids"),
        ({"decoder_prefix": {5, 6}}, "a set has no order"),
        ({"stop_sequences": [{5, 6}]}, "a set has no order"),
        ({"stop": {"a": "b"}}, "takes text"),
        ({"choices": []}, "`choices` cannot be []: give at least one"),
        ({"end_ids": ()}, "`end_ids` cannot be ()"),
        ({"template_variables": {}}, "they need `messages`"),
        ({"seed": -1}, "`seed` cannot be -1"),
        ({"messages": [{"role": "user", "content": "x"}]}, "exactly one"),
        ({"prompt_table": "t", "prompt_embeddings": [[0.0]]}, "not both"),
    ],
)
def test_a_bad_option_is_named(options, complaint):
    with pytest.raises(enginehouse.Error, match=re.escape(complaint)) as caught:
        encode_request("m", "text", **options)
    assert caught.value.code is grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_tensors_decode_as_torch_reads_them(dtype):
    import torch

    tensor = torch.randn(3, 5).to(getattr(torch, dtype))
    message = common_pb2.Tensor(dtype=dtype, shape=[3, 5], data=tensor.view(torch.uint8).numpy().tobytes())
    np.testing.assert_array_equal(decode_tensor(message), tensor.float().numpy(), strict=True)


def test_enums_errors_and_unset_fields_become_plain_values():
    failure = common_pb2.Error(code=5, reason="MODEL_NOT_FOUND", message="No.")
    message = generation_pb2.Delta(finish_reason="FINISH_REASON_END", summary={"error": failure})
    delta = decode(values.Delta, message)
    assert (delta.finish_reason, delta.score, delta.context_logits) == ("end", None, None)
    assert (delta.summary.error.code, str(delta.summary.error)) == (grpc.StatusCode.NOT_FOUND, "No.")
    assert decode(values.Delta, generation_pb2.Delta()).finish_reason is None
    assert decode(values.Model, runtime_pb2.Model()).stats.running == 0


def test_every_method_and_request_field_has_its_comment():
    for method in METHODS.values():
        assert all(comment(declaration) for declaration in (method, *method.input_type.fields)), method.name

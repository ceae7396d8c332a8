"""A bad put is refused with its cause, and the name keeps serving its previous version."""

import datetime
import math
import threading

import grpc
import numpy as np
import peft
import pytest
import torch

import enginehouse
from enginehouse.v1 import adapter_pb2, adapter_pb2_grpc
from enginehouse.v1.common_pb2 import FileChunk
from tests.adapters.peft_files import QUERY, write_peft
from tests.adapters.peft_models import ENABLED, GREEDY, assert_matches, make_lora, make_table

PROMPT = [5, 6, 7]


def lora_of(folder, rank=2, inputs=64, value=1.0, path=QUERY):
    tensors = {
        f"{path}.lora_A.weight": torch.full((rank, inputs), value),
        f"{path}.lora_B.weight": torch.ones(64, rank),
    }
    return write_peft(folder, tensors)


def pickled_object(folder, base):
    (lora_of(folder) / "adapter_model.safetensors").unlink()
    torch.save({"saved_on": datetime.date(2024, 1, 1)}, folder / "adapter_model.bin")


def truncated(folder, base):
    weights = lora_of(folder) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])


def prefix_tuning(folder, base):
    make_table(base, folder, 4, config_class=peft.PrefixTuningConfig)


BAD_LORAS = {
    r"\[64, 48\] where the model's is \[64, 64\]": lambda folder, base: lora_of(folder, inputs=48),
    r"no decoder\.9\.attn_q": lambda folder, base: lora_of(folder, path=QUERY.replace(".0.", ".9.")),
    "rank is 17, above max_lora_rank=16": lambda folder, base: lora_of(folder, rank=17),
    "rank must be at least 1": lambda folder, base: lora_of(folder, rank=0),
    r"q_proj\.lora_A\.weight holds NaN": lambda folder, base: lora_of(folder, value=math.nan),
    r"lm_head\.weight.*merge_lora": lambda folder, base: make_lora(base, folder, modules_to_save=["lm_head"]),
    "Prefix tuning is not supported": prefix_tuning,
    "datetime": pickled_object,
    "(?i)truncated|cut short": truncated,
}
BAD_TABLES = {
    "width is 48, and the model's hidden size is 64": np.ones((4, 48), np.float32),
    "41 rows, above max_virtual_tokens=40": np.ones((41, 64), np.float32),
    "NaN": np.full((4, 64), math.inf, np.float32),
    "at least one row": np.ones((0, 64), np.float32),
}


@pytest.fixture
def served(client, serve, tmp_path_factory):
    """Checks afterwards that the adapter named `steady` is as it was."""
    served, folder = serve("llama", **ENABLED), tmp_path_factory.mktemp("steady")
    model = make_lora(served.folder, folder, 200)
    before = client.put_lora(served.name, "steady", folder)
    yield served
    result = client.generate(served.name, PROMPT, lora="steady", **GREEDY)
    assert (result.summary.lora, client.get_adapter(served.name, "steady").version) == (before.digest, 1)
    assert_matches(result, model, PROMPT)


def refused(message, call, *arguments, code=grpc.StatusCode.INVALID_ARGUMENT, **options):
    with pytest.raises(enginehouse.Error, match=message) as caught:
        call(*arguments, **options)
    assert caught.value.code == code


def test_bad_adapters_are_refused(client, served, tmp_path_factory):
    for message, write in BAD_LORAS.items():
        write(folder := tmp_path_factory.mktemp("bad"), served.folder)
        refused(message, client.put_lora, served.name, "steady", folder)


def test_bad_tables_are_refused(client, served, tmp_path):
    for message, rows in BAD_TABLES.items():
        refused(message, client.put_prompt_table, served.name, "bad", rows)
    prefix_tuning(tmp_path, served.folder)
    refused("Prefix tuning is not supported", client.put_prompt_table, served.name, "bad", tmp_path)
    assert "bad" not in [adapter.name for adapter in client.list_adapters(served.name)]


def test_names_and_kinds_are_checked(client, served, tmp_path):
    refused("not a valid adapter name", client.put_lora, served.name, "../x", lora_of(tmp_path))
    refused("is a LoRA adapter", client.generate, served.name, PROMPT, prompt_table="steady")
    rows, taken = np.ones((4, 64), np.float32), grpc.StatusCode.ALREADY_EXISTS
    refused("is a LoRA adapter", client.put_prompt_table, served.name, "steady", rows, code=taken)


def test_a_build_must_have_enabled_what_is_put(client, serve, tmp_path):
    name = serve("llama", max_lora_rank=2, lora_targets=["attn_v", "attn_dense"], dtype="float16").name
    refused("targets attn_q, but only attn_v, attn_dense", client.put_lora, name, "a", lora_of(tmp_path))
    huge = lora_of(tmp_path, value=1e5, path=QUERY.replace("q_proj", "o_proj"))
    refused("overflows float16", client.put_lora, name, "a", huge)
    disabled = grpc.StatusCode.FAILED_PRECONDITION
    refused("max_virtual_tokens", client.put_prompt_table, name, "a", np.ones((1, 64), np.float32), code=disabled)
    refused("max_lora_rank", client.put_lora, serve("llama").name, "a", tmp_path, code=disabled)


def test_an_upload_that_breaks_off_changes_nothing(client, served, tmp_path):
    files = sorted(lora_of(tmp_path).iterdir())
    header = adapter_pb2.PutLoraRequest(header=adapter_pb2.AdapterHeader(model=served.name, name="steady"))
    chunks = [adapter_pb2.PutLoraRequest(chunk=FileChunk(path=f.name, data=f.read_bytes()[:700])) for f in files]
    sent, cancelled = threading.Event(), threading.Event()

    def stalling():
        yield from [header, *chunks]
        sent.set()
        cancelled.wait()

    with grpc.insecure_channel(client.runtime_address) as channel:
        put = adapter_pb2_grpc.AdapterServiceStub(channel).PutLora
        call = put.future(stalling())
        assert sent.wait(60)
        call.cancel()
        cancelled.set()
        for messages, problem in [([], "header"), (chunks, "header"), ([header], "no file"), ([header] * 2, "Only")]:
            with pytest.raises(grpc.RpcError, match=problem):
                put(iter(messages))

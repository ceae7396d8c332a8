"""Builds from a hub that fails in mid-download."""

import json
import threading

import huggingface_hub
import pytest
import torch

from tests.builder.support import Builder, build_failure, variant
from tests.convert.helpers import copy_of, edit_json, edit_weights
from tests.store.stand_ins import serving_hub
from tests.support.services import wait_until

pytestmark = pytest.mark.slow


def test_an_outage_publishes_the_whole_model_or_nothing_and_a_cancel_leaves_nothing(source, tmp_path, monkeypatch):
    folder, cache = source("llama"), tmp_path / "hub"
    with serving_hub(cache, monkeypatch) as hub, Builder(tmp_path / "home", job_retries=1) as builder:
        client = builder.client
        hub.folders |= {"team/model": {"main": folder}, "team/slow": {"main": variant(folder, tmp_path / "slow")}}

        def outage(request):
            """One file fails, and from then on the API too."""
            began = any(seen.command == "GET" and "generation_config" in seen.route for seen in hub.requests)
            return began and ("generation_config" in request.route or "/api/" in request.route) and request.answer(503)

        hub.fault = outage
        assert build_failure(client, "team/model", "model", verify=False).reason == "HUB_UNAVAILABLE"

        hub.fault = lambda _: False
        whole = client.build("team/model", "model", verify=False).wait()
        hub.fault = lambda request: request.answer(503)
        again = client.build("team/model", "again", verify=False)
        assert again.wait().digest == whole.digest
        assert any("Using the cached commit" in event.message for event in again.watch())

        hub.fault = lambda _: False
        for name in ("leftover", "packed", "sharded"):
            hub.folders[f"team/{name}"] = {"main": copy_of(folder, tmp_path / name)}
            edit_json(tmp_path / name / "config.json", quantization_config={"quant_method": "gptq", "bits": 3})
        floats = client.build("team/leftover", "floats", verify=False)
        assert floats.wait().weights_digest == whole.weights_digest
        assert any("plain floats" in event.message for event in floats.watch())

        edit_weights(tmp_path / "packed", lambda tensors: tensors.update({"lm_head.qweight": torch.ones(1).int()}))
        (tmp_path / "sharded/model.safetensors").rename(tmp_path / "sharded/model-1.safetensors")
        index = {"weight_map": {"lm_head.qweight": "model-1.safetensors"}}
        (tmp_path / "sharded/model.safetensors.index.json").write_text(json.dumps(index))
        hub.requests.clear()
        for name in ("packed", "sharded"):
            assert build_failure(client, f"team/{name}", "packed").reason == "UNSUPPORTED_QUANTIZATION"
        assert [seen.route for seen in hub.requests if seen.route.endswith(".safetensors")] == [
            seen.route for seen in hub.requests if "Range" in seen.headers and "/packed/" in seen.route
        ]

        if not huggingface_hub.__version__.startswith("0."):  # which resumes its partial files
            stalling = threading.Event()

            def stall_the_weights(request):
                if request.command == "GET" and "safetensors" in request.route:
                    stalling.set()
                    return request.stall()
                return False

            hub.fault = stall_the_weights
            stalled = client.build("team/slow", "slow")
            wait_until(stalling.is_set)
            assert list(cache.glob("*/blobs/*.incomplete"))
            stalled.cancel()
            wait_until(lambda: not list(cache.glob("*/blobs/*.incomplete")))

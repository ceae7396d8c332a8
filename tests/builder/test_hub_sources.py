"""Builds from a hub that fails in mid-download."""

import json
import threading

import huggingface_hub
import pytest

from tests.builder.support import Builder, build_failure, variant
from tests.convert.helpers import copy_of, edit_json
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
        for name in ("leftover", "packed"):
            hub.folders[f"team/{name}"] = {"main": copy_of(folder, tmp_path / name)}
            settings = {"quant_method": "gptq", "bits": 3 if name == "packed" else 4}
            edit_json(tmp_path / name / "config.json", quantization_config=settings)
        (tmp_path / "packed/model.safetensors").rename(tmp_path / "packed/model-1.safetensors")
        index = {"weight_map": {"lm_head.qweight": "model-1.safetensors"}}
        (tmp_path / "packed/model.safetensors.index.json").write_text(json.dumps(index))
        assert client.build("team/leftover", "floats", verify=False).wait().weights_digest == whole.weights_digest
        assert build_failure(client, "team/packed", "packed").reason == "UNSUPPORTED_QUANTIZATION"
        assert not any("model-1" in seen.route for seen in hub.requests)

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

"""The model server protocol of the Gateway API Inference Extension."""

import time
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.adapters.peft_files import random_peft
from tests.runtime.support import ENDLESS, LONG_CONTEXT, runtime
from tests.support.http import send
from tests.support.services import wait_until

TOKEN = "a-token-of-enough-length"


def scrape(address):
    """As an endpoint picker does: without a token, and one series of each gauge."""
    reply = send(SimpleNamespace(addresses={"http": address}), "/metrics")
    assert reply.status == 200
    families = [one for one in text_string_to_metric_families(reply.data.decode()) if one.name.startswith("vllm:")]
    assert all(one.type == "gauge" and len(one.samples) == 1 for one in families)
    return {one.name.removeprefix("vllm:"): one.samples[0] for one in families}


def test_the_http_port_has_no_metrics_unless_told(client):
    assert send(client.runtime, "/metrics").status == 404


@pytest.mark.slow
def test_a_replica_tells_its_queue_cache_and_adapters(client, serve, tmp_path, monkeypatch):
    served = serve(config=LONG_CONTEXT, max_lora_rank=8, max_virtual_tokens=8)
    (tmp_path / "tokens").write_text(f"manage {TOKEN}\n")
    monkeypatch.setenv("ENGINEHOUSE_TOKEN", TOKEN)
    settings = {"http_listen": "127.0.0.1:0", "metrics_listen": "127.0.0.1:0", "tokens_file": tmp_path / "tokens"}
    with runtime(client.home / "store", tmp_path, echo=False, http_metrics=True, **settings) as replica:
        http = replica.service.addresses["http"]

        def figures():
            now = scrape(http)
            adapters = now["lora_requests_info"].labels
            counts = now["num_requests_running"].value, now["num_requests_waiting"].value
            return *counts, adapters["running_lora_adapters"], adapters["waiting_lora_adapters"]

        assert figures() == (0, 0, "", "")
        replica.load("one", served.name, lora_slots=1, max_batch_size=2, kv_cache_tokens=32_768)
        replica.load("two", served.name, lora_slots=2, kv_cache_tokens=16_384)
        for seed, name in enumerate("ab"):
            replica.put_lora("one", name, random_peft(served.folder, tmp_path / name, seed))
        # The same content as `a`, so it is on the device when that is.
        replica.put_lora("one", "private", tmp_path / "a", tenant="team")

        with replica.session() as session:
            ids = [session.submit("one", "Hello", lora="a", **ENDLESS), session.submit("two", "Hello", **ENDLESS)]
            wait_until(lambda: figures() == (2, 0, "one:a", ""))
            session.submit("one", "Hello", lora="b", max_tokens=1)
            wait_until(lambda: figures() == (2, 1, "one:a", "one:b"))
            assert 0 < scrape(http)["kv_cache_usage_perc"].value < 1
            for one in ids:
                session.cancel(one)
            wait_until(lambda: figures() == (0, 0, "one:b", ""))

        now, stats = scrape(http), replica.get_model("one").stats
        assert now["kv_cache_usage_perc"].value == 0
        assert now["cache_config_info"].labels == {
            "block_size": str(stats.page_size),
            "num_gpu_blocks": str(stats.total_pages),
        }
        assert now["lora_requests_info"].labels["max_lora"] == "3"
        assert now["lora_requests_info"].value == pytest.approx(time.time(), abs=60)
        assert scrape(replica.service.addresses["metrics"]).keys() == now.keys()
        assert b"enginehouse_" not in send(replica.service, "/metrics").data

        body = {"model": now["lora_requests_info"].labels["running_lora_adapters"], "prompt": "Hi", "max_tokens": 1}
        assert send(replica.service, "/v1/completions", body).status == 401
        assert send(replica.service, "/v1/completions", body, {"Authorization": f"Bearer {TOKEN}"}).status == 200

import torch

from benchmarks import routing


def test_a_random_router_spreads_tokens_and_a_collapsed_one_is_noticed(monkeypatch):
    # It would change the collector's settings for all later tests.
    monkeypatch.setattr("benchmarks.direct.relax_garbage_collection", lambda: None)
    assert routing.measure("tiny-mixtral", "{}", {"device": "cpu", "kv_cache_tokens": 1024}, 32, 8, 6)["spread"]
    collapsed = routing.summary([(32, torch.tensor([32.0, 32.0] + [0.0] * 14))])
    assert not collapsed["spread"] and collapsed["busiest_over_mean"] == 8

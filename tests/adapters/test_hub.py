"""Adapters that the runtime fetches by hub id, from a stand-in for the hub."""

import pytest

from tests.adapters.peft_models import ENABLED, GREEDY, assert_matches, make_lora, make_table
from tests.runtime.support import refused, runtime
from tests.store.stand_ins import serving_hub

PROMPT = list(range(3, 12))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path / "hub-cache", monkeypatch) as server:
        yield server


@pytest.mark.slow
def test_adapters_by_hub_id_and_revision(client, serve, hub, tmp_path):
    served = serve("llama", **ENABLED)
    newest, older, table = (tmp_path / name for name in ("newest", "older", "table"))
    models = {"newest": make_lora(served.folder, newest, 1), "older": make_lora(served.folder, older, 2)}
    tuned = make_table(served.folder, table, 4)
    (newest / "optimizer.pt").write_bytes(b"not needed")
    hub.folders |= {"team/lora": {"main": newest, "v1": older}, "team/table": {"main": table}}
    with runtime(client.home / "store", tmp_path / "runtime", echo=False) as own:
        own.load(served.name)
        own.put_lora(served.name, "newest", "team/lora")
        own.put_lora(served.name, "older", "team/lora", revision="v1")
        own.put_prompt_table(served.name, "table", "team/table")
        for name, model in models.items():
            assert_matches(own.generate(served.name, PROMPT, lora=name, **GREEDY), model, PROMPT)
        assert_matches(own.generate(served.name, PROMPT, prompt_table="table", **GREEDY), tuned, PROMPT)
        with refused("NOT_FOUND", "SOURCE_NOT_FOUND", "no revision 'v2'"):
            own.put_lora(served.name, "absent", "team/lora", revision="v2")
        with refused("NOT_FOUND", "SOURCE_NOT_FOUND", "no model 'team/absent'"):
            own.put_lora(served.name, "absent", "team/absent")
    assert hub.asked == {"adapter_config.json", "adapter_model.safetensors"}

import os

import pytest

import enginehouse
from tests.native.oracle import random_prompts

pytestmark = pytest.mark.slow

PLUGIN = """
def count_up(prompt, generated, logits):
    logits[(generated or prompt)[-1] + 1] += 1000


def broken(prompt, generated, logits):
    if len(generated) == 2:
        raise KeyError("oops")
"""


def test_an_installed_processor_is_chosen_by_name(tmp_path, monkeypatch, source, oracle, device):
    metadata = tmp_path / "plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[enginehouse.logits_processors]\ncount_up = plugin:count_up\nbroken = plugin:broken\n"
    )
    (tmp_path / "plugin.py").write_text(PLUGIN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    [prompt] = random_prompts([6])

    with enginehouse.local(tmp_path / "home") as client:
        client.build(source("llama"), "tiny", dtype="float32", verify=False).wait()
        client.load("tiny", device=device, overlap=True, max_batch_size=8, max_num_tokens=32)
        requests = [{"prompt": [9, 20], "logits_processors": [name]} for name in ("count_up", "broken")]
        counted, failed, plain = client.generate_many("tiny", [*requests, prompt], max_tokens=5, raise_errors=False)
        with pytest.raises(enginehouse.Error, match=r"logits_processors.*'os\.system'.*broken, count_up"):
            client.generate("tiny", prompt, logits_processors=["os.system"])

    assert counted.token_ids == [21, 22, 23, 24, 25]
    assert failed.summary.error.reason == "LOGITS_PROCESSOR_FAILED"
    assert plain.token_ids == oracle("llama").tokens(prompt, 5)

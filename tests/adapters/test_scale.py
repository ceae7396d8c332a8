from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.adapters.peft_files import write_peft
from tests.adapters.peft_models import GREEDY, assert_matches, make_lora

pytestmark = pytest.mark.slow
PROMPT = [9, 10, 11, 12]


def memory(processes):
    """Bytes that they do not share."""
    return sum(process.memory_full_info().uss for process in processes)


def test_many_adapters_take_turns_in_four_slots(client, source, tmp_path):
    base, count, host_bytes = source("llama"), 1000, 1 << 20
    client.build(base, "crowded", dtype="float32", verify=False, max_lora_rank=16).wait()
    front = psutil.Process(client.runtime.process.pid)
    others = set(front.children(recursive=True))
    client.load("crowded", lora_slots=4, lora_host_bytes=host_bytes)
    processes = {front, *front.children(recursive=True)} - others
    model = make_lora(base, tmp_path / "template", r=16, lora_alpha=16)
    names = load_file(tmp_path / "template" / "adapter_model.safetensors").keys()
    parameters = {name: model.get_parameter(name.replace(".weight", ".default.weight")) for name in names}

    def draw(number):
        generator = torch.Generator().manual_seed(number)
        return {name: torch.randn(one.shape, generator=generator) * 0.05 for name, one in parameters.items()}

    def put(number):
        return client.put_lora("crowded", f"a{number}", write_peft(tmp_path / str(number), draw(number), lora_alpha=16))

    with ThreadPoolExecutor(2) as threads:
        size = min(adapter.size for adapter in threads.map(put, range(count)))
    requests = [{"prompt": PROMPT, "lora": f"a{number}"} for number in range(count)]
    client.generate_many("crowded", requests[:12], **GREEDY)
    before = memory(processes)
    for number, result in enumerate(client.generate_many("crowded", requests, **GREEDY)):
        for name, values in draw(number).items():
            parameters[name].data = values
        assert_matches(result, model, PROMPT)

    assert count * size > 120e6
    assert memory(processes) - before < 64 << 20
    residency = [adapter.residency for adapter in client.list_adapters("crowded")]
    assert len(residency) == count
    assert residency.count("device") == 4
    assert residency.count("host") <= host_bytes // size
    client.unload("crowded", adapters="drop")


def test_a_100_mb_adapter_uploads(client, serve, tmp_path):
    served = serve("llama", config={"intermediate_size": 8448}, max_lora_rank=512)
    model = make_lora(served.folder, tmp_path, r=512, lora_alpha=8)
    assert client.put_lora(served.name, "large", tmp_path).size > 100e6
    assert_matches(client.generate(served.name, PROMPT, lora="large", **GREEDY), model, PROMPT)

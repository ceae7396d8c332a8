import numpy as np
import pytest

from tests.adapters.peft_files import random_peft


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_gpu_serves_what_the_cpu_does(client, serve, tmp_path, family):
    """In graphs, with slots changing hands. PEFT is the CPU path's reference."""
    results = {}
    for device in "cpu", "cuda":
        served = serve(family, load={"device": device, "lora_slots": 2}, max_lora_rank=16, max_virtual_tokens=9)
        names = ["", *(f"random-{seed}" for seed in range(4))]
        for seed, name in enumerate(names[1:]):
            client.put_lora(served.name, name, random_peft(served.folder, tmp_path / name, seed))
        client.put_prompt_table(served.name, "table", np.random.default_rng(0).normal(size=(9, 64)))
        options = [{"lora": name, "prompt_table": table} for name in names for table in ("", "table")]
        requests = [{"prompt": list(range(3, 4 + 5 * number)), **one} for number, one in enumerate(options)]
        results[device] = client.generate_many(
            served.name, requests, max_tokens=6, temperature=0, ignore_eos=True, generation_logits=True
        )
    for on_cpu, on_gpu in zip(results["cpu"], results["cuda"], strict=True):
        np.testing.assert_allclose(on_gpu.generation_logits, on_cpu.generation_logits, atol=2e-4, rtol=2e-4)

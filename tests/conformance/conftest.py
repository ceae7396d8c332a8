"""Every test here runs on both backends, through gRPC, against transformers and PEFT."""

from dataclasses import dataclass
from pathlib import Path

import pytest

import enginehouse
from tests.native.oracle import Oracle
from tests.support.tiny_models import reference_model
from tests.trtllm import double

_LIMITS = {"dtype": "float32", "max_batch_size": 8, "max_beam_width": 4, "max_seq_len": 128, "max_input_len": 96}
# Float16 moves these logits by up to 0.05. The tests check that each adapter moves them far more.
_FLOAT16_TOLERANCE = 0.1


@dataclass
class Model:
    client: enginehouse.Client
    backend: str
    name: str
    folder: Path
    oracle: Oracle
    tolerance: float

    def generate(self, prompt, **options):
        return self.client.generate(self.name, prompt, **{"temperature": 0} | options)

    def generate_many(self, requests, **options):
        return self.client.generate_many(self.name, requests, **{"temperature": 0} | options)


@pytest.fixture(scope="package")
def models():
    """By backend, family and whether it takes LoRA. A parametrized fixture would load them again for every file."""
    loaded = {}
    yield loaded
    for served in loaded.values():
        served.client.unload(served.name, adapters="drop")


@pytest.fixture(params=["native", pytest.param("trtllm", marks=[pytest.mark.slow, pytest.mark.oldest])])
def model(request, source, models):
    """`model(family)` is built and loaded once."""
    backend = request.param
    client = request.getfixturevalue("client" if backend == "native" else "engine_client")

    def load(family, lora):
        name, folder = f"conforming-{len(models)}", source(family)
        options = _LIMITS | {"max_virtual_tokens": 8 * (family == "llama"), "max_lora_rank": 8 * lora}
        tolerance = 1e-4
        if backend == "trtllm":
            options["engine"] = {"gather_context_logits": True, "dora": lora}
            # Its LoRA kernels have no float32.
            options["dtype"], tolerance = ("float16", _FLOAT16_TOLERANCE) if lora else ("float32", double.TOLERANCE)
        client.build(folder, name, backend=backend, verify=False, **options).wait()
        assert client.load(name, backend=backend, lora_slots=2, kv_cache_tokens=4096).backend == backend
        return Model(client, backend, name, folder, Oracle(reference_model(folder)), tolerance)

    def model(family="llama", lora=False):
        if (backend, family, lora) not in models:
            models[backend, family, lora] = load(family, lora)
        return models[backend, family, lora]

    return model

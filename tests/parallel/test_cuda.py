"""Two ranks on one GPU, with the Triton kernels, against one rank on the CPU."""

import contextlib
import os
from pathlib import Path

import pytest
import torch

from builder_service.convert import plan_conversion
from model_executors import open_executor
from model_executors.native.parallel.supervisor import ParallelExecutor
from model_executors.native.placement import Placement
from model_executors.protocol import Decoding, Request, TensorFile
from model_executors.remote import Start
from model_formats.adapters.lora import LoraModule, write_lora
from model_formats.adapters.modules import lora_targets
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions
from tests.native.driving import Driver

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(240)]

SIZES = {"max_batch_size": 4, "max_num_tokens": 32, "kv_cache_tokens": 1024, "lora_slots": 2}


@pytest.fixture
def check(source, tmp_path):
    """Gives the limits of the artifact in `tmp_path`, and a function that checks and closes an executor of it."""
    conversion = plan_conversion(source("llama"), BuildOptions(dtype="float32", max_beam_width=2, max_lora_rank=4))
    conversion.write(tmp_path, lambda done, total: None)
    torch.manual_seed(0)
    modules = {
        key: LoraModule(torch.randn(4, inputs) / 8, torch.randn(outputs, 4) / 8)
        for key, (_, outputs, inputs) in lora_targets(conversion.spec).items()
        if key.layer == 1
    }
    write_lora(tmp_path / "lora", modules)
    greedy = Decoding(max_tokens=8, logprobs=0)
    requests = [
        Request(id=1, prompt=list(range(3, 50)), decoding=greedy),
        Request(id=2, prompt=[9, 8, 7], decoding=greedy, lora=TensorFile("lora", str(tmp_path / "lora"))),
        Request(id=3, prompt=[4, 5], decoding=Decoding(max_tokens=8, logprobs=0, beam_width=2)),
    ]

    def answers(executor):
        with contextlib.closing(executor):
            return Driver(executor).run(*requests)

    def check(executor):
        found = answers(executor)
        alone = open_executor("native", tmp_path, conversion.limits, LoadOptions(device="cpu", **SIZES))
        for one, two in zip(answers(alone), found, strict=True):
            assert len(two.tokens[0]) == 8 and two.tokens == one.tokens
            assert two.logprobs[0] == pytest.approx(one.logprobs[0], abs=1e-4)

    return conversion.limits, check


def test_over_gloo(check, tmp_path):
    torch.cuda.init()
    limits, check = check
    check(open_executor("native", tmp_path, limits, LoadOptions(device_ids=(0, 0), **SIZES)))


@pytest.mark.slow
def test_over_nccl_in_cuda_graphs(check, tmp_path, monkeypatch):
    """NCCL accepts two ranks on one GPU if it takes them for two machines, and then sums over sockets."""
    (tmp_path / "sitecustomize.py").write_text("import os\nos.environ['NCCL_HOSTID'] = str(os.getpid())\n")
    paths = [tmp_path, Path(__file__).parents[2], *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
    torch.cuda.init()
    limits, check = check
    check(ParallelExecutor(Start(str(tmp_path), limits, LoadOptions(**SIZES)), Placement(("cuda:0",) * 2, "nccl")))

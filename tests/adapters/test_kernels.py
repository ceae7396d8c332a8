import os

import numpy as np
import pytest
import torch

from model_executors.native.kernels import kernels_for, reference
from tests.adapters.banks import CASES, EXPERT_CASES, check, expert_case, random_case
from tests.support.marks import quick


@pytest.mark.parametrize("name", CASES)
def test_the_reference_kernel_is_right(name):
    check(random_case(**CASES[name]), reference.add_lora)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1")
@pytest.mark.parametrize("dtype", quick([torch.float32, torch.float16], torch.float32), ids=str)
def test_the_kernels_are_right_in_tritons_interpreter(dtype):
    add_lora = pytest.importorskip("model_executors.native.kernels.triton.lora").add_lora
    for settings in CASES.values():
        check(random_case(**settings, dtype=dtype), add_lora)


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1")
@pytest.mark.parametrize("used", [1, 2, 4, 5])
def test_tiles_in_use_share_out_the_programs_of_idle_ones(monkeypatch, used):
    """The plan has nine tiles, so these split their inputs 8, 4, 2 and 1 ways."""
    kernels = pytest.importorskip("model_executors.native.kernels.triton.lora")
    monkeypatch.setattr(kernels, "WANTED_PROGRAMS", 1)
    monkeypatch.setattr(kernels, "SHRINK_BLOCK", 32)
    check(random_case([token % used for token in range(9)], 136, (24, 8), [(3, 17)] * 9), kernels.add_lora)


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1")
@pytest.mark.parametrize("name", ["qkv", "dora-with-bias"])
def test_programs_that_expand_several_blocks(monkeypatch, name):
    kernels = pytest.importorskip("model_executors.native.kernels.triton.lora")
    for setting, value in {"STREAMING_TILES": 1, "EXPAND_BLOCK": 16, "EXPAND_STEPS": 3}.items():
        monkeypatch.setattr(kernels, setting, value)
    check(random_case(**CASES[name]), kernels.add_lora)


@pytest.mark.parametrize("name", EXPERT_CASES)
def test_the_reference_kernel_gives_each_pair_its_experts_matrices(name):
    check(expert_case(**EXPERT_CASES[name]), reference.add_lora)


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1")
@pytest.mark.parametrize(("name", "dtype"), [("sorted", torch.float32), ("few", torch.float16)], ids=str)
def test_experts_in_tritons_interpreter(name, dtype):
    add_lora = pytest.importorskip("model_executors.native.kernels.triton.lora").add_lora
    check(expert_case(**EXPERT_CASES[name], dtype=dtype), add_lora)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", EXPERT_CASES)
def test_experts_on_the_gpu(name, dtype):
    check(expert_case(**EXPERT_CASES[name], dtype=dtype, device="cuda"), kernels_for(torch.device("cuda")).add_lora)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_are_right(name, dtype):
    check(random_case(**CASES[name], dtype=dtype, device="cuda"), kernels_for(torch.device("cuda")).add_lora)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens, used", [(1, 40), (200, 40), (3000, 40), (200, 2)])
def test_the_kernels_are_right_at_a_real_size(tokens, used):
    slots = np.random.default_rng(0).integers(-1, used, tokens).tolist()
    ranks = [(16, 16, 16), (8, 0, 64)] * 20
    case = random_case(slots, 4096, (4096, 1024, 1024), ranks, dora=(3,), dtype=torch.bfloat16, device="cuda")
    add_lora = kernels_for(torch.device("cuda")).add_lora
    check(case, add_lora)
    assert case.run(add_lora).equal(case.run(add_lora))

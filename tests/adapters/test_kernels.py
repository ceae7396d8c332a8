import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime_service.executors.native.kernels import lora
from tests.adapters.banks import CASES, check, random_case


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(-1, 5), st.integers(1, 40)), max_size=12), st.integers(1, 20))
def test_a_plan_holds_each_adapted_token_once_under_its_slot(runs, padding):
    slots = np.array([slot for slot, length in runs for _ in range(length)], np.int32)
    words = np.full(lora.plan_size(len(slots) + padding, 6), 99, np.int32)
    lora.write_plan(slots, words)
    groups = {slot: tokens.tolist() for slot, tokens in lora.Plan(torch.from_numpy(words)).groups}
    assert groups == {slot: np.flatnonzero(slots == slot).tolist() for slot in set(slots.tolist()) - {-1}}


@pytest.mark.parametrize("tokens, slots", [(1, 256), (7, 7), (17 * 5, 5), (300, 256)])
def test_the_plan_has_room_for_the_worst_batch(tokens, slots):
    words = np.empty(lora.plan_size(tokens, slots), np.int32)
    lora.write_plan(np.arange(tokens, dtype=np.int32) % slots, words)
    assert sum(len(group) for _, group in lora.Plan(torch.from_numpy(words)).groups) == tokens


@pytest.mark.parametrize("name", CASES)
def test_the_plain_path_is_right(name):
    check(random_case(**CASES[name]), lora.add_lora)


INTERPRETED = """
import torch
from runtime_service.executors.native.kernels.lora_triton import add_lora_triton
from tests.adapters.banks import CASES, check, random_case
for dtype in torch.float32, torch.float16:
    for settings in CASES.values():
        check(random_case(**settings, dtype=dtype), add_lora_triton)
"""


def test_the_kernels_are_right_in_tritons_interpreter():
    pytest.importorskip("triton")
    subprocess.run([sys.executable, "-c", INTERPRETED], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_are_right(name, dtype):
    check(random_case(**CASES[name], dtype=dtype, device="cuda"), lora.add_lora)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 200, 3000])
def test_the_kernels_are_right_at_a_real_size(tokens):
    slots = np.random.default_rng(0).integers(-1, 40, tokens).tolist()
    ranks = [(16, 16, 16), (8, 0, 64)] * 20
    case = random_case(slots, 4096, (4096, 1024, 1024), ranks, dora=(3,), dtype=torch.bfloat16, device="cuda")
    check(case, lora.add_lora)
    assert case.run(lora.add_lora).equal(case.run(lora.add_lora))

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from model_executors.native.kernels import lora


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(-1, 5), st.integers(1, 40)), max_size=12), st.integers(1, 20))
def test_a_plan_holds_each_adapted_token_once_under_its_slot(runs, padding):
    slots = np.array([slot for slot, length in runs for _ in range(length)], np.int32)
    words = np.full(lora.plan_size(len(slots) + padding, 6), 99, np.int32)
    lora.write_plan(slots, words)
    groups = {slot: tokens.tolist() for slot, tokens in lora.Plan(torch.from_numpy(words), len(slots)).groups}
    assert groups == {slot: np.flatnonzero(slots == slot).tolist() for slot in set(slots.tolist()) - {-1}}


@pytest.mark.parametrize("tokens, slots", [(1, 256), (7, 7), (17 * 5, 5), (300, 256)])
def test_the_plan_has_room_for_the_worst_batch(tokens, slots):
    words = np.empty(lora.plan_size(tokens, slots), np.int32)
    lora.write_plan(np.arange(tokens, dtype=np.int32) % slots, words)
    assert sum(len(group) for _, group in lora.Plan(torch.from_numpy(words), tokens).groups) == tokens

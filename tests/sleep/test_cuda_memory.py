"""What a sleep keeps, gives back and refuses, on a double of the GPU. test_executor.py has it on a real one."""

from types import SimpleNamespace

import pytest
import torch

from model_executors.native.placement import Placement
from model_executors.native.sleep import memory_for
from model_executors.native.sleep.cuda_memory import CudaMemory
from model_executors.native.sleep.memory import Memory
from model_executors.protocol import Footprint
from service_core.errors import ResourceExhausted
from service_core.options.load import LoadOptions
from tests.sleep.double import GRAIN, CachingAllocator, Driver

GPU = torch.device("cuda:0")
KEPT_BYTES = 2 * GRAIN + 512 + 1024 + 1536 + 512 + 256


@pytest.fixture
def gpu(monkeypatch):
    """A load as a rank makes it: weights among temporaries, a cache that shares its segment, and graphs."""
    driver = Driver(20 * GRAIN)
    allocator, memory, graphs = CachingAllocator(driver, monkeypatch), CudaMemory(GPU, driver), SimpleNamespace()
    with memory.lasting():
        (temporary,), (large,) = allocator.tensors(5 * GRAIN), allocator.tensors(2 * GRAIN)
        first, second, gap, third = allocator.tensors(512, 1024, 512, 1536)
        for freed in (temporary, gap):
            allocator.delete(freed)
    assert driver.used == 3 * GRAIN
    with memory.lasting():
        cache, table = allocator.tensors(4 * GRAIN - 512, 512)
    memory.dispose_of(cache)
    memory.adopt(graphs)
    activations, result = allocator.tensors(GRAIN, 256, pool=graphs.pool)
    allocator.delete(activations)
    kept = [large, first, second, third, table, result]
    return SimpleNamespace(driver=driver, allocator=allocator, memory=memory, kept=kept, cache=cache)


def refill(tensors):
    return [tensor.random_(1, 200).clone() for tensor in tensors]


def test_200_cycles_keep_the_latest_weights_zero_the_cache_and_pin_once(gpu):
    assert gpu.memory.footprint(Footprint(), host_tier_bytes=7).host == KEPT_BYTES + 7
    for _ in range(200):
        *weights, _ = refill([*gpu.kept, gpu.cache])
        gpu.memory.sleep()
        assert gpu.driver.used == 0
        gpu.memory.wake()
        assert all(map(torch.equal, gpu.kept, weights))
        assert not gpu.cache.any()
        assert (gpu.driver.used, len(gpu.driver.reserved)) == (9 * GRAIN, 4)
    assert (gpu.driver.pins, [len(each) for each in gpu.driver.pinned.values()]) == (1, [KEPT_BYTES])


@pytest.mark.parametrize("short_of", ["working memory", "segments", "what another took after the check"])
def test_a_wake_without_room_holds_nothing_and_can_be_tried_again(gpu, short_of, monkeypatch):
    weights, gpu.allocator.cached = refill(gpu.kept), 3 * GRAIN
    gpu.memory.sleep()
    gpu.driver.capacity = (11 if short_of == "working memory" else 5) * GRAIN
    with monkeypatch.context() as patch:
        if short_of.startswith("what"):
            patch.setattr(torch.cuda, "mem_get_info", lambda device: (20 * GRAIN, 20 * GRAIN))
        with pytest.raises(ResourceExhausted, match="To wake"):
            gpu.memory.wake()
    assert gpu.driver.used == 0
    gpu.driver.capacity = 12 * GRAIN
    gpu.memory.wake()
    assert all(map(torch.equal, gpu.kept, weights))


def test_a_sleep_that_cannot_pin_changes_nothing_and_a_later_one_may_need_more(gpu):
    weights, gpu.driver.host_is_full = refill(gpu.kept), True
    with pytest.raises(ResourceExhausted, match="cannot pin"):
        gpu.memory.sleep()
    assert all(map(torch.equal, gpu.kept, weights))
    gpu.driver.host_is_full = False
    for _ in range(2):
        with gpu.memory.lasting():
            gpu.kept += gpu.allocator.tensors(700)
        weights = refill(gpu.kept)
        gpu.memory.sleep()
        gpu.memory.wake()
        assert all(map(torch.equal, gpu.kept, weights))
    assert len(gpu.driver.pinned) == 1


@pytest.mark.parametrize("asleep", [False, True])
def test_all_is_given_back_in_the_end(gpu, asleep):
    with pytest.raises(torch.OutOfMemoryError), gpu.memory.lasting():
        gpu.allocator.tensors(12 * GRAIN)
    gpu.memory.sleep()
    if not asleep:
        gpu.memory.wake()
    gpu.memory.close()
    for tensor in (*gpu.kept, gpu.cache):
        gpu.allocator.delete(tensor)
    torch.cuda.empty_cache()
    assert (gpu.driver.reserved, gpu.driver.mapped, gpu.driver.pinned) == ({}, {}, {})


@pytest.mark.parametrize(("devices", "allowed"), [(("cuda:0",), None), (("cuda:0", "cuda:1"), True)])
def test_other_loads_keep_torchs_own_memory(devices, allowed):
    memory = memory_for(GPU, Placement(devices, "nccl"), LoadOptions(allow_sleep=allowed))
    assert type(memory) is Memory
    assert memory.footprint(Footprint(host=1), host_tier_bytes=7).host is None

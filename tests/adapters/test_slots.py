import time
from contextlib import suppress

import numpy as np
import pytest
import torch

from model_executors.native.adapters import LoraSlots
from model_executors.native.adapters.assignment import GRACE_SECONDS
from model_executors.protocol import TensorFile
from model_formats.adapters.lora import LoraModule, write_lora
from model_formats.adapters.modules import ModuleKey
from model_formats.spec.stack import ModelSpec
from model_formats.trtllm.uniform import UniformStack
from service_core.errors import ServiceError
from service_core.options.build import Limits
from service_core.options.load import LoadOptions
from tests.support.services import wait_until

HIDDEN = 32
SPEC = ModelSpec(
    decoder=UniformStack(
        architecture="LlamaForCausalLM", dtype="float32", vocab_size=8, hidden_size=HIDDEN, intermediate_size=HIDDEN,
        num_layers=2, num_heads=2, num_kv_heads=2, head_size=16, max_positions=8, norm="rms", norm_epsilon=1e-6,
        activation="relu", attention_scale=0.25,
    ).layered()
)  # fmt: skip
LIMITS = Limits(max_batch_size=8, max_input_len=8, max_output_len=8, max_seq_len=8, max_lora_rank=4)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def open_slots(device):
    opened = []

    def open_slots(count, **options):
        opened.append(LoraSlots(SPEC, LIMITS, LoadOptions(lora_slots=count, **options), device, torch.float32))
        return opened[-1]

    yield open_slots
    for slots in opened:
        slots.close()


@pytest.fixture
def adapter(tmp_path):
    def adapter(factor, module="attn_dense"):
        """In layer 1, adds `factor` times the first input to every output."""
        lora = LoraModule(torch.eye(1, HIDDEN), torch.full((HIDDEN, 1), float(factor)))
        write_lora(tmp_path / str(factor), {ModuleKey("decoder", 1, module): lora})
        return TensorFile(f"times-{factor}", str(tmp_path / str(factor)))

    return adapter


def acquired(slots, file):
    return wait_until(lambda: (slot := slots.acquire(file)) is not None and [slot], interval=1e-4)[0]


def planned(slots, token_slots):
    words = np.empty(slots.plan_size(len(token_slots)), np.int32)
    slots.plan(np.array(token_slots, np.int32), words)
    return torch.from_numpy(words)


def factors(slots, token_slots, device, projection="o_proj"):
    x = torch.ones(len(token_slots), HIDDEN, device=device)
    y = torch.zeros_like(x)
    slots.deltas(planned(slots, token_slots).to(device), len(x)).add("decoder", 1, projection, x, y, None)
    return y[:, -1].tolist()


def test_the_least_recently_used_adapter_gives_up_its_slot(open_slots, adapter, device):
    slots, (one, two, three) = open_slots(2), map(adapter, (1, 2, 3))
    for file in one, two, one:
        acquired(slots, file)
        slots.release(file)
    assert factors(slots, [acquired(slots, three), -1, slots.acquire(one)], device) == [3, 0, 1]
    on_device, on_host = slots.resident()
    assert set(on_device) == {"times-1", "times-3"}
    assert set(on_host) == {"times-1", "times-2", "times-3"}


def test_host_memory_stays_within_its_budget(open_slots, adapter):
    slots = open_slots(1, lora_host_bytes=1000)
    for file in map(adapter, range(1, 6)):
        acquired(slots, file)
        slots.release(file)
    assert slots.resident()[1] == ("times-4", "times-5")


def test_a_thousand_adapters_take_turns_in_four_slots(open_slots, adapter, device):
    slots, waiting = open_slots(4, lora_host_bytes=10_000), [(factor, adapter(factor)) for factor in range(1, 1001)]
    for first in range(0, len(waiting), 4):
        own, files = zip(*waiting[first : first + 4], strict=True)
        assert factors(slots, [acquired(slots, file) for file in files], device) == list(own)
        for file in files:
            slots.release(file)
    on_device, on_host = slots.resident()
    assert set(on_device) == {file.digest for file in files} and len(on_host) < 30


def test_a_popular_adapter_drains_for_one_that_waits(open_slots, adapter, device):
    slots, popular, rare = open_slots(1), adapter(1), adapter(2)
    acquired(slots, popular)
    assert slots.acquire(rare) is None
    time.sleep(GRACE_SECONDS)
    assert slots.acquire(popular) is None
    slots.release(popular)
    assert slots.acquire(popular) is None
    assert factors(slots, [acquired(slots, rare)], device) == [2]
    slots.release(rare)
    assert factors(slots, [acquired(slots, popular)], device) == [1]


def test_draining_ends_when_nobody_waits(open_slots, adapter):
    slots, popular, rare = open_slots(1), adapter(1), adapter(2)
    acquired(slots, popular)
    assert slots.acquire(rare) is None
    time.sleep(GRACE_SECONDS)
    slots.abandon(rare)
    assert slots.acquire(popular) == 0


def test_an_abandoned_load_gives_its_slot_to_the_next(open_slots, adapter, device):
    slots, files = open_slots(1), [adapter(factor) for factor in range(1, 30)]
    for file in files[:-1]:
        (slots.abandon if slots.acquire(file) is None else slots.release)(file)
    assert factors(slots, [acquired(slots, files[-1])], device) == [29]


def test_a_damaged_file_fails_alone(open_slots, adapter, device, tmp_path):
    slots, damaged = open_slots(1), adapter(1)
    (tmp_path / "1").write_bytes((tmp_path / "1").read_bytes()[:-2])
    with pytest.raises(ServiceError, match="cannot be read"):
        acquired(slots, damaged)
    assert factors(slots, [acquired(slots, adapter(2))], device) == [2]


def test_a_file_that_went_with_its_request_fails_no_other(open_slots, adapter, device, tmp_path):
    slots, file = open_slots(1), adapter(1)
    gone = TensorFile(file.digest, str(tmp_path / "gone"))
    with suppress(ServiceError):
        slots.acquire(gone)
        slots.abandon(gone)
    assert factors(slots, [acquired(slots, file)], device) == [1]


def test_graphs_are_outdated_only_by_a_new_projection(open_slots, adapter, device):
    slots = open_slots(2)
    key = slots.sites
    acquired(slots, adapter(1))
    assert slots.sites == key
    assert factors(slots, [0, acquired(slots, adapter(2, "mlp_4h_to_h"))], device, "down_proj") == [0, 2]
    assert slots.sites != key


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")], ids=str)
def test_a_graph_serves_adapters_that_came_after_it(open_slots, adapter, device):
    slots = open_slots(2)
    plan, x = planned(slots, [-1, -1, -1]).to(device), torch.ones(3, HIDDEN, device=device)
    y, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    slots.deltas(plan, 3).add("decoder", 1, "o_proj", x, y, None)
    with torch.cuda.graph(graph):
        slots.deltas(plan, 3).add("decoder", 1, "o_proj", x, y, None)
    plan.copy_(planned(slots, [acquired(slots, adapter(5)), -1, acquired(slots, adapter(7))]))
    graph.replay()
    assert y[:, -1].tolist() == [5, 0, 7]


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")], ids=str)
def test_a_slot_is_not_overwritten_under_a_step_in_flight(open_slots, adapter, device):
    slots, old, new = open_slots(1), adapter(1), adapter(2)
    assert factors(slots, [acquired(slots, old)], device) == [1]
    plan, x = planned(slots, [0]).to(device), torch.ones(1, HIDDEN, device=device)
    y = torch.zeros_like(x)
    torch.cuda._sleep(500_000_000)
    slots.deltas(plan, 1).add("decoder", 1, "o_proj", x, y, None)
    slots.release(old)
    acquired(slots, new)
    assert y[0, -1].item() == 1

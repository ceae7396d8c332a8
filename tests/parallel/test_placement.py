"""Which devices a model gets on machines that no test has."""

import msgspec
import pytest

from model_executors.native.placement import place
from model_formats.spec.stack import ModelSpec, Sharding
from model_formats.trtllm.uniform import UniformStack
from service_core.errors import ServiceError
from service_core.options.load import LoadOptions

SIZES = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 96, "num_layers": 4, "max_positions": 8}
HEADS = {"num_heads": 4, "num_kv_heads": 2, "head_size": 16, "attention_scale": 1.0}
STACK = UniformStack(
    architecture="", dtype="float32", norm="rms", norm_epsilon=0, activation="silu", **SIZES, **HEADS
).layered()


def placed(gpus, built, load):
    spec = ModelSpec(decoder=msgspec.structs.replace(STACK, sharding=Sharding(**built)))
    return place(spec, LoadOptions(**load), gpus)


@pytest.mark.parametrize(
    "gpus, built, load, devices, unapplied",
    [
        (2, {}, {}, "cuda:0", []),
        (2, {"tp": 2}, {}, "cuda:0 cuda:1", []),
        (8, {"tp": 2}, {}, "cuda:0 cuda:1", []),
        (1, {"tp": 2}, {}, "cuda:0", ["tp"]),
        (0, {"tp": 2}, {}, "cpu", ["tp"]),
        (3, {"tp": 4}, {}, "cuda:0 cuda:1", ["tp"]),
        (8, {"tp": 2, "pp": 3}, {}, "cuda:0 cuda:1 cuda:2 cuda:3", ["pp"]),
        (2, {"tp": 2}, {"device": "cpu"}, "cpu", ["tp"]),
        (2, {"tp": 2}, {"ranks": 1}, "cuda:0", ["tp"]),
        (2, {"tp": 2}, {"device_ids": (1,)}, "cuda:1", ["tp"]),
        (4, {}, {"device_ids": (3, 1)}, "cuda:3 cuda:1", []),
        (2, {}, {"ranks": 2}, "cuda:0 cuda:1", []),
        (0, {}, {"ranks": 2}, "cpu cpu", []),
    ],
)
def test_a_model_gets_the_gpus_that_it_was_built_for(gpus, built, load, devices, unapplied):
    placement = placed(gpus, built, load)
    assert (" ".join(placement.devices), list(placement.unapplied)) == (devices, unapplied)


def test_only_ranks_with_a_gpu_each_use_nccl():
    loads = [{"device_ids": (0, 1)}, {"device_ids": (1, 1)}, {"device": "cpu", "ranks": 2}]
    assert [placed(2, {}, load).collectives for load in loads] == ["nccl", "gloo", "gloo"]


@pytest.mark.parametrize(
    "gpus, load, reason, words",
    [
        (4, {"ranks": 3}, "INVALID_RANKS", "ranks: .* 3 ranks(.|\n)*4 attention heads"),
        (4, {"device_ids": (0, 1, 2)}, "INVALID_RANKS", "device_ids: .* 3 ranks"),
        (1, {"ranks": 2}, "NO_SUCH_DEVICE", "ranks: GPU 1"),
        (2, {"device_ids": (0, 2)}, "NO_SUCH_DEVICE", "device_ids: GPU 2"),
        (0, {"device": "cuda"}, "NO_SUCH_DEVICE", "device: GPU 0"),
        (2, {"device_ids": (0,), "ranks": 2}, "CONFLICTING_OPTIONS", "ranks is 2"),
        (2, {"device_ids": (0,), "device": "cpu"}, "CONFLICTING_OPTIONS", "device is cpu"),
    ],
)
def test_what_cannot_be_placed_is_refused_by_name(gpus, load, reason, words):
    with pytest.raises(ServiceError, match=words) as caught:
        placed(gpus, {}, load)
    assert caught.value.reason == reason

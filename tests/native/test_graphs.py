"""Which passes replay a graph."""

import pytest
import torch

from builder_service.convert import plan_conversion
from builder_service.sources.random import SHAPES
from model_executors.native.runner.cuda_graphs import Graphs, longest_graph
from model_executors.native.runner.inputs import Shape
from model_executors.protocol import Decoding, Request
from service_core.options.build import BuildOptions
from tests.native.driving import Driver, convert
from tests.native.oracle import random_prompts
from tests.support.graphs import stand_in_for_graphs


@pytest.mark.parametrize(
    ("sizes", "longest"), [({}, 8192), ({"d_model": 1280, "d_ff": 5120}, 2048), ({"d_ff": 16384}, 2048)], ids=str
)
def test_only_a_small_encoder_has_long_graphs(monkeypatch, sizes, longest):
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setitem(SHAPES, "changed", SHAPES["flan-t5-large"] | sizes)
    graphs = Graphs(256, 16384, longest_graph(plan_conversion("random:changed", BuildOptions()).spec))
    assert graphs.encoder_shape(Shape(longest - 100, 0, 16)).tokens == longest
    assert graphs.encoder_shape(Shape(longest + 1, 0, 16)) is None


@pytest.mark.slow
def test_a_long_pass_of_the_encoder_gives_the_same_in_a_graph(source, tmp_path, device, monkeypatch):
    start = convert(source("flan-t5"), tmp_path)
    sizes = {"max_batch_size": 32, "max_num_tokens": 4096, "kv_cache_tokens": 8192, "prefix_reuse": False}

    def answers(driver):
        for first in (0, 32):
            sources = enumerate(random_prompts([101 + first // 8] * 31, seed=first), first)
            decoding = Decoding(max_tokens=3)
            found = driver.run(*(Request(id=id, prompt=[0], source=ids, decoding=decoding) for id, ids in sources))
            yield [answer.tokens[0] for answer in found]

    expected = list(answers(Driver(start(device=device, cuda_graphs=False, **sizes))))
    if device == "cpu":
        stand_in_for_graphs(monkeypatch)
    driver = Driver(start(device=device, **sizes))
    assert list(answers(driver)) == expected
    assert any(key[0] == "encode" and key[1].tokens == 3584 for key in driver.executor._runner.graphs._graphs)

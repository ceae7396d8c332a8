import functools

import pytest
import torch

from tests.native.oracle import Oracle
from tests.support.tiny_models import reference_model


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def oracle(source):
    """`oracle(family)` is transformers on the same tiny model."""
    return functools.cache(lambda family: Oracle(reference_model(source(family))))


@pytest.fixture
def served(serve, device):
    """`served(family, **load_options)` names a model whose short steps make prompts span several."""

    def served(family, **load):
        sizes = {"max_batch_size": 64, "max_num_tokens": 96, "kv_cache_tokens": 8192}
        return serve(family, load={"device": device, "overlap": True, **sizes, **load}, max_beam_width=8).name

    return served

"""Each family, from a picture to logits, against transformers' `generate`."""

import re
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from builder_service.verify import gate
from builder_service.verify.reference import Original
from builder_service.verify.text import verify_text
from model_formats.pictures.tower import TowerModules
from model_formats.spec.tower import read_tower_spec
from tests.pictures.running import Built, assert_close, run
from tests.pictures.tiny import FAMILIES, picture, write_source

QUICK = ("llava", "qwen3_vl", "gemma3")


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
def built(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return Built(write_source(request.param, folder / "source"), folder / "artifact")


def test_a_batch_in_short_chunks_gives_transformers_logits(built):
    chats = [("What is {} the house?", [picture(seed)]) for seed in (0, 1)]
    if built.pictures.entry == "tokens":
        chats += [("Hello {} and {} there", [picture(2, 30, 70), picture(0)]), ("The quick brown fox", [])]
    else:
        chats += [("{}", [picture(2, 30, 70)])]
    expected = [built.expected(*chat) for chat in chats]
    assert np.abs(expected[0][0] - expected[1][0]).max() > 0.01
    with built.open(max_num_tokens=13) as executor:
        for _ in range(2):
            results = run(executor, *(built.request(*chat) for chat in chats))
            for (logits, _), theirs in zip(results, expected, strict=True):
                assert_close(logits, theirs)
        assert built.pictures.entry != "tokens" or results[2][1] >= 16


class PeakBytes(TorchDispatchMode):
    """Of the storages that operators make, while they live."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operator, types, arguments, options=None):
        result = operator(*arguments, **options or {})
        given, made = (
            {each.untyped_storage() for each in tree_leaves(tree) if isinstance(each, torch.Tensor)}
            for tree in ((arguments, options), result)
        )
        self._sizes |= {storage: storage.nbytes() for storage in made - given}
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def test_the_largest_picture_fits_the_memory_that_is_set_aside(built):
    spec = read_tower_spec(built.folder / "checkpoint")
    stored = load_file(built.folder / "checkpoint/tower/tower.safetensors")
    tower = TowerModules(spec.config, stored, torch.float32)
    tower.fill(stored, torch.device("cpu"))
    shown = (built.request("{}", [picture(0, width, 400)]).pictures[0] for width in (400, 1400))
    inputs = max((load_file(each.file.path) for each in shown), key=tower.patches)
    assert 0.8 * spec.most_patches < tower.patches(inputs) <= 1.05 * spec.most_patches
    with torch.no_grad(), PeakBytes() as memory:
        rows = tower(inputs)
    assert rows.nbytes < memory.peak < tower.working_bytes(spec.most_patches, rows.numel())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral3", "gemma4", "pix2struct", "blip2", "blip2-opt", "trocr-sinusoids"])
def test_verification_compares_a_picture(family, tmp_path):
    built = Built(write_source(family, tmp_path / "source"), tmp_path / "artifact", dtype="bfloat16", max_seq_len=128)
    references = built.conversion.source.text_references
    verify_text(built.folder, references)
    found = gate.verify(built.subject, Original(built.source, None, references.pretrained), None, lambda _: None)
    assert re.search("(and|on) a picture", found.reason)

"""Adapters in TensorRT-LLM's packed form, as Triton's clients hold them."""

import numpy as np
import pytest

from tests.adapters.peft_files import packed
from tests.adapters.peft_models import ENABLED, GREEDY, assert_matches, make_lora
from tests.runtime.support import refused

PROMPT = [5, 6, 7]


def save(folder, weights, config):
    folder.mkdir(exist_ok=True)
    np.save(folder / "model.lora_weights.npy", weights[None])
    np.save(folder / "model.lora_config.npy", config[None])
    return folder


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_separate_and_fused_modules_equal_peft(client, serve, tmp_path, family):
    served = serve(family, **ENABLED)
    model = make_lora(served.folder, tmp_path / "peft", rank_pattern={"o_proj": 7})
    client.put_lora(served.name, "packed", save(tmp_path / "packed", *packed(model)))
    assert_matches(client.generate(served.name, PROMPT, lora="packed", **GREEDY), model, PROMPT)


@pytest.mark.parametrize(
    ("width", "config", "reason", "words"),
    [
        (127, [[1, 0, 1]], "ADAPTER_DOES_NOT_FIT", "needs 128 values"),
        (129, [[1, 0, 1]], "ADAPTER_DOES_NOT_FIT", "only zeros"),
        (128, [[1, 9, 1]], "ADAPTER_DOES_NOT_FIT", "decoder.9.attn_q"),
        (128, [[1, 0, 0]], "INVALID_ADAPTER", "at least 1"),
        (128, [[13, 0, 1]], "INVALID_ADAPTER", "module id 13"),
        (128, [[1, 0, 1]] * 2, "INVALID_ADAPTER", "twice"),
        (192, [[1, 0, 1, 1]], "INVALID_ADAPTER", "DoRA"),
        (128, [[1, 0]], "INVALID_ADAPTER", "3 or 4"),
    ],
)
def test_rows_that_do_not_fit_are_refused(client, serve, tmp_path, width, config, reason, words):
    save(tmp_path, np.ones((len(config), width), np.float16), np.array(config))
    with refused("INVALID_ARGUMENT", reason, words):
        client.put_lora(serve("llama", **ENABLED).name, "misfit", tmp_path)

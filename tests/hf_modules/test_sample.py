"""A fixed sample of the sweep."""

import pytest

from tests.hf_modules.sweep import judge
from tests.support.marks import quick

# Those that the manual names, and then one for each further kind of module.
RIGHT = (
    *("olmo2", "olmo3", "olmoe", "smollm3", "cohere", "cohere2", "phi", "phimoe", "glm4", "exaone4", "ernie4_5"),
    *("ministral3", "minimax_m2", "seed_oss", "stablelm", "dbrx", "llama4"),
    *("minicpm3", "granite_swa", "diffllama", "gemma3n_text", "electra", "vipllava", "longcat_flash"),
)
REFUSED = {
    "lfm2": "layers of the type conv",
    "deepseek_v32": "layers of the type indexed_attention",
    "doge": "a mask of its own",
    "pegasus": "a token's place in the batch",
    "data2vec-text": "positions of its own",
    "openai-gpt": "do not call the library's attention interface",
}


@pytest.mark.parametrize("model_type", quick(RIGHT, "llama4", "olmo3"))
def test_a_type_without_a_family_equals_transformers(model_type, tmp_path):
    assert judge(model_type, tmp_path) == ("transformers", "")


@pytest.mark.parametrize("model_type", quick(("gpt2", "gemma2", "gpt_oss"), "gpt2"))
def test_a_tuned_type_can_take_either_implementation(model_type, tmp_path):
    assert judge(model_type, tmp_path, "transformers") == ("transformers", "")


@pytest.mark.parametrize("model_type", quick(REFUSED, "lfm2", "pegasus"))
def test_a_type_that_would_be_wrong_is_refused_by_its_layers(model_type, tmp_path):
    verdict, reason = judge(model_type, tmp_path)
    assert verdict == "refused"
    assert REFUSED[model_type] in reason
    assert "at full size" not in reason


def test_a_model_that_reads_the_host_says_why_it_has_no_graphs(tmp_path):
    verdict, detail = judge("jetmoe", tmp_path)
    assert verdict == "transformers"
    assert "tolist in modeling_jetmoe.py" in detail

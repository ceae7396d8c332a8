"""Through the builder, the runtime and their processes."""

import pytest

import enginehouse
from tests.adapters.peft_models import ENABLED, GREEDY, assert_matches, make_lora, make_table
from tests.hf_modules.sweep import prompts
from tests.hf_modules.test_adapters import EXPERTS

pytestmark = pytest.mark.slow


def test_a_model_is_verified_and_served_with_adapters_on_two_ranks(client, tiny, tmp_path):
    """Its plan gathers the queries and keys for their norms, and it has experts."""
    folder, model = tiny("olmoe")
    artifact = client.build(folder, "olmoe", lora_targets=["all"], **ENABLED).wait()
    assert (artifact.implementation, artifact.verification.kind) == ("transformers", "compared")
    assert {"source/config.json", "checkpoint/rank0.safetensors"} <= {file.path for file in artifact.files}
    served = client.load("olmoe", device="cpu", ranks=2, max_num_tokens=48)
    try:
        assert (served.implementation, served.device) == ("transformers", "cpu,cpu")
        assert served.load_check.startswith("passed")
        adapted = make_lora(folder, tmp_path / "lora", target_modules=r".*self_attn\.[qvo]_proj", use_dora=True)
        prompted = make_table(folder, tmp_path / "table", 7)
        assert client.put_lora("olmoe", "lora", tmp_path / "lora").targets == ["attn_q", "attn_v", "attn_dense"]
        client.put_prompt_table("olmoe", "table", tmp_path / "table")
        cases = [({}, model), ({"lora": "lora"}, adapted), ({"prompt_table": "table"}, prompted)]
        requests = [{"prompt": prompt} | options for prompt, (options, _) in zip(prompts(), cases, strict=True)]
        results = client.generate_many("olmoe", requests, **GREEDY)
        for result, prompt, (_, expected) in zip(results, prompts(), cases, strict=True):
            assert_matches(result, expected, prompt)
        routed = make_lora(folder, tmp_path / "experts", target_modules=[], target_parameters=EXPERTS)
        client.put_lora("olmoe", "experts", tmp_path / "experts")
        assert_matches(client.generate("olmoe", prompts()[1], lora="experts", **GREEDY), routed, prompts()[1])
    finally:
        client.unload("olmoe", adapters="drop")


def test_the_option_changes_the_digest_only_with_the_implementation(client, source):
    def built(**options):
        return client.build(source("llama"), "either", verify=False, **options).wait()

    auto, tuned, theirs = built(), built(implementation="tuned"), built(implementation="transformers")
    assert (tuned.digest, tuned.implementation) == (auto.digest, "tuned")
    assert theirs.digest != auto.digest and theirs.implementation == "transformers"


def test_a_recurrent_model_is_refused_without_verification(client, tiny):
    with pytest.raises(enginehouse.Error, match="layers of the type conv"):
        client.build(tiny("lfm2")[0], "lfm2", verify=False).wait()

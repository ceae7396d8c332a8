"""LoRA on transformers' modules, against PEFT."""

import pytest
import torch

from model_executors.protocol import TensorFile
from model_formats.adapters.lora import write_lora
from model_formats.adapters.sources import import_lora
from service_core.errors import InvalidArgument
from tests.adapters.peft_models import make_lora
from tests.convert.helpers import convert, run_native
from tests.hf_modules.sweep import TOLERANCE, error_against, prompts
from tests.hf_modules.test_executor import opened

pytestmark = pytest.mark.slow
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": EXPERTS}


@pytest.mark.parametrize(
    ("model_type", "targets", "build"),
    [
        pytest.param("glm4", {}, {}, id="fused-maps"),
        pytest.param("minicpm3", {}, {}, id="own-names"),
        pytest.param("olmoe", ON_EXPERTS, {"lora_targets": ["all"]}, id="olmoe-experts"),
        pytest.param("minimax_m2", ON_EXPERTS, {"lora_targets": ["all"]}, id="minimax-experts"),
    ],
)
def test_an_adapter_equals_peft(model_type, targets, build, tiny, tmp_path):
    folder, prompt = tiny(model_type)[0], prompts()[-1]
    adapted = make_lora(folder, tmp_path / "lora", **targets)
    conversion = convert(folder, tmp_path / "artifact", max_lora_rank=4, **build)
    lora = TensorFile("0", str(tmp_path / "stored"))
    write_lora(tmp_path / "stored", import_lora(tmp_path / "lora", conversion.spec))
    tokens, logits = run_native(tmp_path / "artifact", conversion.limits, prompt, 4, lora=lora)
    expected = adapted(torch.tensor([prompt + tokens[:-1]])).logits[0]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("model_type", "others"), [("olmoe", ["gate.weight"]), ("gpt_oss", [])])
def test_an_adapter_on_a_router_or_on_unusual_experts_is_merged_and_not_served(model_type, others, tiny, tmp_path):
    """The first has a tensor for each expert in its files, and the second one for all."""
    folder, build = tiny(model_type)[0], {"implementation": "transformers"}
    adapted = make_lora(folder, tmp_path / "lora", target_modules=["q_proj"], target_parameters=EXPERTS + others)
    with pytest.raises(InvalidArgument, match="build with merge_lora"):
        import_lora(tmp_path / "lora", convert(folder, tmp_path / "plain", **build).spec)
    with opened(folder, tmp_path / "merged", build | {"merge_lora": str(tmp_path / "lora")}) as executor:
        assert error_against(adapted, executor) < TOLERANCE

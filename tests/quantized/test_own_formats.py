"""`int4-gptq`, `fp8-dynamic` and `int8-dynamic`."""

import pytest
import torch

from builder_service.calibrate.gptq import Hessian, round_matrix
from builder_service.verify.prompts import encode
from model_executors.native.kernels.weight import int4_weight
from model_executors.native.model import load_transformer
from model_formats.checkpoint.reader import open_stack
from model_formats.checkpoint.spec_file import read_spec
from model_formats.spec.weight_formats import FORMATS
from tests.convert.helpers import refusal
from tests.model.running import all_logits, build, convert, token_lists
from tests.quantized.samples import IDS, VOCABULARY, error, library_logits, logits, sample
from tests.support.marks import quick
from tests.support.tiny_models import ENCODER_DECODERS, reference_model

TEXTS = (
    "The ferry leaves at 7:45, so we should buy our tickets tonight. " * 3,
    "def mean(values):\n    return sum(values)",
)


def test_gptq_equals_the_papers_plain_loop_and_beats_rounding_to_the_nearest():
    torch.manual_seed(0)
    weight, x = torch.randn(24, 200), torch.randn(4000, 60) @ torch.randn(60, 200) + 0.3 * torch.randn(4000, 200)
    factors = Hessian(200, x.device).add(x).factored()
    codes, steps, zeros = round_matrix(weight, factors, 128)
    steps, zeros = (part.double().repeat_interleave(128, 1)[:, :200] for part in (steps, zeros))

    rest, expected = weight.double(), torch.zeros_like(codes)
    back = factors.order.argsort()
    inverse = (factors.upper.T @ factors.upper).double()[back][:, back]
    shrunk = x.T.double() @ x.double() / x.square().sum(0).mean()
    shrunk = torch.where(torch.eye(200, dtype=torch.bool), shrunk + 0.01, shrunk * 4000 / 4100)
    torch.testing.assert_close(inverse @ shrunk, torch.eye(200).double(), atol=1e-3, rtol=0)
    for column in factors.order.tolist():
        expected[:, column] = (rest[:, column] / steps[:, column] + zeros[:, column]).round().clamp(0, 15)
        missed = rest[:, column] - (expected[:, column] - zeros[:, column]) * steps[:, column]
        rest = rest - torch.outer(missed, inverse[column]) / inverse[column, column]
        inverse = inverse - torch.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    assert (codes == expected).all(1).float().mean() > 0.9

    ours, nearest = ((codes - zeros) * steps).float(), int4_weight(weight).dequantize()
    assert (x @ (ours - weight).T).norm() < 0.6 * (x @ (nearest - weight).T).norm()


def test_an_expert_that_no_token_chose_is_rounded_to_the_nearest():
    weight = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    codes, steps, zeros = round_matrix(weight, Hessian(64, weight.device).factored(), 128)
    assert torch.equal(codes, (weight / steps + zeros).round().clamp(0, 15).byte())


@pytest.mark.parametrize(
    "family", quick(["llama", "qwen3-moe", "deepseek-v3", "qwen3.5", "gemma4", "gpt-neox", "bart"], "llama")
)
def test_on_its_calibration_texts_gptq_loses_less_than_int4(family, source, tmp_path):
    exact = convert(source(family), tmp_path / "exact", dtype="float32")
    nearest = build(source(family), tmp_path / "int4", quantization="int4")
    packed = build(source(family), tmp_path / "gptq", quantization="int4-gptq", calibration_prompts=TEXTS, tp=2)
    ids = encode(tmp_path / "exact", TEXTS[:1])

    def run(checkpoint):
        model = load_transformer(checkpoint, torch.device("cpu"), max_positions=256)
        return all_logits(model, ids, ids if family in ENCODER_DECODERS else ())[0]

    assert error(run(packed), run(exact)) < 0.8 * error(run(nearest), run(exact))
    assert all(stack.weight_formats >= {FORMATS["int4-gptq"]} for stack in read_spec(packed).stacks.values())


@pytest.mark.parametrize("family", quick(["llama", "mixtral"], "llama"))
def test_fp8_dynamic_is_packed_without_calibration(family, source, tmp_path):
    exact = open_stack(convert(source(family), tmp_path / "exact", dtype="float32"))
    stored = open_stack(checkpoint := build(source(family), tmp_path, quantization="fp8-dynamic"))
    name = "layers.1.mlp.down_proj.weight"
    weight, codes, scales = exact[name].read(), stored[name].read().float(), stored[f"{name}_scales"].read()
    assert codes.abs().amax(-1).eq(448).all()
    torch.testing.assert_close(codes * scales, weight, rtol=1 / 16, atol=1e-5)
    models = (
        load_transformer(folder, torch.device("cpu"), max_positions=64)
        for folder in (checkpoint, tmp_path / "exact/checkpoint")
    )
    assert 1e-4 < error(*(all_logits(model, token_lists(30))[0] for model in models)) < 0.3


@pytest.mark.parametrize("implementation", quick(["tuned", "transformers"], "tuned"))
def test_int8_dynamic_rounds_the_weights_and_inputs_of_every_map_and_of_the_head(implementation, source, tmp_path):
    def rounded(x, largest):
        scale = x.abs().amax(-1, keepdim=True) / largest
        return (x / scale).round().clamp(-128, 127) * scale

    model = reference_model(source("llama"))
    exact = model(torch.tensor([IDS])).logits[0, :, :VOCABULARY]
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(rounded(module.weight, 127))
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], 127.5))
    expected = model(torch.tensor([IDS])).logits[0, :, :VOCABULARY]
    build(source("llama"), tmp_path, quantization="int8-dynamic", implementation=implementation)
    assert error(logits(tmp_path), expected) < 1e-5 < 1e-3 < error(exact, expected)


def test_fp8_dynamic_is_llm_compressors(tmp_path):
    """Its weights, expanded and rounded anew, are the same ones."""
    build(sample("ct-fp8-dynamic", tmp_path / "source"), tmp_path, quantization="fp8-dynamic")
    assert error(logits(tmp_path), library_logits("ct-fp8-dynamic")) < 1e-5


@pytest.mark.parametrize(("family", "options"), [("nougat", {}), ("llama", {"implementation": "transformers"})])
@pytest.mark.slow
def test_what_gptq_cannot_take_is_refused(family, options, source):
    assert "int4-gptq" in refusal(source(family), quantization="int4-gptq", **options).message


@pytest.mark.parametrize("quantization", ["int4-gptq", "fp8-dynamic", "int8-dynamic"])
def test_random_weights_for_benchmarks_keep_activations_in_range(quantization, tmp_path):
    convert("random:tiny-llama", tmp_path, quantization=quantization)
    assert 1 < logits(tmp_path).std() < 4


@pytest.mark.slow
def test_a_gptq_build_reports_its_loss_and_serves(client, serve):
    served = serve(
        "llama", verify=True, quantization="int4-gptq", kv_cache_quantization="fp8", calibration_prompts=TEXTS
    )
    assert served.artifact.verification.kind == "compared" and 0 < served.artifact.verification.loss < 1
    assert len(client.generate(served.name, IDS, max_tokens=4, ignore_eos=True).token_ids) == 4

import itertools

import pytest
import torch
from msgspec.structs import replace

import enginehouse
from builder_service.calibrate.calibration import measure_ranges
from builder_service.calibrate.quantize import quantize
from builder_service.verify.gate import smoke_test
from builder_service.verify.samples import Subject
from model_executors import load_check
from model_executors.load_check import open_checked
from model_executors.native.kernels import kernels_for
from service_core.errors import ServiceError
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions
from service_core.store import Store
from service_core.store.manifest import Origin
from tests.convert.helpers import convert
from tests.support.tiny_models import FAMILIES, VISION_MODELS

SMALL = {"max_batch_size": 4, "max_num_tokens": 48, "kv_cache_tokens": 2048}
VARIANTS = {
    "float32": {"dtype": "float32"},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "bfloat16", "quantization": "int8"},
    "int4": {"dtype": "bfloat16", "quantization": "int4"},
    "fp8": {"dtype": "bfloat16", "quantization": "fp8", "kv_cache_quantization": "fp8"},
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def verified_on_the_cpu(source, folder, **options):
    """A function that loads the artifact and says what the check did. A smoke test leaves the tightest tolerance."""
    limits = convert(source, folder, **options).limits
    calibration = ["The ferry leaves at 7:45.", "def mean(values): return sum(values)"]
    quantize(folder / "checkpoint", BuildOptions(**options), lambda: measure_ranges(folder, calibration, limits))
    sample = smoke_test(Subject(folder=folder, backend="native", limits=limits, device="cpu"), "").sample

    def load(device="cpu", sample=sample, **load):
        executor, outcome = open_checked("native", folder, limits, LoadOptions(device=device, **SMALL | load), sample)
        executor.close()
        return outcome

    load.sample = sample
    return load


def cases():
    """The families take turns with the variants. Dense models, experts and encoders each meet them all."""
    turns, chosen = itertools.cycle(VARIANTS), {"llama": VARIANTS, "mixtral": ["fp8"], "flan-t5": ["float32", "fp8"]}
    for family in FAMILIES:
        for variant in chosen.get(family) or [next(turns)]:
            calibrates = variant != "fp8" or family not in VISION_MODELS
            marks = () if family == "llama" else pytest.mark.slow
            yield pytest.param(family, variant if calibrates else "bfloat16", marks=marks)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "variant"), list(cases()))
def test_a_good_load_passes(source, tmp_path, family, variant, device):
    outcome = verified_on_the_cpu(source(family), tmp_path, **VARIANTS[variant])(device, overlap=True)
    assert outcome.startswith("passed")


@pytest.fixture(scope="module")
def llama(source, tmp_path_factory):
    return verified_on_the_cpu(source("llama"), tmp_path_factory.mktemp("artifact"), dtype="bfloat16")


@pytest.mark.parametrize(
    "options",
    [
        {"attention_window": 1},
        {"attention_window": 8, "sink_tokens": 2, "kv_cache_tokens": 64},
        {"max_batch_size": 1, "max_num_tokens": 1},
        {"chunked_prefill": False, "prefix_reuse": False},
        {"prompt_lookup_tokens": 4},
        {"kv_cache_tokens": 32},
    ],
    ids=str,
)
def test_no_load_option_fails_it(llama, options):
    assert llama(**options).startswith("passed")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("tokens", "phase"), [(range(5, 999), "prefill"), (range(2, 5), "decoding a batch"), ([1], "decoding alone")]
)
def test_a_wrong_kernel_for_one_size_of_step_is_caught(llama, monkeypatch, device, tokens, phase):
    kernels = kernels_for(torch.device(device))
    right = kernels.project_activated

    def wrong(x, weight, activation, *arguments):
        return (
            -right(x, weight, activation, *arguments) if len(x) in tokens else right(x, weight, activation, *arguments)
        )

    monkeypatch.setattr(kernels, "project_activated", wrong)
    with pytest.raises(ServiceError) as caught:
        llama(device, max_num_tokens=256)
    assert caught.value.reason == "LOAD_CHECK_FAILED"
    assert phase == "prefill" or phase in caught.value.message
    assert llama(device, load_check=False) == "skipped: load_check is off"


def test_sinks_in_the_models_own_window_do_not_fail_it(source, tmp_path):
    load = verified_on_the_cpu(source("mistral"), tmp_path, dtype="float32")
    assert load(attention_window=200, sink_tokens=4).startswith("passed")


def test_nan_from_a_backend_that_does_not_notice_it_is_caught(llama, monkeypatch):
    right = load_check.run_probes

    def nan_after_prefill(*arguments):
        answers = right(*arguments)
        for answer in answers:
            answer.logits[1:] = float("nan")
        return answers

    monkeypatch.setattr(load_check, "run_probes", nan_after_prefill)
    with pytest.raises(ServiceError, match="in decoding a batch its logits differ by inf"):
        llama()


def test_a_sample_is_not_held_against_other_arithmetic(source, tmp_path):
    load = verified_on_the_cpu(source("llama"), tmp_path, quantization="int4")
    assert load.sample.only_for == "the native backend"
    elsewhere = replace(load.sample, only_for="the trtllm backend")
    assert load(sample=elsewhere) == "skipped: the sample holds only for the trtllm backend"


def test_the_runtime_says_what_it_did_and_refuses_a_mismatch(client, source, serve, tmp_path):
    # Weights of its own: equal artifacts share the strongest verification that any of them has had.
    assert "has no sample" in client.get_model(serve("llama", config={"seed": 8147}).name).load_check
    artifact = client.build(source("llama", seed=8148), "checked", dtype="float32").wait()
    assert client.load("checked").load_check.startswith("passed: at ")
    client.unload("checked")

    artifacts = Store(str(client.home / "store"), tmp_path).artifacts
    stored = artifacts.get("checked")
    other = artifacts.get(client.build(source("llama", seed=8149), "checked-other", dtype="float32").wait().reference)
    artifacts.register(stored.manifest, "checked", Origin(""), other.verification)
    with pytest.raises(enginehouse.Error) as caught:
        client.load("checked")
    assert (caught.value.reason, "load_check=false" in str(caught.value)) == ("LOAD_CHECK_FAILED", True)
    assert client.load("checked", artifact.reference, load_check=False).load_check == "skipped: load_check is off"
    client.unload("checked")

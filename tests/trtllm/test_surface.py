"""The recorded call surface, against the installed package. In CI that is the double, which must be strict."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from model_executors.trtllm.lora import MODULE_IDS
from tests.trtllm import double
from tests.trtllm.double import double_only

SYMBOLS = json.loads((Path(__file__).parents[1] / "data/trtllm/api-1.2.json").read_text())["symbols"]
BINDINGS = "tensorrt_llm.bindings.executor"
real_only = pytest.mark.skipif(not double.REAL, reason="needs TensorRT-LLM itself: make test-trtllm")


def find(entry):
    with double.installed():
        found = importlib.import_module(entry["module"])
    for part in entry["name"].split("."):
        found = getattr(found, part)
    return found


def run_build(*flags):
    with double.installed():
        command = [sys.executable, "-m", "tensorrt_llm.commands.build", *flags]
        return subprocess.run(command, capture_output=True, text=True, check=False)


@real_only
@pytest.mark.parametrize(
    "entry", [entry for entry in SYMBOLS.values() if entry["module"]], ids=lambda entry: entry["name"]
)
def test_the_installed_package_has_what_is_recorded(entry):
    found = find(entry)
    bound = entry["module"] == BINDINGS
    names = [*entry["members"], *entry["methods"], *(entry["attributes"] if bound else ())]
    assert [name for name in names if not hasattr(found, name)] == []
    if bound and entry["signatures"]:
        # A binding's constructor lists its parameters only in its docstring.
        listed = set(re.findall(r"(\w+):", found.__init__.__doc__))
        recorded = {param["name"] for signature in entry["signatures"] for param in signature["params"]}
        assert recorded - listed <= {"_0"}
    if entry["kind"] == "constant" and isinstance(entry["value"], dict):
        assert entry["value"].keys() <= found.keys()


def test_the_build_has_every_recorded_flag_and_no_other():
    recorded = {flag["name"] for flag in SYMBOLS["trtllm-build"]["signatures"][0]["params"]}
    assert recorded <= set(re.findall(r"--\w+", run_build("--help").stdout))
    assert "unrecognized arguments" in run_build("--max_output_len", "8").stderr


def test_our_module_ids_are_the_librarys():
    entry = SYMBOLS["tensorrt_llm.lora_manager.LoraManager.LORA_MODULE_IDS"]
    assert MODULE_IDS.items() <= (find(entry) if double.REAL else entry["value"]).items()


@double_only
@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda library: library.SamplingParams, AttributeError),
        (lambda library: library.SamplingConfig(num_beams=2), TypeError),
        (lambda library: library.SamplingConfig(1, 5), TypeError),
        (lambda library: library.SamplingConfig(top_k=1.0), TypeError),
        (lambda library: library.SamplingConfig(top_p=0.0), RuntimeError),
        (lambda library: library.Request((1, 2), 4), TypeError),
        (lambda library: library.ExecutorConfig(peft_cache_config=None), TypeError),
        (lambda library: library.ExtendedRuntimePerfKnobConfig(cuda_graph_mode=True), TypeError),
        (lambda library: setattr(library.Request([1], 4), "stream", True), AttributeError),
        (lambda library: setattr(library.Request([1], 4), "max_tokens", 5), AttributeError),
    ],
)
def test_the_double_refuses_what_is_not_recorded(misuse, error):
    with double.installed():
        library = importlib.import_module(BINDINGS)
    with pytest.raises(error):
        misuse(library)

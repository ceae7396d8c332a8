"""A backend gets only the options that it claims."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from builder_service.api.submissions import check_build
from model_executors import BACKENDS, open_executor
from model_executors.backend import Backend
from model_executors.checks import check_request
from model_executors.choice import choose_build_backend
from model_executors.protocol import Capabilities, Decoding, Request
from service_core.errors import ServiceError
from service_core.hardware.machine import Machine
from service_core.options.build import BuildOptions, Limits
from service_core.options.load import SPEED_ONLY, ExecutorOptions, LoadOptions

LIMITS = Limits(max_batch_size=1, max_input_len=8, max_output_len=8, max_seq_len=16)
BARE = Machine(problem="TensorRT-LLM is not installed")


class Newcomer(Backend):
    name = "newcomer"
    request_options = frozenset({"temperature"})
    load_options = frozenset({"backend", "ranks"})
    examine = least_memory = None

    def open(self, folder, limits, options):
        capabilities = Capabilities(device="cpu", limits=limits, fields=self.request_options, max_top_logprobs=0)
        return SimpleNamespace(capabilities=capabilities)


@pytest.fixture
def newcomer(monkeypatch, tmp_path):
    monkeypatch.setitem(BACKENDS, "newcomer", Newcomer())
    return lambda **load: open_executor("newcomer", tmp_path, LIMITS, LoadOptions(**load)).capabilities


def test_a_row_is_enough_to_be_chosen(newcomer):
    check_build(BuildOptions(backend="newcomer"), BARE)
    assert choose_build_backend(BuildOptions(backend="newcomer"), [], BARE).backend == "newcomer"
    with pytest.raises(ServiceError, match="backend cannot be 'onnx': choose from auto, native, newcomer, trtllm"):
        check_build(BuildOptions(backend="onnx"), BARE)


def test_an_unclaimed_request_option_is_refused(newcomer):
    def check(**fields):
        check_request(Request(id=1, prompt=[1], decoding=Decoding(max_tokens=1, **fields)), newcomer(), "newcomer")

    check(temperature=0.5)
    with pytest.raises(ServiceError, match="cannot honour top_k"):
        check(temperature=0.5, top_k=3)


def test_an_unclaimed_load_option_is_refused_unless_it_only_affects_speed(newcomer):
    capabilities = newcomer(ranks=2, cuda_graphs=True, executor=ExecutorOptions(multi_block_mode=False))
    assert capabilities.unapplied_options.keys() == {"cuda_graphs", "executor.multi_block_mode"}
    with pytest.raises(ServiceError, match="attention_window"):
        newcomer(attention_window=4)


@pytest.mark.parametrize("row", BACKENDS.values(), ids=BACKENDS)
def test_claims_name_real_options(row):
    assert row.request_options <= {*Request.__struct_fields__, *Decoding.__struct_fields__}
    assert {*row.load_options, *row.lacks, *SPEED_ONLY} <= set(LoadOptions.__struct_fields__)


def test_the_table_imports_no_torch():
    code = "import sys, model_executors.choice; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

"""GPUs that are present and of no use. torch and nvidia-smi are made to report them."""

import dataclasses
import re
import shutil

import pytest
import torch

from builder_service.calibrate.calibration import measure_ranges
from builder_service.calibrate.quantize import quantize
from builder_service.convert import plan_conversion
from builder_service.verify import gate
from builder_service.verify.reference import Original
from builder_service.verify.samples import Subject
from model_executors import open_executor
from model_executors.native import devices
from model_formats.spec.stack import ModelSpec
from model_formats.spec.weight_formats import Packed
from service_core.errors import ServiceError
from service_core.hardware.machine import Gpu
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver"
MACHINES = {
    "old driver": ("NVIDIA H100", (9, 0), OLD_DRIVER, "NO_SUCH_DEVICE", r"H100: .*too old \(found version 12020\)"),
    "T4": ("Tesla T4", (7, 5), None, "GPU_TOO_OLD", "T4 has compute capability 7.5"),
}


@pytest.fixture
def pretend(monkeypatch):
    def pretend(name, capability, driver_error=None):
        def init():
            if driver_error:
                raise RuntimeError(driver_error)

        gpus = (Gpu(name=name, capability="sm", memory_bytes=0, free_bytes=0),)
        for module in (devices, gate):
            monkeypatch.setattr(module, "visible_gpus", lambda: gpus)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)

    return pretend


@pytest.fixture(scope="module")
def subject(source, tmp_path_factory):
    conversion = plan_conversion(source("llama"), BuildOptions(dtype="float32", max_seq_len=64))
    conversion.write(folder := tmp_path_factory.mktemp("devices") / "artifact")
    return Subject(folder=folder, backend="native", limits=conversion.limits)


@pytest.mark.parametrize("machine", MACHINES)
def test_auto_takes_the_cpu_and_says_why_and_cuda_is_refused(pretend, source, subject, machine):
    *gpu, reason, words = MACHINES[machine]
    pretend(*gpu)
    verification = gate.verify(subject, Original(source("llama"), None), None, lambda line: None)
    assert verification.kind == "compared"
    assert re.search(f"It ran on the CPU, since .*{words}", verification.reason)
    with pytest.raises(ServiceError, match=words) as refusal:
        open_executor("native", subject.folder, subject.limits, LoadOptions(device="cuda"))
    assert refusal.value.reason == reason


def test_calibration_avoids_a_useless_gpu_and_an_a100_takes_fp8_as_weight_only(pretend, subject, tmp_path):
    folder, log = shutil.copytree(subject.folder, tmp_path / "artifact"), []
    pretend("NVIDIA A100", (8, 0), OLD_DRIVER)
    quantize(
        folder / "checkpoint",
        BuildOptions(quantization="fp8"),
        lambda: measure_ranges(folder, ["a text"], subject.limits, log=log.append),
    )
    assert log[0].startswith("Calibrating on the CPU, since ")
    pretend("NVIDIA A100", (8, 0))
    spec, gpu = dataclasses.replace(subject, folder=folder).spec, torch.device("cuda", 0)
    assert devices.pick_device() == ("cuda", "")
    assert re.search("no FP8 .* A100.* weight-only", devices.unapplied_quantization(spec, gpu)["quantization"])
    pretend("NVIDIA H100", (9, 0))
    assert not devices.unapplied_quantization(spec, gpu)
    nvfp4 = ModelSpec(decoder=spec.decoder.with_weights(Packed(codes="nvfp4", group=16, inputs="static")))
    assert re.search("no NVFP4 .* H100", devices.unapplied_quantization(nvfp4, gpu)["quantization"])


def test_the_runtime_says_why_it_is_on_the_cpu(client, source):
    client.build(source("llama"), "placed", verify=False).wait()
    model, asked = client.load("placed"), client.load("placed", device="cpu")
    client.unload("placed")
    assert (bool(model.device_reason), asked.device_reason) == (model.device == "cpu", "")

import json
import subprocess
import sys
from importlib import metadata

import msgspec
import pytest
from msgspec.structs import replace
from packaging.requirements import Requirement

from builder_service.api.submissions import check_build
from builder_service.compile.obstacles import engine_obstacles, memory_obstacles, unapplied_engine_options
from builder_service.convert import plan_conversion
from builder_service.planning.preview import preview_config
from model_executors.choice import choose_build_backend, choose_load_backend
from service_core.errors import ServiceError
from service_core.hardware.machine import INSTALL_COMMAND, Gpu, Machine, this_machine, visible_gpus
from service_core.hardware.target import target_of
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions
from service_core.store.manifest import Manifest
from tests.trtllm import double
from tests.trtllm.double import double_only

H100 = Gpu(name="H100", capability="sm90", memory_bytes=80 << 30, free_bytes=80 << 30)
READY = Machine(gpus=(H100,), trtllm_version="1.2.1", tensorrt_version="10.14")
BARE = Machine(problem="TensorRT-LLM is not installed", remedy="to add it: pip install ...")


def options(**given):
    return msgspec.convert(given, BuildOptions)


def load_choice(load, target, machine, *, ranks, native_can_serve):
    unread = {"source": None, "limits": None, "weights_digest": "", "files": ()}
    manifest = Manifest(options=options(tp=ranks), target=target, native_can_serve=native_can_serve, **unread)
    return choose_load_backend(manifest, load, machine)


@double_only
@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({}, None),
        ({"gpus": 0}, "no NVIDIA GPU"),
        ({"version": "1.3.0"}, "1.3.0 is installed, but engines need 1.2.x"),
        ({"broken": "libmpi.so.40: cannot open"}, "fails to load: ImportError: libmpi.so.40"),
    ],
)
def test_the_probe(settings, problem):
    with double.installed(**settings):
        machine = this_machine.__wrapped__()
    if problem:
        assert problem in machine.problem
    else:
        assert str(target_of(machine)) == "sm90 (NVIDIA H100 80GB HBM3) with TensorRT-LLM 1.2.1 and TensorRT 10.14.1.48"


@double_only
@pytest.mark.parametrize(
    ("selection", "count"), [("", 0), ("-1", 0), ("1", 1), ("1, 0", 2), ("0,7,1", 1), ("GPU-22", 1)]
)
def test_hidden_gpus_do_not_count(monkeypatch, selection, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
    with double.installed():
        assert len(visible_gpus()) == count


def test_the_install_command_asks_for_what_the_extra_does():
    [extra] = (Requirement(line) for line in metadata.requires("enginehouse") if "trtllm" in line)
    named = Requirement(INSTALL_COMMAND.split("'")[1])
    assert (named.name, named.specifier) == (extra.name, extra.specifier)


@pytest.mark.slow
def test_doctor():
    command = [sys.executable, "-m", "model_executors.doctor", "--json", "--require", "trtllm"]
    with double.installed():
        found = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert found["auto"] == "trtllm"
    assert found["target"]["gpu"] == found["gpus"][0]["capability"]


def test_a_build_takes_trtllm_only_where_it_can_do_everything():
    assert choose_build_backend(options(), [], READY).target == target_of(READY)
    for given, obstacles, machine, reason in [
        ({}, [], BARE, "not installed"),
        ({}, ["no LoRA on T5"], READY, "no LoRA on T5"),
        ({"backend": "native"}, [], READY, "asked for"),
    ]:
        choice = choose_build_backend(options(**given), obstacles, machine)
        assert (choice.backend, choice.target) == ("native", None)
        assert reason in choice.reason
    for given, obstacles, message in [
        ({"backend": "trtllm"}, ["no LoRA"], "no LoRA"),
        ({"engine": {"gpu": "sm89"}}, [], "sm89.*sm90"),
    ]:
        with pytest.raises(ServiceError, match=message):
            choose_build_backend(options(**given), obstacles, READY)


def test_refusals_at_submission():
    with pytest.raises(ServiceError, match="pip install"):
        check_build(options(backend="trtllm"), BARE)
    with pytest.raises(ServiceError, match="pip install"):
        load_choice(LoadOptions(backend="trtllm"), target_of(READY), BARE, ranks=1, native_can_serve=True)
    check_build(options(backend="trtllm", engine={"gpu": "sm90"}), BARE)
    engine = {"paged_kv_cache": False, "remove_input_padding": False, "gpt_attention_plugin": "disable", "gpu": "H100"}
    engine |= {"gemm_plugin": "--lora_dir", "multiple_profiles": True, "opt_num_tokens": 8}
    with pytest.raises(ServiceError) as refusal:
        check_build(options(engine=engine), READY)
    assert all(f"engine.{name}" in refusal.value.message for name in engine)
    assert unapplied_engine_options(options(engine=engine)).keys() == {f"engine.{name}" for name in engine}


@pytest.mark.parametrize(
    ("family", "given", "gpu", "obstacle"),
    [
        ("llama", {"max_lora_rank": 4, "quantization": "fp8", "dtype": "float16"}, "sm89", None),
        ("llama", {"max_lora_rank": 4}, "sm90", "need float16 or bfloat16"),
        ("llama", {"max_lora_rank": 4, "dtype": "float16", "tp": 4}, "sm90", "no LoRA on attn_k, attn_v"),
        ("qwen3", {"max_lora_rank": 4, "dtype": "float16"}, "sm90", "no LoRA on attn_dense"),
        ("qwen3", {"max_lora_rank": 4, "dtype": "float16", "lora_targets": ["attn_qkv"]}, "sm90", None),
        ("phi3", {"max_lora_rank": 4, "dtype": "float16"}, "sm90", "no LoRA on mlp_h_to_4h, mlp_gate"),
        ("bloom", {"max_virtual_tokens": 4}, "sm90", "takes no prompt table"),
        ("t5", {"kv_cache_quantization": "fp8"}, "sm90", "kv_cache_quantization"),
        ("t5", {"max_lora_rank": 4}, "sm90", "max_lora_rank"),
        ("t5", {"max_virtual_tokens": 4}, "sm90", "max_virtual_tokens"),
        ("t5", {"pp": 2, "verify": False}, "sm90", "pipeline"),
        ("opt", {"max_lora_rank": 4}, "sm90", "takes no LoRA"),
        ("nougat", {}, "sm90", "encoder output"),
        ("llama", {"quantization": "fp8"}, "sm80", "sm89"),
        ("llama", {}, "sm75", "sm80"),
        ("llama", {"quantization": "int4"}, "sm100", "no kernels"),
        ("llama", {"tp": 2}, "sm90", "2 ranks"),
    ],
)
def test_obstacles(source, family, given, gpu, obstacle):
    spec = plan_conversion(source(family), options(**given)).spec
    found = engine_obstacles(spec, options(**given), replace(READY, gpus=(replace(H100, capability=gpu),)))
    assert obstacle in "; ".join(found) if obstacle else not found


@pytest.mark.parametrize(
    ("engine", "load", "ranks", "reason"),
    [
        ({"gpu": "sm89"}, {}, 1, "sm89.*sm90"),
        ({"trtllm_version": "1.2.0"}, {}, 1, r"1\.2\.0.*1\.2\.1"),
        ({"tensorrt_version": "10.13"}, {}, 1, r"10\.13.*10\.14"),
        ({}, {}, 2, "this machine has 1"),
        ({}, {"device_ids": (0, 0)}, 2, "different GPUs"),
        ({}, {"device": "cpu"}, 1, "device=cpu"),
        ({}, {"sink_tokens": 4}, 1, "sink_tokens"),
    ],
)
def test_an_engine_that_cannot_load_here_gives_way_or_is_refused(engine, load, ranks, reason):
    def choose(backend, native_can_serve=True):
        given, target = LoadOptions(backend=backend, **load), replace(target_of(READY), **engine)
        return load_choice(given, target, READY, ranks=ranks, native_can_serve=native_can_serve)

    assert choose("auto").backend == "native"
    for arguments in (["trtllm"], ["auto", False]):
        with pytest.raises(ServiceError, match=reason):
            choose(*arguments)


@pytest.mark.parametrize(
    ("given", "needed"), [({}, "128 GiB"), ({"dtype": "float16"}, None), ({"max_input_len": 4096}, None)]
)
def test_scores_that_the_gpu_cannot_hold_are_an_obstacle(source, given, needed):
    asked = options(**{"dtype": "float32"} | given)
    conversion = plan_conversion(source("qwen3", max_position_embeddings=65537), asked)
    found = memory_obstacles(conversion.spec, conversion.limits, asked, READY)
    assert needed in found[0] if needed else not found


def test_a_type_that_needs_remote_code_is_refused_by_its_config(tmp_path):
    (file := tmp_path / "config.json").write_text('{"model_type": "baichuan"}')
    with pytest.raises(ServiceError, match="checkpoint's own code"):
        preview_config(file, options(), upstream_converts=True)
    file.write_text('{"model_type": "phi"}')
    preview_config(file, options(), upstream_converts=True)


def test_the_name_of_the_card_need_not_match():
    engine = replace(target_of(READY), gpu_name="H200")
    assert load_choice(LoadOptions(), engine, READY, ranks=1, native_can_serve=True).backend == "trtllm"

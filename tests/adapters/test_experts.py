"""LoRA on routers, routed experts and latent attention, against PEFT."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from builder_service.convert import plan_conversion
from builder_service.verify.reference_model import load_model
from model_executors.native.adapters import LoraSlots
from model_executors.native.model import load_transformer
from model_executors.native.model.group import ALONE
from model_executors.protocol import TensorFile
from model_formats.adapters.binding import bind
from model_formats.adapters.fit import check_fit
from model_formats.adapters.lora import write_lora
from model_formats.adapters.peft import read_lora
from model_formats.adapters.sources import import_lora
from model_formats.adapters.stored import read_header
from service_core.errors import InvalidArgument
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions
from tests.adapters.peft_files import write_peft
from tests.adapters.peft_models import load_peft, make_lora
from tests.adapters.test_families import weights
from tests.adapters.test_serving import check_in_one_batch
from tests.convert.helpers import edit_json, edit_weights
from tests.model.running import token_lists
from tests.model.test_families import DEVICES
from tests.model.test_newer_layers import ThreadRank
from tests.support.batches import make_batch
from tests.support.marks import quick
from tests.support.newer_models import in_mxfp4
from tests.support.tiny_models import reference_model, tiny_model

FUSES = not transformers.__version__.startswith("4.")
needs_fused = pytest.mark.skipif(not FUSES, reason="this transformers has a module for each expert")
ALL = {"max_lora_rank": 8, "lora_targets": ("all",)}
SEQUENCES = token_lists(21, 9, 14)
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
# Where "all-linear" does not reach the experts. The tiny models' `gate_up_proj` is square, but for gpt-oss and Granite.
SETTINGS = {
    "mixtral": {},
    "qwen2-moe": {"use_rslora": True, "target_parameters": EXPERTS},
    "deepseek-v3": {},
    "deepseek-v2": {"r": 3},
    "glm4-moe-lite": {},
    "qwen3-next": {},
    "qwen3.5-moe": {"target_parameters": [*EXPERTS, "gate.weight"], "alpha_pattern": {"experts.down_proj": 3}},
    "gpt-oss": {"target_parameters": [*EXPERTS, "router.weight"], "rank_pattern": {"experts.gate_up_proj": 1}},
    "gemma4": {"target_parameters": EXPERTS},
    "granitemoe": {"target_parameters": [*EXPERTS, "router.weight"]},
    "nemotron-h": {"target_modules": [], "target_parameters": ["experts.up_proj", "experts.down_proj", "gate.weight"]},
}

if not FUSES:
    SETTINGS["granitemoe"] = {"target_parameters": ["input_linear.weight", "output_linear.weight"]}


def served_logits(base, adapter, folder, ranks=1, device="cpu", **options):
    """In one batch: the first and last of `SEQUENCES` with the adapter, and the middle one without."""
    conversion = plan_conversion(base, BuildOptions(**{"dtype": "float32"} | ALL | options))
    conversion.write(folder)
    write_lora(folder / "stored", import_lora(adapter, conversion.spec))
    bind(folder / "stored", folder / "checkpoint", folder / "bound")

    @torch.inference_mode()
    def run(group):
        model = load_transformer(folder / "checkpoint", torch.device(device), max_positions=64, group=group)
        slots = LoraSlots(
            conversion.spec, conversion.limits, LoadOptions(lora_slots=2), model.device, model.dtype, group
        )
        slots.sites |= slots.overwrite(1, TensorFile("adapter", str(folder / "bound"))).result()
        slots.close()
        cache, lengths = model.reserved_cache(3, 32), list(map(len, SEQUENCES))
        token_slots = np.repeat(np.int32([1, -1, 1]), lengths)
        slots.plan(token_slots, words := np.empty(slots.plan_size(sum(lengths)), np.int32))
        lora = slots.deltas(torch.from_numpy(words).to(device), sum(lengths))
        runs = [(row, 0, length) for row, length in enumerate(lengths, 1)]
        hidden = model.decode(make_batch(cache, runs=runs, ids=SEQUENCES, lora=lora), cache)
        return model.logits(hidden).cpu().split(lengths) if group.leads else None

    parts, barrier = [None] * ranks, threading.Barrier(ranks, timeout=30)
    with ThreadPoolExecutor(ranks) as pool:
        first, *_ = pool.map(run, [ThreadRank(r, parts, barrier) for r in range(ranks)] if ranks > 1 else [ALONE])
    return first


@torch.no_grad()
def assert_equal(logits, adapted, plain):
    for ours, ids, model in zip(logits, SEQUENCES, (adapted, plain, adapted), strict=True):
        torch.testing.assert_close(ours, model(torch.tensor([ids])).logits[0], atol=1e-4, rtol=1e-4)


def assert_merges(base, adapter, model, folder):
    """Both the converter and the reference that verifies it. This uses up `model`."""
    expected = model.merge_and_unload()
    ours = load_model(base, adapter, torch.float32, False).state_dict()
    torch.testing.assert_close(ours, expected.state_dict())
    expected.save_pretrained(folder)
    merged = plan_conversion(base, BuildOptions(merge_lora=str(adapter)))
    torch.testing.assert_close(weights(merged), weights(plan_conversion(folder, BuildOptions(tokenizer=str(base)))))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", quick(SETTINGS, "deepseek-v3", "gpt-oss"))
def test_all_of_a_layer_is_served_split_and_merged_as_in_peft(family, device, source, tmp_path):
    base, adapter = source(family), tmp_path / "adapter"
    model, plain = make_lora(base, adapter, **SETTINGS[family]), reference_model(base)
    assert any(
        re.search(r"\.experts\.|_moe\.input_linear", name) for name in load_file(adapter / "adapter_model.safetensors")
    )
    for ranks in (1, 2) if device == "cpu" else (1,):
        assert_equal(served_logits(base, adapter, tmp_path / str(ranks), ranks, device), model, plain)
    assert_merges(base, adapter, model, tmp_path / "merged")


@pytest.mark.slow
def test_experts_that_work_on_a_latent(source, tmp_path):
    base, adapter = source("nemotron-h", moe_latent_size=40), tmp_path / "adapter"
    model = make_lora(base, adapter, **SETTINGS["nemotron-h"] | {"target_modules": r".*fc\d_latent_proj"})
    assert_equal(served_logits(base, adapter, tmp_path / "artifact", ranks=2), model, reference_model(base))
    assert_merges(base, adapter, model, tmp_path / "merged")


def separate_experts(base, folder, pattern=r"experts\.", **config):
    """As PEFT saves it under transformers 4."""
    torch.manual_seed(0)
    tensors, targets = {}, set()
    for name, weight in load_file(base / "model.safetensors").items():
        if re.search(pattern, name):
            path = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{path}.lora_A.weight"] = torch.randn(3, weight.shape[1]) / 10
            tensors[f"{path}.lora_B.weight"] = torch.randn(len(weight), 3) / 10
            tensors |= {f"{path}.lora_magnitude_vector": weight.norm(dim=1)} if config.get("use_dora") else {}
            targets.add(path.rpartition(".")[2])
    return write_peft(folder, tensors, r=3, target_modules=sorted(targets), task_type="CAUSAL_LM", **config)


@pytest.mark.parametrize("family", quick(["mixtral", "qwen3-moe"], "mixtral"))
def test_an_adapter_may_name_each_expert(family, source, tmp_path):
    base = source(family)
    adapter = separate_experts(base, tmp_path / "adapter", r"experts\.|\.gate\.")
    model = load_peft(base, adapter)
    assert_equal(served_logits(base, adapter, tmp_path / "artifact"), model, reference_model(base))
    assert_merges(base, adapter, model, tmp_path / "merged")


@needs_fused
def test_some_experts_alone_may_change_in_files_of_either_layout(source, tmp_path):
    base, fused = source("qwen3-moe"), tiny_model("qwen3-moe", tmp_path / "fused")
    plain, adapted = reference_model(base), reference_model(base)
    edit_weights(fused, lambda tensors: (tensors.clear(), tensors.update(plain.state_dict())))
    adapter = separate_experts(base, tmp_path / "adapter", r"layers\.1\.mlp\.experts\.[02]\.up_proj")
    tensors = load_file(adapter / "adapter_model.safetensors")
    for expert in (0, 2):
        a, b = (tensors[f"base_model.model.model.layers.1.mlp.experts.{expert}.up_proj.lora_{x}.weight"] for x in "AB")
        adapted.model.layers[1].mlp.experts.gate_up_proj.data[expert, 32:] += b @ a * 2 / 3
    assert_equal(served_logits(base, adapter, tmp_path / "artifact"), adapted, plain)
    torch.testing.assert_close(load_model(fused, adapter, torch.float32, False).state_dict(), adapted.state_dict())
    apart, together = (weights(plan_conversion(one, BuildOptions(merge_lora=str(adapter)))) for one in (base, fused))
    torch.testing.assert_close(together, apart)


@needs_fused
@pytest.mark.parametrize("parameters", [EXPERTS, EXPERTS[:1]], ids=["by-shape", "by-release"])
def test_an_adapter_from_before_peft_swapped_its_axes(parameters, source, tmp_path):
    """PEFT 0.18 does with any experts what later releases do with those that call themselves transposed."""
    base, adapter = source("qwen3-moe"), tmp_path / "adapter"
    model = reference_model(base)
    for layer in model.model.layers:
        layer.mlp.experts.is_transposed = True
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=parameters, init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.save_pretrained(adapter)
    edit_json(adapter / "adapter_config.json", peft_version="0.18.1")
    merged = load_model(base, adapter, torch.float32, False)
    torch.testing.assert_close(merged.state_dict(), model.merge_and_unload().state_dict())
    assert_equal(served_logits(base, adapter, tmp_path / "artifact"), merged, reference_model(base))

    edit_json(adapter / "adapter_config.json", "peft_version")
    if len(parameters) == 1:
        with pytest.raises(InvalidArgument, match="Set peft_version"):
            import_lora(adapter, plan_conversion(base, BuildOptions()).spec)


def unsloths_record(gate_up_proj, down_proj):
    parameters = {"gate_up_proj": {"lora_B_layout": gate_up_proj}, "down_proj": {"lora_B_layout": down_proj}}
    return {"unsloth_fused_expert_lora": {"lora_A_layout": "grouped_by_expert", "parameters": parameters}}


@pytest.mark.parametrize(
    "keys, grouped",
    [
        ({"lora_B_layout": "rank_major"}, ()),
        ({"lora_B_layout": "grouped_by_expert"}, ("experts", "experts.base_layer")),
        (unsloths_record("rank_major", "grouped_by_expert"), ("experts",)),
        ({"auto_mapping": unsloths_record("grouped_by_expert", "rank_major")}, ("experts.base_layer",)),
        ({}, None),
        (unsloths_record("mixed", "rank_major"), None),
    ],
)
def test_unsloths_order_of_lora_b_is_followed_or_asked_for(keys, grouped, tmp_path):
    tensors, theirs = {}, {}
    for module, inputs in (("experts", 32), ("experts.base_layer", 64)):
        a, b = (f"model.layers.0.mlp.{module}.lora_{part}.weight" for part in "AB")
        by_rank = torch.randn(64, 2, 4)
        tensors |= {a: torch.randn(8, inputs), b: by_rank.flatten(1)}
        theirs |= {b: by_rank.mT.flatten(1)} if module in (grouped or ()) else {}
    config = {"r": 2, "target_parameters": EXPERTS}
    expected = read_lora(write_peft(tmp_path / "peft", tensors, **config)).stacks
    config |= {"auto_mapping": {"unsloth_fixed": True}} | keys
    adapter = write_peft(tmp_path / "unsloth", tensors | theirs, **config)
    if grouped is None:
        with pytest.raises(InvalidArgument, match="lora_B_layout"):
            read_lora(adapter)
    else:
        found = read_lora(adapter).stacks
        assert len(found) == 2 and all(found[name].b.equal(module.b) for name, module in expected.items())


@pytest.mark.slow
def test_gpt_oss_experts_as_unsloth_lists_them(source, tmp_path):
    """For 4 bits it makes a linear module of each expert's slice of a tensor."""
    base, tensors = source("gpt-oss"), {}
    plain, adapted = reference_model(base), reference_model(base)
    torch.manual_seed(0)
    for name, expert in product(("gate_up_proj", "down_proj"), (0, 2)):
        weight = getattr(adapted.model.layers[1].mlp.experts, name).data[expert]
        a, b = torch.randn(2, weight.shape[0]) / 10, torch.randn(weight.shape[1], 2) / 10
        weight += (b @ a).T
        path = f"base_model.model.model.layers.1.mlp.experts.{name}s.{expert}"
        tensors |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
    adapter = write_peft(tmp_path / "adapter", tensors, r=2, lora_alpha=2, target_modules=r".*_projs\.\d+")
    assert_equal(served_logits(base, adapter, tmp_path / "artifact"), adapted, plain)
    torch.testing.assert_close(load_model(base, adapter, torch.float32, False).state_dict(), adapted.state_dict())
    adapted.save_pretrained(tmp_path / "merged")
    expected = plan_conversion(tmp_path / "merged", BuildOptions(tokenizer=str(base)))
    torch.testing.assert_close(weights(plan_conversion(base, BuildOptions(merge_lora=str(adapter)))), weights(expected))


@needs_fused
def test_mxfp4_experts_take_a_served_adapter_and_no_merged_one(tmp_path):
    base, adapter = tiny_model("gpt-oss", tmp_path / "base"), tmp_path / "adapter"
    make_lora(base, adapter, target_modules=[], target_parameters=EXPERTS)
    plain, adapted = (load_model(in_mxfp4(base) if first else base, None, torch.float32, False) for first in (1, 0))
    adapted = peft.PeftModel.from_pretrained(adapted, adapter)
    assert_equal(served_logits(base, adapter, tmp_path / "artifact", ranks=2), adapted, plain)
    with pytest.raises(InvalidArgument, match="is in MXFP4"):
        plan_conversion(base, BuildOptions(merge_lora=str(adapter)))


def test_dora_on_latent_attention(source, tmp_path):
    base, targets = source("deepseek-v3"), ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"]
    model = make_lora(base, tmp_path / "adapter", target_modules=targets, use_dora=True)
    logits = served_logits(base, tmp_path / "adapter", tmp_path / "artifact", ranks=2, lora_targets=())
    assert_equal(logits, model, reference_model(base))


def test_what_cannot_be_served_is_refused_by_name(source, tmp_path):
    def put(family, adapter, **options):
        conversion = plan_conversion(source(family), BuildOptions(**ALL | options))
        write_lora(tmp_path / "stored", import_lora(adapter, conversion.spec))
        check_fit(read_header(tmp_path / "stored"), conversion.spec, conversion.limits)

    def parameter(rows, *targets, path="model.layers.0.mlp.experts"):
        tensors = {f"{path}.lora_A.weight": torch.ones(rows, 32), f"{path}.lora_B.weight": torch.ones(64, rows)}
        return write_peft(tmp_path / "parameter", tensors, r=2, target_parameters=targets)

    put("qwen3-moe", parameter(8, "down_proj"))
    with pytest.raises(InvalidArgument, match=r'moe_4h_to_h.*lora_targets=\["all"\]'):
        put("qwen3-moe", parameter(8, "down_proj"), lora_targets=())
    for rows, targets, family, problem in [
        (6, ["down_proj"], "qwen3-moe", "has 3 experts, and the model has 4"),
        (7, ["down_proj"], "qwen3-moe", "should have rank 2"),
        (8, ["down_proj"], "mixtral", r"shape \[64, 32\] where the model's is \[64, 96\]"),
        (8, ["down_proj"], "llama", "the model has 0"),
        (8, EXPERTS, "qwen3-moe", "selects .*gate_up_proj.* but the file adapts"),
        (8, ["down_proj_bias"], "qwen3-moe", "target_parameters names down_proj_bias"),
        (8, [], "qwen3-moe", "r is 2"),
    ]:
        with pytest.raises(InvalidArgument, match=problem):
            put(family, parameter(rows, *targets))
    with pytest.raises(InvalidArgument, match=r"(?s)experts.*magnitude.*merge_lora"):
        put("qwen3-moe", separate_experts(source("qwen3-moe"), tmp_path / "dora", use_dora=True))
    with pytest.raises(InvalidArgument, match="DoRA on kv_b_proj"):
        put("deepseek-v3", separate_experts(source("deepseek-v3"), tmp_path / "latent", "kv_b_proj", use_dora=True))


@pytest.mark.slow
def test_through_the_services_on_two_ranks(client, serve, tmp_path):
    served = serve("deepseek-v3", load={"ranks": 2, "device": "cpu", "max_num_tokens": 32}, **ALL)
    cases = [({}, reference_model(served.folder))]
    for seed, settings in enumerate([{}, {"target_modules": ["kv_b_proj"], "r": 7}]):
        cases.append(({"lora": f"lora-{seed}"}, make_lora(served.folder, tmp_path / str(seed), seed, **settings)))
        adapter = client.put_lora(served.name, f"lora-{seed}", tmp_path / str(seed))
    assert (adapter.rank, list(adapter.targets)) == (7, ["attn_kv_b"])
    check_in_one_batch(client, served.name, cases * 2)
    merged = client.build(served.folder, "merged-experts", dtype="float32", merge_lora=tmp_path / "0").wait()
    assert merged.verification.kind == "compared"

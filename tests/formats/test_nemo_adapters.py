"""NeMo's adapters in the layouts that have no sample. The sample itself is checked against NeMo's logits."""

import json
import shutil

import numpy as np
import pytest
import torch

from model_formats.adapters.modules import lora_targets
from model_formats.adapters.nemo import read_tables
from model_formats.adapters.nemo_lora import read_lora
from model_formats.adapters.peft_edits import merged_weight
from service_core.errors import ServiceError
from tests.formats import nemo_writer as nemo
from tests.formats.nemo_writer import SAMPLES, converted
from tests.formats.test_nemo_refusals import count_refusals

LORA = "llama/lora_all.nemo"
TABLE = torch.arange(1.0, 13).reshape(3, 4)


@pytest.fixture(scope="module")
def spec():
    return converted(SAMPLES / "llama" / "zarr.nemo")[0].spec


def deltas(path, spec):
    return {str(key): module.b @ module.a for key, module in read_lora(path, spec).items()}


def take_state(folder):
    state = torch.load(folder / "model_weights.ckpt", weights_only=True)
    (folder / "model_weights.ckpt").unlink()
    return {key.removeprefix("model."): tensor for key, tensor in state.items()}


def test_canonical_lora(spec, tmp_path):
    state = take_state(nemo.unpacked_sample(LORA, tmp_path))
    for key in [
        key for key in state if key.endswith(("kqv_adapter.linear_out.weight", "hto4h_adapter.linear_out.weight"))
    ]:
        stem = key.removesuffix(".linear_out.weight")
        a, b = state.pop(f"{stem}.linear_in.weight"), state.pop(key)
        if "kqv" in key:
            heads = b.unflatten(0, (2, 6, 8))
            parts = {"q": heads[:, :4].flatten(0, 2), "k": heads[:, 4].flatten(0, 1), "v": heads[:, 5].flatten(0, 1)}
        else:
            parts = dict(zip(("gate", "up"), b.chunk(2), strict=True))
        for name, part in parts.items():
            module = f"{stem.replace('lora_', 'lora_unfused_')}.{name}_adapter"
            state |= {f"{module}.linear_in.weight": a, f"{module}.linear_out.weight": part}
    nemo.write_ranks(tmp_path, {"": state})
    torch.testing.assert_close(deltas(tmp_path, spec), deltas(SAMPLES / LORA, spec))


def test_lora_in_rank_folders(spec, tmp_path):
    states = {}
    for key, tensor in take_state(nemo.unpacked_sample(LORA, tmp_path)).items():
        for rank in range(2):
            if "hto4h_adapter.linear_out" in key:
                part = torch.cat([half.chunk(2)[rank] for half in tensor.chunk(2)])
            else:
                part = tensor.chunk(2, int("linear_in" in key and ("dense" in key or "4htoh" in key)))[rank]
            folder = f"tp_rank_0{rank}_pp_rank_00{key.split('.')[2]}"
            states.setdefault(folder, {})[key.replace("layers.1", "layers.0")] = part
    nemo.write_ranks(tmp_path, states)
    torch.testing.assert_close(deltas(tmp_path, spec), deltas(SAMPLES / LORA, spec))


def test_a_pipeline_stage_whose_last_layers_have_no_adapter(spec, tmp_path):
    first = {
        key: tensor for key, tensor in take_state(nemo.unpacked_sample(LORA, tmp_path)).items() if "layers.0" in key
    }
    nemo.write_ranks(tmp_path, {"tp_rank_00_pp_rank_000": first, "tp_rank_00_pp_rank_001": first})
    nemo.write_config(tmp_path, {"num_layers": 6})
    assert {key.layer for key in read_lora(tmp_path, spec)} == {0, 3}


def nemo2_lora(tmp_path, transform):
    state = take_state(nemo.unpacked_sample(LORA, tmp_path / "old"))
    for old, new in {"kqv": "qkv", "dense_attention": "proj", "hto4h": "fc1", "4htoh": "fc2"}.items():
        state = {
            key.replace(f"adapter_layer.lora_{old}_adapter", f"linear_{new}.adapter"): t for key, t in state.items()
        }
    folder = nemo.nemo2_sample(tmp_path / "new", {"model_transform": transform})
    shutil.rmtree(folder / "weights")
    nemo.write_torch_dist(folder / "weights", {f"module.{key}": t for key, t in nemo.stacked(state).items()})
    return folder


def test_nemo2_lora(spec, tmp_path):
    folder = nemo2_lora(tmp_path, {"_target_": "nemo.collections.llm.peft.lora.LoRA", "alpha": 16, "dim": 8})
    torch.testing.assert_close(deltas(folder, spec), deltas(SAMPLES / LORA, spec))


def nemo2_adapter(folder, method, state, ranks, halved):
    """`state` has each rank's rows end to end. `halved`: as saved from NeMo 2.3 on."""
    transform = {"_target_": f"nemo.collections.llm.peft.{method}", "alpha": 6, "dim": 2}
    nemo.nemo2_sample(folder, {"model_transform": transform}, tensor_model_parallel_size=ranks)
    shutil.rmtree(folder / "weights")
    (folder / "weights").mkdir()
    (folder / "weights" / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    for key, tensor in state.items():
        chunks = list(tensor.chunk(ranks))
        if halved and "fc1" in key and "linear_out" in key:
            chunks = [chunk.chunk(2)[half] for half in range(2) for chunk in chunks]
        array = folder / "weights" / f"module.decoder.layers.0.{key}"
        array.mkdir()
        header = {"shape": tensor.shape, "chunks": chunks[0].shape, "dtype": "<f4", "order": "C", "compressor": None}
        (array / ".zarray").write_text(json.dumps(header))
        for index, chunk in enumerate(chunks):
            (array / (str(index) + ".0" * (tensor.ndim - 1))).write_bytes(chunk.numpy().tobytes())
    return folder


@pytest.mark.parametrize(("ranks", "halved"), [(1, True), (2, True), (2, False)])
@pytest.mark.parametrize("method", ["LoRA", "CanonicalLoRA", "DoRA"])
def test_nemo2_adapters_compute_what_each_rank_did(method, ranks, halved, tmp_path):
    plan, weights = converted(SAMPLES / "llama" / "zarr.nemo")
    torch.manual_seed(0)
    x, state, outputs = torch.randn(64), {}, {}
    blocks = {"self_attention.linear_qkv": ("attention", "q k v"), "mlp.linear_fc1": ("mlp", "gate up")}
    for module, (block, parts) in blocks.items():
        bases = {part: weights[f"layers.0.{block}.{part}_proj.weight"] for part in parts.split()}
        # Attention interleaves by its two groups, and the MLP by rank.
        runs = 2 if block == "attention" else ranks
        fused = torch.cat([base.chunk(runs)[run] for run in range(runs) for base in bases.values()])
        adapters = (
            {f".adapter_{p}": len(w) for p, w in bases.items()} if method == "CanonicalLoRA" else {"": len(fused)}
        )
        deltas = []
        for name, rows in adapters.items():
            a, b = torch.randn(2, 64), torch.randn(rows, 2) / 10
            state |= {f"{module}.adapter{name}.linear_in.weight": a, f"{module}.adapter{name}.linear_out.weight": b}
            deltas.append(3 * b @ a)
        fused = fused + torch.cat([delta.chunk(ranks)[rank] for rank in range(ranks) for delta in deltas])
        output = fused @ x
        if method == "DoRA":
            magnitude = state[f"{module}.adapter.weight_magnitude"] = torch.rand(len(fused)) + 0.5
            output *= magnitude / fused.norm(dim=1)
        pieces = output.view(runs, -1).split([len(base) // runs for base in bases.values()], dim=1)
        outputs |= {f"layers.0.{block}.{part}_proj": piece.flatten() for part, piece in zip(bases, pieces, strict=True)}
    lora = read_lora(nemo2_adapter(tmp_path / "adapter", method, state, ranks, halved), plan.spec)
    names = {key: lora_targets(plan.spec)[key].tensor for key in lora}
    found = {name: merged_weight(name, lora[key], weights[f"{name}.weight"]) @ x for key, name in names.items()}
    torch.testing.assert_close(found, outputs, atol=1e-4, rtol=1e-4)
    assert {len(module.a) for key, module in lora.items() if ranks == 2 or "mlp" in key.module} == {2}


def test_a_canonical_adapter_needs_all_its_parts(spec, tmp_path):
    stem = "self_attention.linear_qkv.adapter.adapter_q"
    state = {f"{stem}.linear_in.weight": torch.ones(2, 64), f"{stem}.linear_out.weight": torch.ones(64, 2)}
    with pytest.raises(ServiceError, match="one adapter for each of q, k, v"):
        read_lora(nemo2_adapter(tmp_path / "adapter", "CanonicalLoRA", state, 1, False), spec)


@pytest.mark.parametrize("transform", [None, {"_target_": "nemo.DoRA", "alpha": 16}, {"_target_": "nemo.LoRA"}])
def test_nemo2_lora_of_unknown_kind_or_scale(transform, spec, tmp_path):
    with pytest.raises(ServiceError, match="model_transform"):
        read_lora(nemo2_lora(tmp_path, transform), spec)


def test_no_alpha_means_a_scale_of_one(spec, tmp_path):
    folder = nemo.unpacked_sample(LORA, tmp_path, peft={"lora_tuning": {"adapter_dim": 8}})
    torch.testing.assert_close(
        {key: 2 * delta for key, delta in deltas(folder, spec).items()}, deltas(SAMPLES / LORA, spec)
    )


def test_lora_with_other_arithmetic_is_refused(spec, tmp_path):
    state = take_state(nemo.unpacked_sample(LORA, tmp_path, peft={"lora_tuning": {"weight_tying": True}}))
    state["decoder.layers.0.mlp.adapter_layer.lora_moe_hto4h_adapter.expert_adapters.0.linear_in.weight"] = TABLE
    del state["decoder.layers.1.mlp.adapter_layer.lora_4htoh_adapter.linear_in.weight"]
    nemo.write_ranks(tmp_path, {"": state})
    with pytest.raises(ServiceError, match=r"(?s)weight_tying.*lora_moe_hto4h_adapter.*mlp_4h_to_h in layer 1"):
        read_lora(tmp_path, spec)


def test_the_wrong_kind_or_base_is_refused(spec):
    for name in ("ptuning.nemo", "zarr.nemo"):
        with pytest.raises(ServiceError, match="no LoRA tensors"):
            read_lora(SAMPLES / "llama" / name, spec)
    with pytest.raises(ServiceError, match="no p-tuning table"):
        read_tables(SAMPLES / LORA)
    with pytest.raises(ServiceError, match="another base model"):
        read_lora(SAMPLES / LORA, converted(SAMPLES / "mixtral" / "torch_dist.nemo")[0].spec)


def rows_of(task):
    return f"prompt_table.{task}.prompt_embeddings.weight"


@pytest.mark.parametrize("folder", ["", "mp_rank_00"])
@pytest.mark.parametrize(
    ("state", "tasks"),
    [
        ({"model.embedding.adapter_layer.ptuning_adapter.inference_table": TABLE}, ["taskname"]),
        (
            {f"model.language_model.adapter_layer.ptuning_adapter.inference_table.{rows_of('taskname')}": TABLE},
            ["taskname"],
        ),
        ({"prompt_table": {rows_of("squad"): TABLE, rows_of("intent"): TABLE}}, ["squad", "intent"]),
        ({f"inference_table.{rows_of('squad')}": TABLE, "first.weight": -TABLE}, ["squad"]),
    ],
)
def test_prompt_tables(state, tasks, folder, tmp_path):
    (tmp_path / folder).mkdir(exist_ok=True)
    torch.save(state, tmp_path / folder / "model_weights.ckpt")
    tables = read_tables(tmp_path)
    assert list(tables) == tasks
    assert all(np.array_equal(table.rows, TABLE) and not table.positioned for table in tables.values())


def test_a_table_that_was_never_filled(tmp_path):
    nemo.write_ranks(tmp_path, {"": {"embedding.adapter_layer.ptuning_adapter.inference_table": 0 * TABLE}})
    with pytest.raises(ServiceError, match="only zeros"):
        read_tables(tmp_path)


def test_damaged_adapters(spec, tmp_path):
    file = nemo.unpacked_sample(LORA, tmp_path) / "model_weights.ckpt"
    assert count_refusals(file, lambda: read_lora(tmp_path, spec), 40, within=4000) > 10

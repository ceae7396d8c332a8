import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from model_formats.adapters.files import wanted_adapter_files
from model_formats.adapters.lora import read_lora, write_lora
from model_formats.adapters.modules import ModuleKey, resolve_targets
from model_formats.adapters.sources import import_lora, import_table
from model_formats.adapters.stored import Label, read_header
from service_core.errors import InvalidArgument, ServiceError
from tests.adapters.peft_files import QUERY, write_peft
from tests.adapters.test_slots import HIDDEN, SPEC

A, B = torch.ones(2, HIDDEN), torch.ones(HIDDEN, 2)
PAIR = {f"{QUERY}.lora_A.weight": A, f"{QUERY}.lora_B.weight": B}
KEY = ModuleKey("decoder", 0, "attn_q")


@pytest.mark.parametrize(
    "config, scale",
    [
        ({"lora_alpha": 6}, 3),
        ({"lora_alpha": 6, "use_rslora": True}, 6 / 2**0.5),
        ({"alpha_pattern": {"proj": 99, r"0\.self_attn\.._proj": 5, "q_proj": 7}}, 2.5),
    ],
)
def test_the_scale_is_folded_in(tmp_path, config, scale):
    torch.testing.assert_close(import_lora(write_peft(tmp_path, PAIR, **config), SPEC)[KEY].b, B * scale)


@pytest.mark.parametrize(
    "tensors, config, message",
    [
        ({}, {"r": 0}, "at least 1"),
        ({}, {"lora_alpha": "16"}, "lora_alpha is '16'"),
        ({}, {"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "changed the base weights"),
        ({}, {"init_lora_weights": "lora-ga"}, "'lora-ga' changed the base weights"),
        ({}, {"init_lora_weights": "milora"}, "'milora' is unknown"),
        ({}, {"lora_alpha": 0}, "lora_alpha is 0"),
        ({}, {"layer_replication": [[0, 1]], "use_qalora": True}, "(?s)layer_replication.*use_qalora"),
        ({}, {"peft_type": "IA3"}, "'IA3' is not supported"),
        ({}, {"peft_type": "P_TUNING"}, "Put it as a prompt table"),
        ({}, {"use_dora": True}, "lora_magnitude_vector is missing"),
        ({f"{QUERY}.lora_magnitude_vector": B[:, 0]}, {}, "does not call for .*lora_magnitude_vector"),
        ({f"{QUERY}.lora_B.weight": B[:, :1]}, {}, "do not agree"),
        ({f"{QUERY}.lora_A.weight": A[:0], f"{QUERY}.lora_B.weight": B[:, :0]}, {}, "rank 0"),
        ({f"{QUERY}.lora_A.weight": A.int()}, {}, "not floating-point"),
        ({f"{QUERY}.lora_B.bias": B[:, 0]}, {"lora_bias": True}, r"lora_B\.bias.*merge_lora"),
        ({"base_model.model.lm_head.weight": A}, {}, r"lm_head\.weight.*merge_lora"),
        ({"lm_head.lora_A.weight": A, "lm_head.lora_B.weight": B}, {}, r"lm_head\.lora_A.*merge_lora"),
        ({"model.layers.1.mlp.up_proj.lora_B.weight": B}, {}, r"up_proj\.lora_A is missing"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, tensors, config, message):
    with pytest.raises(ServiceError, match=message):
        import_lora(write_peft(tmp_path, PAIR | tensors, **config), SPEC)


def test_weights_without_their_config_are_refused(tmp_path):
    with pytest.raises(ServiceError, match=r"adapter_config\.json is missing"):
        import_lora(write_peft(tmp_path, PAIR) / "adapter_model.safetensors", SPEC)


def test_a_config_with_a_byte_order_mark_and_crlf_is_read(tmp_path):
    config = write_peft(tmp_path, PAIR) / "adapter_config.json"
    config.write_text(json.dumps({"lora_alpha": 4}, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert import_lora(tmp_path, SPEC)[KEY].b.equal(2 * B)


@pytest.mark.parametrize("alpha, dtype", [(4, "BF16"), (0.7, "F32")])
def test_storing_loses_nothing(tmp_path, alpha, dtype):
    torch.manual_seed(0)
    tensors = {name: torch.randn(tensor.shape).bfloat16() for name, tensor in PAIR.items()}
    lora = import_lora(write_peft(tmp_path, tensors, lora_alpha=alpha), SPEC)
    write_lora(tmp_path / "stored", lora)
    assert read_header(tmp_path / "stored").dtype == dtype
    assert read_lora(tmp_path / "stored")[KEY].b.float().equal(lora[KEY].b)


@pytest.mark.parametrize(
    "tensors",
    [{"down": A}, {"down": A, "up": B}, {"down": A, "up": A, "gain": A[0]}, {"x.down": A}],
    ids=["half", "ranks-differ", "bound", "misnamed"],
)
def test_a_file_with_our_label_is_checked_too(tmp_path, tensors):
    named = {f"{KEY}.{part}": tensor.clone() for part, tensor in tensors.items()}
    save_file(named, tmp_path / "stored", Label(format_version=1, kind="lora", peak=1).metadata())
    with pytest.raises(InvalidArgument):
        import_lora(tmp_path / "stored", SPEC)


def test_a_newer_format_is_refused_naming_both_versions(tmp_path):
    save_file({"rows": A}, tmp_path / "stored", Label(format_version=7, kind="prompt_table", peak=1).metadata())
    with pytest.raises(ServiceError, match=r"version 7.*up to 1"):
        read_header(tmp_path / "stored")


def test_tasks_of_an_array_lose_their_padding(tmp_path):
    tasks = np.ones((2, 5, HIDDEN), np.float16)
    tasks[1, [1, 3, 4]] = 0
    np.save(tmp_path / "tasks.npy", tasks)
    assert import_table(tmp_path, "0").rows.shape == (5, HIDDEN)
    assert import_table(tmp_path, "1").rows[:, 0].tolist() == [1, 0, 1]
    for task, message in [("", "Choose with task"), ("2", "no task '2'")]:
        with pytest.raises(ServiceError, match=message):
            import_table(tmp_path, task)


def test_the_tensors_of_a_file_are_its_tasks(tmp_path):
    save_file({"billing": A.bfloat16(), "support": B}, tmp_path / "tables.safetensors")
    assert import_table(tmp_path / "tables.safetensors", "billing").rows.tolist() == A.tolist()


@pytest.mark.parametrize("damage", ["objects", "pickle", "truncated", "empty"])
def test_an_array_file_must_hold_only_numbers(tmp_path, damage):
    path = tmp_path / "table.npy"
    np.save(path, np.array([{}]) if damage == "objects" else A.numpy())
    data = path.read_bytes()
    path.write_bytes({"pickle": pickle.dumps(A.numpy()), "truncated": data[:-9], "empty": b""}.get(damage, data))
    with pytest.raises(ServiceError, match=r"not a whole \.npy array"):
        import_table(path)


def test_a_model_is_not_taken_for_tables(tmp_path):
    save_file({"lm_head.weight": A}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InvalidArgument, match="no prompt table"):
        import_table(tmp_path)


def test_only_an_adapters_own_files_are_fetched():
    names = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "optimizer.pt"]
    assert wanted_adapter_files([*names, "checkpoint-5/adapter_config.json"]) == names[:2]


def test_targets_are_resolved_against_the_model():
    assert resolve_targets(SPEC, ["mlp_4h_to_h", "attn_qkv"]) == ("attn_q", "attn_k", "attn_v", "mlp_4h_to_h")
    with pytest.raises(ServiceError, match="no module 'mlp_gate'"):
        resolve_targets(SPEC, ["mlp_gate"])

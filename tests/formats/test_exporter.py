"""NeMo's exporter class and command, as the scripts that were written for them use them."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece
import torch
import yaml

import enginehouse
from enginehouse import Error
from enginehouse.nemo import TensorRTLLM
from enginehouse.nemo.options import build_options
from tests.formats import nemo_writer as nemo
from tests.formats.nemo_writer import SAMPLES, converted
from tests.formats.test_samples import TOLERANCE, expected

pytestmark = pytest.mark.slow

LLAMA = SAMPLES / "llama"
BASE, LORA, TUNED = (expected(f"llama/{name}expected.json") for name in ("", "lora_all.", "ptuning."))
PROMPTS = [case["prompt"] for case in BASE]


def texts(cases):
    return [[case["greedy_text"]] for case in cases]


@pytest.fixture(scope="module")
def exporter(tmp_path_factory):
    exporter = TensorRTLLM(
        model_dir=str(tmp_path_factory.mktemp("export")), lora_ckpt_list=[str(LLAMA / "lora_all.nemo")]
    )
    exporter.export(
        nemo_checkpoint_path=str(LLAMA / "torch_dist.nemo"),
        model_type="llama",
        tensor_parallelism_size=1,
        dtype="float32",
        max_prompt_embedding_table_size=16,
        use_lora_plugin="bfloat16",
    )
    exporter.add_prompt_table(task_name="My Task", prompt_embeddings_checkpoint_path=str(LLAMA / "ptuning.nemo"))
    yield exporter
    exporter.unload_engine()


def test_a_script_written_for_nemo(exporter):
    assert exporter.forward(PROMPTS) == texts(BASE)
    assert exporter.forward(PROMPTS, max_output_len=32, task_ids=["My Task"]) == texts(TUNED)
    assert exporter.forward(PROMPTS, lora_uids=["0", "-1", "0"]) == texts([LORA[0], BASE[1], LORA[2]])
    assert exporter.get_hidden_size == 64


def test_other_clients_find_its_adapters_by_nemos_names(exporter):
    exporter.add_prompt_table("billing", str(LLAMA / "ptuning.nemo"))
    for name, cases in (({"lora": "0"}, LORA), ({"prompt_table": "billing"}, TUNED)):
        result = exporter._repository.client.generate("model", PROMPTS[0], max_tokens=64, temperature=0, **name)
        assert result.text == cases[0]["greedy_text"]
    exporter.remove_prompt_table("billing")


def test_tensorrt_llms_numbers_for_words(exporter):
    _, log_probs = exporter.forward(PROMPTS[:1], end_id=-1, early_stopping=1, output_log_probs=True)
    assert log_probs.shape == (1, 1, 64)


def test_streaming_yields_the_texts_so_far(exporter):
    steps = list(exporter.forward(PROMPTS, streaming=True))
    assert steps[-1] == texts(BASE) != steps[0]
    assert all(whole[0].startswith(part[0]) for step in steps for part, whole in zip(step, steps[-1], strict=True))


def test_every_output_at_once(exporter):
    switches = {"output_log_probs": True, "output_generation_logits": True, "output_context_logits": True}
    lines, log_probs, generated, context = exporter.forward(PROMPTS[:2], max_output_len=5, **switches)
    assert (len(lines), log_probs.shape, generated.shape) == (2, (2, 1, 5), (2, 1, 5, 512))
    np.testing.assert_allclose(context[0], BASE[0]["logits"][: len(context[0])], atol=TOLERANCE)
    assert generated[0, 0].argmax(-1).tolist() == BASE[0]["greedy_ids"][:5]
    assert ((log_probs > -0.2) & (log_probs <= 0)).all()


def test_words_and_sampling(exporter):
    assert exporter.forward(PROMPTS[:1], stop_words_list=["der, alte", " sieht"]) == [["der alte Hund"]]
    assert exporter.forward(PROMPTS[:1] * 2, stop_words_list=[[" Hund"], [" den"]]) == [
        ["der alte"],
        ["der alte Hund sieht"],
    ]
    assert "alte" not in exporter.forward(PROMPTS[:1], bad_words_list=["alte"])[0][0]
    hot = [exporter.forward(PROMPTS, top_k=50, temperature=5.0, random_seed=7) for _ in range(2)]
    assert hot[0] == hot[1] != texts(BASE)
    with pytest.raises(Error, match="no option `beams`"):
        exporter.forward(PROMPTS, beams=2)


def test_a_table_for_one_call(exporter, tmp_path):
    state = torch.load(nemo.unpacked_sample("llama/ptuning.nemo", tmp_path) / "model_weights.ckpt", weights_only=True)
    table = state["model.embedding.adapter_layer.ptuning_adapter.inference_table"]
    assert exporter.forward(PROMPTS, prompt_embeddings_table=table) == texts(TUNED)
    assert exporter.forward(PROMPTS, prompt_embeddings_checkpoint_path=str(LLAMA / "ptuning.nemo")) == texts(TUNED)


def test_tables_come_and_go_without_harm(exporter, tmp_path):
    np.save(tmp_path / "long.npy", np.ones((17, 64), np.float32))
    with pytest.raises(Error, match="17 rows"):
        exporter.add_prompt_table("long", str(tmp_path / "long.npy"))
    with pytest.raises(Error, match="already been added"):
        exporter.add_prompt_table("My Task", str(LLAMA / "ptuning.nemo"))
    exporter.add_prompt_table("other", str(LLAMA / "ptuning.nemo"))
    exporter.remove_prompt_table("other")
    for use in (exporter.remove_prompt_table, lambda task: exporter.forward(PROMPTS, task_ids=[task])):
        with pytest.raises(Error, match="'other'"):
            use("other")
    with pytest.raises(Error, match="uid '1' is unknown"):
        exporter.forward(PROMPTS, lora_uids=["1"])


def test_triton_rows_have_their_own_options(exporter):
    inputs = {
        "prompts": np.array([[PROMPTS[0].encode()]] * 3),
        "max_output_len": np.array([[3], [40], [40]]),
        "top_p": np.zeros((3, 1), np.float32),
        "lora_uids": np.array([[b"-1"], [b"0"], [b"-1"]]),
        "task_id": np.array([[b""], [b""], [b"My Task"]], dtype=object),
    }
    wanted = [[text.encode()] for text in ("der alte", LORA[0]["greedy_text"], TUNED[0]["greedy_text"])]
    outputs = exporter.triton_infer_fn(**inputs, output_context_logits=np.array([[True], [False], [False]]))
    assert (outputs["outputs"].tolist(), outputs["context_logits"].shape) == (wanted, (3, 1, 12, 512))
    assert [response["outputs"].tolist() for response in exporter.triton_infer_fn([inputs, inputs])] == [wanted] * 2
    assert list(exporter.triton_infer_fn_streaming(**inputs))[-1]["outputs"].tolist() == wanted
    assert set(inputs) < {tensor.name for tensor in exporter.get_triton_input}
    with pytest.raises(Error, match="max_tokens"):
        exporter.triton_infer_fn(**inputs | {"max_output_len": np.array([[-1]])})


def test_a_failed_export_loses_nothing_and_a_new_instance_finds_everything(exporter, tmp_path):
    (tmp_path / "cut.nemo").write_bytes((LLAMA / "zarr.nemo").read_bytes()[:50_000])
    with pytest.raises(Error, match=r"truncated|damaged"):
        exporter.export(str(tmp_path / "cut.nemo"))
    with pytest.raises(Error, match="delete_existing_files"):
        exporter.export(str(LLAMA / "zarr.nemo"), delete_existing_files=False)
    idle = TensorRTLLM(exporter.model_dir, load_model=False)
    idle.unload_engine()
    with pytest.raises(Error, match="No model is loaded"):
        idle.forward(PROMPTS)
    assert TensorRTLLM(exporter.model_dir).forward(PROMPTS, task_ids=["My Task"]) == texts(TUNED)


def test_limits_left_at_their_defaults_give_way():
    arguments = {"fp8_kvcache": True, "dtype": "bf16", "max_batch_size": 1}
    defaults = dict(zip(TensorRTLLM.export.__code__.co_varnames[2:], TensorRTLLM.export.__defaults__, strict=False))
    options = build_options(TensorRTLLM.export, defaults | arguments | {"max_output_len": 900}, has_adapters=False)
    assert options == {"dtype": "bf16", "max_batch_size": 1, "max_output_len": 900, "kv_cache_quantization": "fp8"}


@pytest.mark.parametrize(
    ("arguments", "limits"),
    [
        ({"max_input_len": 256, "max_prompt_embedding_table_size": 8192}, (127, 127, 128, 126)),
        ({"max_input_len": 32, "max_output_len": 32, "max_prompt_embedding_table_size": 8192}, (32, 32, 64, 31)),
        ({"max_input_len": 1024, "max_output_len": 16, "max_seq_len": 64}, (63, 16, 64, 0)),
        ({"max_prompt_embedding_table_size": 0, "max_seq_len": 512}, (127, 127, 128, 0)),
        ({"n_gpus": 2, "max_input_token": 20, "max_output_token": 10}, (20, 10, 30, 0)),
    ],
)
def test_limits_that_nemo_never_checks_are_lowered_to_fit(arguments, limits, tmp_path, monkeypatch):
    exporter, plans = TensorRTLLM(tmp_path, load_model=False), []
    monkeypatch.setattr(
        exporter._repository, "publish", lambda path, _, options: plans.append(converted(path, **options)[0])
    )
    exporter.export(LLAMA / "zarr.nemo", "llama", load_model=False, **arguments)
    found = plans[0].limits
    assert (found.max_input_len, found.max_output_len, found.max_seq_len, found.max_virtual_tokens) == limits
    assert plans[0].spec.decoder.sharding.tp == arguments.get("n_gpus", 1)
    assert any("more than fits" in note for note in plans[0].notes) == ("n_gpus" not in arguments)
    with pytest.raises(TypeError, match="max_input_tokens"):
        exporter.export(LLAMA / "zarr.nemo", max_input_tokens=1)


def test_the_calls_of_nemos_own_tests(tmp_path):
    exporter = TensorRTLLM(str(tmp_path), [str(LLAMA / "lora_all.nemo")], load_model=False, use_python_runtime=False)
    lengths = {"max_input_len": 1024, "max_output_len": 256, "max_seq_len": 512, "max_num_tokens": 60}
    switches = {"fp8_quantized": False, "gather_context_logits": True, "gather_generation_logits": True}
    tables = {"max_prompt_embedding_table_size": 8192, "use_lora_plugin": "bfloat16", "opt_num_tokens": 60}
    try:
        exporter.export(str(LLAMA / "nemo2"), "llama", dtype="float32", build_rank=None, **lengths | switches | tables)
        exporter.add_prompt_table(task_name="0", prompt_embeddings_checkpoint_path=str(LLAMA / "ptuning.nemo"))
        sampling = {"top_k": 1, "top_p": 0.0, "temperature": 0.1, "stop_words_list": None}
        assert exporter.forward(PROMPTS, max_output_len=128, task_ids=["0"], **sampling) == texts(TUNED)
        assert exporter.forward(PROMPTS, lora_uids=["0", "-1", "0"]) == texts([LORA[0], BASE[1], LORA[2]])
        assert exporter.forward(PROMPTS[:1], max_output_token=3) == [["der alte"]]
    finally:
        exporter.unload_engine()


def test_the_command_exports_a_checkpoint_that_lies_in_the_repository(tmp_path):
    checkpoint = shutil.copy(SAMPLES / "mixtral" / "torch_dist.nemo", tmp_path)
    flags = [
        "-nc",
        checkpoint,
        "-mt",
        "mixtral",
        "-mr",
        str(tmp_path),
        "-ng",
        "2",
        "-dt",
        "float16",
        "-mil",
        "32",
        "-mol",
        "24",
    ]
    subprocess.run([sys.executable, "-m", "enginehouse", "export", *flags, "-mbs", "1", "-npkc"], check=True)
    exporter = TensorRTLLM(tmp_path)
    try:
        assert (exporter.model.limits.max_seq_len, exporter.model.limits.max_batch_size) == (56, 1)
        assert exporter.forward(PROMPTS, max_output_len=24) == texts(BASE)
        exporter.convert_to_safe_tensors(checkpoint, tensor_parallelism_size=2)
    finally:
        exporter.unload_engine()
    assert json.loads((tmp_path / "config.json").read_text())["mapping"]["tp_size"] == 2
    assert {"rank0.safetensors", "rank1.safetensors", "tokenizer.json", "torch_dist.nemo"} < {
        p.name for p in tmp_path.iterdir()
    }


def test_build_and_refit_from_memory(tmp_path):
    folder = nemo.unpacked_sample("llama/zarr.nemo", tmp_path / "sample", precision=32)
    plan, tensors = converted(folder)
    state = {f"model.module.{key}": tensor for key, tensor in nemo.megatron_state(plan.spec.decoder, tensors).items()}
    config = yaml.safe_load((folder / "model_config.yaml").read_text())
    tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(next(folder.glob("*.model"))))
    untrained = {key: tensor.flip(0) for key, tensor in state.items()}
    exporter = TensorRTLLM(tmp_path / "export")
    try:
        exporter.build(untrained, config, "llama", 1, tokenizer)
        assert exporter.forward(PROMPTS) != texts(BASE)
        built = exporter.model.artifact
        exporter.refit(state | {"model.module.decoder.final_layernorm._extra_state": None}, config)
        assert exporter.forward(PROMPTS) == texts(BASE)
        # What a restarted worker loads.
        refitted = exporter.model.artifact
        assert refitted != built and not exporter.model.weights_version
    finally:
        exporter.unload_engine()
    with enginehouse.local(tmp_path / "export" / "enginehouse") as client:
        assert client.load("model").artifact == refitted

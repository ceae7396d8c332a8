"""fairseq checkpoints in the shapes that the samples do not have."""

import argparse
import collections
import re
import shutil
import sys
import types

import pytest
import torch
from msgspec.structs import replace
from transformers.models.m2m_100.modeling_m2m_100 import M2M100SinusoidalPositionalEmbedding

from model_formats.tensor_files import open_tensors
from service_core.errors import ServiceError
from tests.convert.helpers import convert, files_of
from tests.formats.nemo_writer import SAMPLES, converted
from tests.formats.test_nemo_refusals import count_refusals


@pytest.fixture
def sample(tmp_path):
    """`sample(name)` gives a copy of the folder, and its checkpoint to change and save again."""

    def sample(name):
        folder = shutil.copytree(SAMPLES / name, tmp_path / name)
        with torch.serialization.safe_globals([argparse.Namespace]):
            return folder, torch.load(folder / "model.pt", weights_only=True)

    return sample


@pytest.fixture
def absent_class(monkeypatch):
    """A class that can be pickled under the name of a library that is not installed."""

    def absent_class(path):
        module, _, name = path.rpartition(".")
        for parent in (module.partition(".")[0], module):
            monkeypatch.setitem(sys.modules, parent, sys.modules.get(parent) or types.ModuleType(parent))
        setattr(sys.modules[module], name, type(name, (types.SimpleNamespace,), {"__module__": module}))
        return getattr(sys.modules[module], name)

    return absent_class


def assert_same_as_sample(folder):
    (plan, tensors), (expected_plan, expected) = converted(folder), converted(SAMPLES / folder.name)
    assert plan.spec == expected_plan.spec
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)


def test_old_names_in_the_flat_file_format(sample, absent_class):
    folder, state = sample("fairseq_args")
    model = state["model"]
    for key in [key for key in model if ".q_proj." in key]:
        parts = [model.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        model[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    for key in [key for key in model if key.startswith("encoder.layers.") and "layer_norm" in key]:
        model[key.replace("self_attn_layer_norm", "layer_norms.0").replace("final_layer_norm", "layer_norms.1")] = (
            model.pop(key)
        )
    model["decoder.embed_out"] = model.pop("decoder.output_projection.weight")
    state["extra_state"] = {
        "meters": collections.defaultdict(list, loss=absent_class("fairseq.meters.AverageMeter")(sum=1))
    }
    (folder / "model.pt").unlink()
    torch.save(state, folder / "checkpoint_best.pt", _use_new_zipfile_serialization=False)
    assert_same_as_sample(folder)


@pytest.mark.parametrize("omegaconf", [False, True])
def test_hydra_configs(omegaconf, sample, absent_class):
    folder, state = sample("fairseq_cfg")
    flat = vars(state["cfg"]["model"])
    model = {key: value for key, value in flat.items() if not key.startswith(("encoder_", "decoder_", "arch", "max_"))}
    for side in ("encoder", "decoder"):
        model[side] = {key.removeprefix(f"{side}_"): value for key, value in flat.items() if key.startswith(f"{side}_")}
    model |= {"_name": "transformer", "max_source_positions": "${task.max_source_positions}"}
    state["cfg"] = {"model": model, "task": state["cfg"]["task"]}
    node, leaf = absent_class("omegaconf.dictconfig.DictConfig"), absent_class("omegaconf.nodes.AnyNode")

    def wrap(value):
        return node(_content={k: wrap(v) for k, v in value.items()}) if isinstance(value, dict) else leaf(_val=value)

    torch.save(state | ({"cfg": wrap(state["cfg"])} if omegaconf else {}), folder / "model.pt")
    assert_same_as_sample(folder)


def test_sinusoidal_positions_equal_those_of_transformers():
    plan, tensors = converted(SAMPLES / "fairseq_cfg")
    spec = plan.spec.decoder
    expected = M2M100SinusoidalPositionalEmbedding.get_embedding(spec.max_positions + 2, spec.hidden_size, 1)[2:]
    torch.testing.assert_close(tensors["decoderposition_embedding.weight"], expected, atol=0, rtol=0)


def test_a_pre_norm_model_with_learned_positions_equals_mbart(source, tmp_path):
    folder = source("mbart")
    expected_plan, expected = converted(folder)
    model = {key.removeprefix("model."): t.read() for key, t in open_tensors(folder / "model.safetensors").items()}
    embedding = model.pop("shared.weight")
    del model["final_logits_bias"], expected["decoderhead.bias"]
    args = {"layernorm_embedding": True, "share_all_embeddings": True, "activation_fn": "gelu", "max_positions": 512}
    for side in ("encoder", "decoder"):
        model |= {f"{side}.embed_tokens.weight": embedding, f"{side}.version": torch.tensor([3.0])}
        own = {
            "layers": 2,
            "embed_dim": 64,
            "ffn_embed_dim": 96,
            "attention_heads": 4,
            "normalize_before": True,
            "learned_pos": True,
        }
        args |= {f"{side}_{key}": value for key, value in own.items()}
    torch.save({"model": model, "args": argparse.Namespace(**args)}, tmp_path / "model.pt")
    (tmp_path / "dict.txt").write_text("".join(f"word{index} 1\n" for index in range(len(embedding) - 4)))
    plan, tensors = converted(tmp_path)
    assert plan.spec == replace(expected_plan.spec, decoder=replace(expected_plan.spec.decoder, head_bias=False))
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)


def test_unsupported_options_are_named_together(sample):
    folder, state = sample("fairseq_args")
    vars(state["args"]).update(arch="fconv", adaptive_input=True, task="multilingual_translation", activation_fn="tanh")
    vars(state["args"]).update(bpe="bert", tokenizer="nltk")
    torch.save(state, folder / "model.pt")
    with pytest.raises(ServiceError, match=re.compile("fconv.*multilingual.*tanh.*adaptive_input.*bert.*nltk", re.S)):
        converted(folder)


@pytest.mark.parametrize(("ending", "tail"), [("\r", ""), ("\r\n", "  \r\n")])
def test_any_line_ending_gives_the_same_tokenizer(ending, tail, sample, tmp_path):
    folder, _ = sample("fairseq_cfg")
    for name in ("bpecodes", "dict.en.txt", "dict.de.txt"):
        (folder / name).write_bytes(((folder / name).read_text("utf-8").replace("\n", ending) + tail).encode())
    convert(SAMPLES / "fairseq_cfg", tmp_path / "clean")
    convert(folder, tmp_path / "changed")
    assert files_of(tmp_path / "changed") == files_of(tmp_path / "clean")


def as_gpt2_ids(folder):
    (folder / "bpecodes").unlink()
    (folder / "dict.en.txt").write_text("".join(f"{token} 1\n" for token in range(52)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / "dict.de.txt").unlink(), "needs dict.en.txt and dict.de.txt"),
        (lambda folder: shutil.copy(folder / "dict.en.txt", folder / "dict.de.txt"), "dict.de.txt gives 56 ids"),
        (lambda folder: (folder / "bpecodes").unlink(), "neither `bpecodes` nor"),
        (lambda folder: shutil.copy((folder / "model.pt").rename(folder / "1.pt"), folder / "2.pt"), "ensemble"),
        (as_gpt2_ids, "ids of GPT-2's BPE"),
        (lambda folder: torch.save({"weight": torch.zeros(1)}, folder / "model.pt"), "not a fairseq checkpoint"),
    ],
)
def test_incomplete_folders(change, message, sample):
    folder, _ = sample("fairseq_cfg")
    change(folder)
    with pytest.raises(ServiceError, match=message):
        converted(folder)


@pytest.mark.parametrize(("name", "within"), [("model.pt", 12_000), ("dict.de.txt", None), ("bpecodes", None)])
def test_damaged_files(name, within, sample):
    folder, _ = sample("fairseq_args")
    assert count_refusals(folder / name, lambda: converted(folder), 25, within) > 3

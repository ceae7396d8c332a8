"""Each target writes a sample into a folder, and returns the patterns of the files to damage and how to read it."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from builder_service.sources.fairseq.checkpoint import read_checkpoint
from builder_service.sources.fairseq.dictionaries import convert_dictionary, read_dictionary
from builder_service.sources.hf.weights import open_weights
from builder_service.sources.nemo.tokenizer import find_tokenizer
from builder_service.sources.quantized.reading import read_quantized
from builder_service.sources.vocabulary.tekken import convert_tekken
from model_formats.adapters import nemo, packed
from model_formats.adapters.nemo_lora import read_lora
from model_formats.families.hf_config import HfConfig
from model_formats.nemo.archive import open_archive
from model_formats.nemo.weights import read_weights
from model_formats.sentence.modules import read_modules
from model_formats.spec.pooler import Pooler
from model_formats.tensor_files import open_tensors
from runtime_service.media import pixels, sound_child
from service_core.textfiles import read_json, read_text
from tests.formats.nemo_writer import SAMPLES, converted, unpacked_sample, write_ranks
from tests.pictures.files import noise, saved
from tests.pooling.tiny import edit_json, tiny, with_modules
from tests.quantized.samples import SAMPLES as QUANTIZED
from tests.speech.sounds import encoded, tone

# Formats whose writers put addresses or random ids into a file, so that a seed would not repeat its damage.
_STORED = Path(__file__).parent / "samples"
_BASE = torch.arange(24.0).reshape(4, 6)
_STATE = {
    "base": _BASE,
    "strided": _BASE.t()[1:],
    "half": _BASE.half(),
    "one": torch.tensor(3),
    "none": torch.zeros(0, 3),
}


def read_all(tensors):
    for tensor in tensors.values():
        value = tensor.read().clone()
        assert (value.shape, value.dtype) == (tensor.shape, tensor.dtype)


def use(tokenizer, folder):
    tokenizer.write(folder / "out")
    tokenizer.tokenizer.decode(tokenizer.tokenizer.encode("the aab é <s> 1²").ids)


def read_nemo(path):
    read_all(read_weights(open_archive(path)).tensors)


def llama():
    return converted(SAMPLES / "llama/zarr.nemo")[0].spec


def safetensors(folder):
    save_file({name: tensor.contiguous().clone() for name, tensor in _STATE.items()}, folder / "a.safetensors")
    index = {"weight_map": dict.fromkeys(_STATE, "a.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return ["*.safetensors", "*.json"], lambda: read_all(open_weights(folder, open_tensors))


def torch_files(folder):
    state = {"nested": _STATE, "parameter": torch.nn.Parameter(_BASE), "new": _BASE.to(torch.uint16)}
    torch.save(state, folder / "zipped.bin")
    shutil.copy(_STORED / "flat.bin", folder)  # `_STATE`, in the format from before torch 1.6
    return ["*.bin"], lambda: [read_all(open_tensors(path)) for path in sorted(folder.iterdir())]


def quantized(folder):
    names = ("gptq-mixed", "ct-mixed", "modelopt-nvfp4", "bnb-nf4")
    for name in names:
        shutil.copytree(QUANTIZED / name, folder / name)

    def read():
        for own in (folder / name for name in names):
            tensors, found, _ = read_quantized(
                own, HfConfig(read_json(own / "config.json")), open_weights(own, open_tensors)
            )
            for matrix in found.matrices.values() if found else ():
                read_all(matrix.parts)
            read_all(tensors)

    return ["*/config.json", "*/hf_quant_config.json", "*/model.safetensors"], read


def tar(folder):
    shutil.copy(SAMPLES / "llama/ptuning.nemo", folder)
    return ["*.nemo"], lambda: nemo.read_tables(folder / "ptuning.nemo")


def zarr(folder):
    unpacked_sample("llama/zarr.nemo", folder)
    return ["**/.zarray", "**/.zarray", "**/0.0", "*/metadata.json"], lambda: read_nemo(folder)


def torch_dist(folder):
    unpacked_sample("mixtral/torch_dist.nemo", folder)
    return ["*/.metadata", "*/.metadata", "*/*.distcp"], lambda: read_nemo(folder)


def ranks(folder):
    names = ("self_attention.linear_qkv.weight", "mlp.linear_fc2.weight", "input_layernorm.weight")
    state = {f"model.decoder.layers.0.{name}": _BASE for name in names}
    write_ranks(folder, {f"tp_rank_0{rank}_pp_rank_00{stage}": state for rank in (0, 1) for stage in (0, 1)})
    (folder / "model_config.yaml").write_text("num_layers: 2\n")
    return ["*/*.ckpt", "*/*.ckpt", "*.yaml"], lambda: read_nemo(folder)


def nemo1_model(folder):
    unpacked_sample("llama/zarr.nemo", folder)
    return ["*.yaml", "*.yaml", "**/.zarray"], lambda: converted(folder)


def nemo2_model(folder):
    shutil.copytree(SAMPLES / "llama/nemo2", folder, dirs_exist_ok=True)
    return ["context/*.yaml", "*/.metadata"], lambda: converted(folder)


def nemo_lora(folder):
    spec = llama()
    unpacked_sample("llama/lora_all.nemo", folder)
    return ["*.ckpt", "*.ckpt", "*.yaml"], lambda: read_lora(folder, spec)


def packed_lora(folder):
    spec = llama()
    np.save(folder / packed.PACKED_CONFIG, np.array([[4, 0, 2], [4, 1, 2]], np.int32))
    np.save(folder / packed.PACKED_WEIGHTS, np.pad(np.ones((2, 8), np.float16), ((0, 0), (0, 1024))))
    return ["*.npy"], lambda: packed.read_lora(folder, spec)


def fairseq_options(folder):
    shutil.copy(SAMPLES / "fairseq_cfg/model.pt", folder)
    return ["*.pt"], lambda: str(read_checkpoint(folder / "model.pt").options)


def fairseq_model(folder):
    shutil.copytree(SAMPLES / "fairseq_args", folder, dirs_exist_ok=True)
    return ["*.pt"], lambda: converted(folder)


def fairseq_settings(folder):
    """Of a checkpoint's hundreds of options, those that decide the model's shape."""
    shutil.copytree(SAMPLES / "fairseq_args", folder, dirs_exist_ok=True)
    sample = read_checkpoint(SAMPLES / "fairseq_args/model.pt")
    state = {name: tensor.read() for name, tensor in sample.tensors.items()}
    deciding = (
        "encoder_",
        "decoder_",
        "max_s",
        "max_t",
        "arch",
        "task",
        "source_",
        "target_",
        "share_",
        "activation_fn",
    )
    options = {key: value for key, value in sample.options.items() if key.startswith(deciding)}
    (folder / "options.json").write_text(json.dumps(options))

    def read():
        try:
            saved = json.loads((folder / "options.json").read_bytes())
        except ValueError:
            return
        torch.save({"args": saved, "model": state}, folder / "model.pt")
        converted(folder)

    return ["options.json"], read


def dictionaries(folder):
    for name in ("dict.en.txt", "bpecodes"):
        shutil.copy(SAMPLES / "fairseq_args" / name, folder)
    shutil.copy(SAMPLES / "llama/nemo2/context/nemo_tokenizer/tokenizer.model", folder)

    def read():
        for segmenter in ("bpecodes", "tokenizer.model"):
            use(convert_dictionary(read_dictionary(folder / "dict.en.txt"), folder / segmenter), folder)

    return ["dict.*", "bpecodes", "*.model"], read


def _nemo_tokenizer(folder, **settings):
    (folder / "settings.json").write_text(json.dumps(settings))

    def read():
        archive = open_archive(folder)
        if tokenizer := find_tokenizer(archive, archive.json("settings.json")):
            use(tokenizer, folder)

    return read


def sentencepiece(folder):
    shutil.copy(SAMPLES / "llama/nemo2/context/nemo_tokenizer/tokenizer.model", folder)
    read = _nemo_tokenizer(
        folder, library="sentencepiece", model="nemo:tokenizer.model", special_tokens={"pad_token": "<p>"}
    )
    return ["*.model", "*.model", "*.json"], read


def _ranks():
    pieces = [*(bytes([byte]) for byte in range(256)), b"aa", b"ab", b"aab"]
    return [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)]


def tekken(folder):
    config = {"pattern": r"\w+|\W", "default_vocab_size": 300, "default_num_special_tokens": 9}
    specials = [{"rank": rank, "token_str": name} for rank, name in enumerate(["<unk>", "<s>", "</s>"])]
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": _ranks(), "special_tokens": specials}))
    return ["*.json"], lambda: use(convert_tekken(read_text(folder / "tekken.json"), "tekken.json"), folder)


def tiktoken(folder):
    (folder / "ranks.json").write_text(json.dumps(_ranks()))
    options = {
        "pattern": r"\w+|\W",
        "vocab_size": 300,
        "num_special_tokens": 9,
        "special_tokens": ["<unk>", "<s>", "</s>"],
    }
    return ["*.json"], _nemo_tokenizer(folder, library="tiktoken", vocab_file="ranks.json", **options)


def gpt2(folder):
    vocabulary = {piece: token for token, piece in enumerate(["a", "b", "Ġ", "aa", "aab", "<|endoftext|>"])}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\na a\naa b\n")
    read = _nemo_tokenizer(folder, library="megatron", vocab_file="vocab.json", merge_file="merges.txt")
    return ["vocab.json", "merges.txt"], read


def sentence_modules(folder):
    with_modules(tiny("bert", folder), prompts={"query": "a"}, default_prompt_name="query", truncate_dim=8)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=64, do_lower_case=False)
    files = ["modules.json", "1_Pooling/config.json", "*sentence*.json"]
    return files, lambda: read_modules(folder, HfConfig({}), Pooler(modes=("mean",)))


def sounds(folder):
    for name in ("ogg.sound", "webm.sound"):  # the same tone, in Opus
        shutil.copy(_STORED / name, folder)
    kinds = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame", "ipod": "aac"}
    for container, codec in kinds.items():
        (folder / f"{container}.sound").write_bytes(encoded([tone(0.1, 16000)], 16000, container, codec))
    return ["*.sound"], lambda: [sound_child.decode(path.read_bytes(), 10) for path in sorted(folder.glob("*.sound"))]


def pictures(folder):
    for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"):
        (folder / f"{kind}.picture").write_bytes(saved(noise(0, 6, 8), kind))
    return ["*.picture"], lambda: [
        pixels.decode(path.read_bytes(), 1 << 20) for path in sorted(folder.glob("*.picture"))
    ]


# With the rounds of a quick run, which are fewer where a read is slow.
TARGETS = {
    **dict.fromkeys([safetensors, torch_files, tar, packed_lora, gpt2], 100),
    **dict.fromkeys([zarr, ranks, dictionaries, sentencepiece, tiktoken, tekken, sentence_modules], 30),
    **dict.fromkeys([sounds, pictures], 20),
    **dict.fromkeys([quantized, torch_dist, nemo_lora, fairseq_options], 10),
    **dict.fromkeys([nemo1_model, nemo2_model, fairseq_model, fairseq_settings], 4),
}

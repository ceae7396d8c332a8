"""Writes `tests/data/quantized`: tiny checkpoints from the formats' own libraries, each with that library's logits.

    python -m tests.quantized.write_samples [NAME...]

It needs llmcompressor, gptqmodel, nvidia-modelopt and bitsandbytes, and no GPU. The tests need none of them.
llmcompressor finds no cache in a transformers later than 5.21.
"""

import copy
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from importlib import metadata
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.quantized.samples import IDS, SAMPLES, VOCABULARY
from tests.support.tiny_models import tiny_model

_KEPT = ("config.json", "hf_quant_config.json", "quantize_config.json", "quant_cfg.json", "*.safetensors")
_TEXTS = torch.randint(5, VOCABULARY, (8, 1, 48), generator=torch.Generator().manual_seed(1))


def original(folder, family="llama", **config):
    """With weights that give outputs of the size of their inputs, so that one value's rounding stays small."""
    sizes = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "intermediate_size": 128, "tie_word_embeddings": True}
    tiny_model(family, folder, **sizes | config)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, weight in model.named_parameters():
        weight.data *= 0.5 if weight.ndim > 1 and "embed" not in name else 1
    model.save_pretrained(folder)
    model.config.dtype = torch.float32  # saving made it a string
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(torch.tensor([IDS])).logits[0].float()


def reloaded(folder, **arguments):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **arguments).eval()


def llm_compressor(work, out, groups, ignore=(), cache=False, **config):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = original(work, **config)
    scheme = {"scheme": groups} if isinstance(groups, str) else {"config_groups": groups}
    if cache:
        scheme["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    texts = Dataset.from_dict({"input_ids": _TEXTS[:, 0].tolist(), "attention_mask": [[1] * 48] * len(_TEXTS)})
    recipe = QuantizationModifier(ignore=["lm_head", *ignore], **scheme)
    oneshot(model=model, dataset=texts, recipe=recipe, num_calibration_samples=len(texts), pipeline="basic")
    expected = logits(model)
    model.save_pretrained(out, save_compressed=True)
    return expected


def group(targets, inputs=None, **weights):
    return {"targets": targets, "weights": weights, "input_activations": inputs}


def gptq_model(work, out, kind="GPTQConfig", family="llama", **settings):
    os.environ.update(GPTQMODEL_CPU_WORKERS="2", GPTQMODEL_DISABLE_PACK_EXT="1", TORCHDYNAMO_DISABLE="1")
    import gptqmodel
    from gptqmodel import BACKEND, GPTQModel

    # Its AWQ takes rows 64 at a time.
    original(work, family, num_key_value_heads=4 if kind == "AWQConfig" else 2)
    config = getattr(gptqmodel.quantization.config, kind)(device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(str(work), config, dtype=torch.float16)
    backend = BACKEND.GPTQ_TORCH if kind == "GPTQConfig" else BACKEND.AWQ_TORCH
    model.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in _TEXTS], backend=backend)
    model.save(str(out))
    return logits(GPTQModel.load(str(out), backend=backend, device="cpu", dtype=torch.float16).model)


def model_optimizer(work, out, recipe, ranks=0, attention=None, floats=None, **config):
    """With `ranks`, in TensorRT-LLM's format, which is what a qnemo archive holds."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch import export

    model, recipe = original(work, **config), copy.deepcopy(getattr(mtq, recipe))
    if attention:
        # Another recipe there, and for the cache.
        own = [rule for rule in getattr(mtq, attention)["quant_cfg"] if rule.get("cfg")]
        recipe["quant_cfg"] += [rule | {"quantizer_name": f"*self_attn{rule['quantizer_name']}"} for rule in own]
        recipe["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    recipe["quant_cfg"] += [{"quantizer_name": floats, "enable": False}] if floats else []
    round_nvfp4_on_the_cpu()
    mtq.quantize(model, recipe, lambda model: [model(ids) for ids in _TEXTS])
    # An export gives the maps that read one input the same scales.
    export.unified_export_hf.requantize_resmooth_fused_llm_layers(model)
    if ranks:
        # This format has one scale for maps that read one input. Its export raises the cache's
        # to 1, and has no float32.
        attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
        inner = [mlp.gate_proj.weight_quantizer, mlp.up_proj.weight_quantizer]
        weights = [getattr(attention, f"{name}_proj").weight_quantizer for name in "qkv"]
        for quantizer in (attention.k_bmm_quantizer, attention.v_bmm_quantizer):
            if quantizer.is_enabled:
                quantizer.amax = torch.full_like(quantizer.amax, 448)
        for joined in (weights, inner):
            if joined[0].is_enabled and joined[0].amax.numel() == 1:
                largest = max(quantizer.amax for quantizer in joined).clone()
                for quantizer in joined:
                    quantizer.amax = largest
        smoothing = (each._pre_quant_scale for each in model.modules() if hasattr(each, "_pre_quant_scale"))
        for tensor in (*model.parameters(), *smoothing):
            tensor.data = tensor.data.half().float()
    expected = logits(model)
    if ranks:
        export.export_tensorrt_llm_checkpoint(model, "llama", torch.float16, out, inference_tensor_parallel=ranks)
    else:
        export.export_hf_checkpoint(model, export_dir=out)
    return expected


def round_nvfp4_on_the_cpu():
    """ModelOpt's quantizers need CUDA for it, and its tensors do not."""
    from modelopt.torch.quantization import tensor_quant
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def rounded(x, block, amax, *rest):
        packed, scales, overall = NVFP4QTensor.quantize(x, block, None, amax.float() / (6 * 448))
        return packed.dequantize(torch.float32, scale=scales, double_scale=overall, block_sizes={-1: block})

    tensor_quant._dynamic_block_quantize_forward = rounded


def bits_and_bytes(work, out, **settings):
    original(work)
    model = reloaded(work, quantization_config=transformers.BitsAndBytesConfig(**settings), device_map="cpu")
    model.save_pretrained(out)
    return logits(model.dequantize(torch.float32))


def fine_grained_fp8(work, out):
    """The format of DeepSeek-V3 and Qwen3. Without a GPU, transformers can only expand it."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model = original(work, hidden_size=128, intermediate_size=256)
    config = transformers.FineGrainedFP8Config()
    quantizer = Fp8Quantize(type("Quantizer", (), {"quantization_config": config}))
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    for name in [name for name in tensors if name.endswith(("q_proj.weight", "o_proj.weight")) or ".mlp." in name]:
        tensors |= quantizer.convert({name: [tensors[name]]})
    config.modules_to_not_convert = ["lm_head", "k_proj", "v_proj"]
    model.config.quantization_config = config.to_dict()
    model.config.save_pretrained(out)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, out / "model.safetensors")
    return logits(reloaded(out))


_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
_FP8 = {"num_bits": 8, "type": "float"}
_WIDE = {"hidden_size": 128, "intermediate_size": 256}
_EXPERTS = {"family": "qwen3-moe", "moe_intermediate_size": 64, "num_experts": 4, "mlp_only_layers": []}
_MIXED = {
    "first": group(["re:.*layers.0.mlp.*proj"], **_INT4, symmetric=False),
    "second": group(["re:.*layers.1.mlp.*proj", "re:.*q_proj"], num_bits=8, type="int", strategy="channel"),
    "third": group(["re:.*[vo]_proj"], **_FP8, strategy="channel"),
}
WRITERS = {
    "ct-fp8-static": partial(llm_compressor, groups="FP8", cache=True),
    "ct-fp8-dynamic": partial(llm_compressor, groups="FP8_DYNAMIC"),
    "ct-fp8-block": partial(llm_compressor, groups="FP8_BLOCK", **_WIDE),
    "ct-fp8-experts": partial(llm_compressor, groups="FP8", ignore=["re:.*mlp.gate$"], **_EXPERTS),
    "ct-w8a8": partial(llm_compressor, groups="W8A8"),
    "ct-w4a16": partial(llm_compressor, groups={"all": group(["Linear"], **_INT4)}, family="phi3"),
    "ct-nvfp4": partial(llm_compressor, groups="NVFP4"),
    "ct-mxfp4": partial(llm_compressor, groups="MXFP4A16"),
    "ct-mixed": partial(llm_compressor, groups=_MIXED, num_hidden_layers=2),
    "gptq-4-act-order": partial(gptq_model, bits=4, group_size=32, desc_act=True, sym=False),
    "gptq-8-v2": partial(gptq_model, bits=8, group_size=32, sym=False, format="gptq_v2"),
    "gptq-mixed": partial(
        gptq_model,
        bits=4,
        group_size=-1,
        act_group_aware=False,
        dynamic={r"-:.*k_proj": {}, r"+:.*down_proj": {"bits": 8, "group_size": 64}},
    ),
    "gptq-experts": partial(gptq_model, family="qwen3-moe", bits=4, group_size=32, desc_act=True),
    "gptq-gpt2": partial(gptq_model, family="gpt2", bits=4, group_size=32),
    "awq": partial(gptq_model, kind="AWQConfig", bits=4, group_size=32, sym=False),
    "modelopt-fp8": partial(model_optimizer, recipe="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(model_optimizer, recipe="NVFP4_DEFAULT_CFG"),
    "modelopt-awq": partial(model_optimizer, recipe="INT4_AWQ_CFG", **_WIDE),
    "modelopt-fp8-rows": partial(model_optimizer, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-fp8-block": partial(
        model_optimizer, recipe="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", **_WIDE, num_key_value_heads=4
    ),
    "modelopt-mixed": partial(model_optimizer, recipe="NVFP4_DEFAULT_CFG", attention="FP8_DEFAULT_CFG"),
    "qnemo-nvfp4": partial(model_optimizer, recipe="NVFP4_DEFAULT_CFG", ranks=2),
    "qnemo-mixed": partial(model_optimizer, recipe="NVFP4_DEFAULT_CFG", attention="FP8_DEFAULT_CFG", ranks=1),
    "qnemo-fp8-partly": partial(model_optimizer, recipe="FP8_DEFAULT_CFG", floats="*down_proj*", ranks=1),
    "qnemo-awq": partial(model_optimizer, recipe="INT4_AWQ_CFG", ranks=1, **_WIDE),
    "fp8-block": fine_grained_fp8,
    "bnb-nf4": partial(bits_and_bytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "bnb-int8": partial(bits_and_bytes, load_in_8bit=True),
}
_LIBRARIES = {"ct": "llmcompressor", "gptq": "gptqmodel", "awq": "gptqmodel", "fp8": "transformers"}
_LIBRARIES |= {"modelopt": "nvidia-modelopt", "qnemo": "nvidia-modelopt", "bnb": "bitsandbytes"}


def write(name):
    with tempfile.TemporaryDirectory() as scratch:
        out, target = Path(scratch, "out"), SAMPLES / name
        expected = WRITERS[name](Path(scratch, "original"), out)
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        for path in (path for pattern in _KEPT for path in out.glob(pattern)):
            shutil.copyfile(path, target / path.name)
    library = _LIBRARIES[name.partition("-")[0]]
    save_file({"logits": expected.contiguous()}, target / "logits.st", {library: metadata.version(library)})


if __name__ == "__main__":
    names = sys.argv[1:] or WRITERS
    by_library = {}
    for name in names:
        by_library.setdefault(_LIBRARIES[name.partition("-")[0]], []).append(name)
    if len(by_library) > 1:
        # Each library patches transformers.
        for own in by_library.values():
            subprocess.run([sys.executable, "-m", __spec__.name, *own], check=True)
    else:
        for name in names:
            write(name)

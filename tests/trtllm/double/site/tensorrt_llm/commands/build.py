"""`trtllm-build`. An "engine" is a copy of its rank's weights, and flags are overridden as upstream does."""

import argparse
import json
import os
import shutil
from pathlib import Path

import tensorrt_llm
from tensorrt_llm._double.surface import SYMBOLS, bind

_SPECULATION = {None: 1, "draft_tokens_external": 2, "medusa": 4, "lookahead_decoding": 8, "eagle": 32}
# Stands for all that makes an engine too large to build.
_MOST_SEQUENCES = 10_000


def parse():
    parser = argparse.ArgumentParser(prog="trtllm-build", allow_abbrev=False)
    for flag in SYMBOLS["trtllm-build"]["signatures"][0]["params"]:
        settings = {"action": "store_true"}
        if flag["type"] != "switch":
            settings = {"type": int if flag["type"] == "int" else str, "choices": flag["choices"]}
            settings["nargs"] = "+" if flag["type"].startswith("list") else None
        parser.add_argument(flag["name"], *flag["aliases"], default=flag["default"], **settings)
    return parser.parse_args()


def read_checkpoint(folder):
    model = json.loads((folder / "config.json").read_text())
    assert model["architecture"] in SYMBOLS["tensorrt_llm.models.MODEL_MAP"]["value"], "Unsupported architecture"
    assert not model.get("runtime_defaults"), "cannot pickle 'RuntimeDefaults' object"
    mapping = SYMBOLS["tensorrt_llm.mapping.Mapping"]["signatures"]
    quantization = SYMBOLS["tensorrt_llm.models.modeling_utils.QuantConfig"]["signatures"]
    model["mapping"] = bind("Mapping", mapping, (), model.get("mapping", {}))
    block = model.get("quantization") or {}
    assert block.keys() <= {param["name"] for param in quantization[0]["params"]}, "Unknown quantization key"
    return model


def plugins(flags, model):
    config = {
        name: {"enable": True, "disable": None if name.endswith("_plugin") else False}.get(value, value)
        for name, value in vars(flags).items()
        if name.endswith(("_plugin", "_fmha", "_fusion", "_padding", "_profiles", "_per_block"))
    }
    config["dora_plugin"] = bool(config["dora_plugin"])
    quantization = model.get("quantization") or {}
    unpaired_cache = quantization.get("kv_cache_quant_algo") and quantization.get("quant_algo") != "FP8"
    if not config["context_fmha"] or unpaired_cache:
        config["use_paged_context_fmha"] = False
    if model["mapping"]["tp_size"] == 1 or model["architecture"] != "LlamaForCausalLM":
        config["reduce_fusion"] = False
    assert not (config["context_fmha"] and model.get("relative_attention")), "no fused relative attention"
    return config


def build_config(flags, model):
    assert not (flags.multiple_profiles == "enable" and flags.opt_num_tokens), "opt_num_tokens is set"
    length = flags.max_seq_len or model["max_position_embeddings"]
    if model["architecture"] == "EncoderModel":
        length = flags.max_seq_len or flags.max_input_len
        assert length == flags.max_input_len, "EncoderModel should have same --max_input_len and --max_seq_len"
    step_tokens = min(flags.max_num_tokens, length * flags.max_batch_size)
    if flags.context_fmha == "disable":
        step_tokens = max(step_tokens, min(flags.max_input_len, length))
    else:
        step_tokens = max(step_tokens, flags.tokens_per_block)
    targets = (flags.lora_target_modules or []) if flags.lora_plugin != "disable" else []
    if {"attn_q", "attn_k", "attn_v"} & set(targets):
        targets = sorted({*targets, "attn_q", "attn_k", "attn_v"})
    copied = ("max_batch_size", "max_beam_width", "max_encoder_input_len", "max_prompt_embedding_table_size")
    copied += ("gather_context_logits", "weight_streaming", "max_draft_len", "opt_num_tokens")
    return {name: getattr(flags, name) for name in copied} | {
        "max_input_len": min(flags.max_input_len, length),
        "max_seq_len": length + flags.max_draft_len,
        "max_num_tokens": step_tokens,
        "kv_cache_type": "CONTINUOUS" if flags.paged_kv_cache == "disable" else "PAGED",
        "speculative_decoding_mode": _SPECULATION[flags.speculative_decoding_mode],
        "lora_config": {"max_lora_rank": flags.max_lora_rank, "lora_target_modules": targets},
        "plugin_config": plugins(flags, model),
    }


def main():
    flags = parse()
    checkpoint, output = Path(flags.checkpoint_dir), Path(flags.output_dir)
    model = read_checkpoint(checkpoint)
    if error := os.environ.get("DOUBLE_BUILD_ERROR"):
        raise RuntimeError(error)
    if flags.max_batch_size * flags.max_beam_width > _MOST_SEQUENCES:
        raise RuntimeError("Error Code 2: OutOfMemory (Requested size was 96636764160 bytes.)")
    timings = Path(flags.input_timing_cache).read_text() if flags.input_timing_cache else ""
    output.mkdir(parents=True, exist_ok=True)
    for rank in range(model["mapping"]["world_size"]):
        shutil.copyfile(checkpoint / f"rank{rank}.safetensors", output / f"rank{rank}.engine")
        print(f"[TRT-LLM] [I] Engine serialized for rank {rank}")
    config = {
        "version": tensorrt_llm.__version__,
        "pretrained_config": model,
        "build_config": build_config(flags, model),
    }
    (output / "config.json").write_text(json.dumps(config))
    Path(flags.output_timing_cache).write_text(f"{timings}{model['architecture']}\n")


if __name__ == "__main__":
    main()

"""`enginehouse export`, with the flags of NeMo's export script."""

import argparse
import logging
from collections.abc import Sequence

from enginehouse.nemo.exporter import MODEL_TYPES, TensorRTLLM

_LIMITS = {
    "-mil": ("max_input_len", "the longest prompt, in tokens; the default is the model's"),
    "-mol": ("max_output_len", "the longest output, in tokens; the default is the model's"),
    "-mbs": ("max_batch_size", "the most requests in one step; 8 by default"),
    "-mnt": ("max_num_tokens", "the most tokens in one step"),
    "-ont": ("opt_num_tokens", "the number of tokens that an engine is tuned for"),
    "-mpet": ("max_prompt_embedding_table_size", "the most rows in a prompt table"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="enginehouse export", description="Export a NeMo checkpoint to a folder.")
    add = parser.add_argument
    add("-nc", "--nemo_checkpoint", required=True, help="a .nemo archive, a NeMo 2 folder or a qnemo checkpoint")
    add("-mr", "--model_repository", required=True, help="the folder to export to")
    add("-mt", "--model_type", choices=MODEL_TYPES, help="inferred by default")
    add("-ng", "--num_gpus", type=int, help="the number of ranks; all tensor-parallel unless -pps is given")
    add("-tps", "--tensor_parallelism_size", type=int, metavar="N")
    add("-pps", "--pipeline_parallelism_size", type=int, default=1, metavar="N")
    add("-dt", "--dtype", choices=("bfloat16", "float16", "float32", "fp8", "int8"), default="bfloat16")
    for flag, (name, meaning) in _LIMITS.items():
        add(flag, f"--{name}", type=int, metavar="N", help=meaning)
    add("-npkc", "--no_paged_kv_cache", action="store_true", help="accepted with a warning; it changes no result")
    add(
        "-drip",
        "--disable_remove_input_padding",
        action="store_true",
        help="accepted with a warning; it changes no result",
    )
    add("-mbm", "--multi_block_mode", action="store_true", help="accepted; it is chosen when a model is loaded")
    add("-dm", "--debug_mode", action="store_true", help="print the build's events")
    add(
        "--use_lora_plugin",
        nargs="?",
        const="auto",
        choices=("float16", "float32", "bfloat16", "auto"),
        help="enable LoRA",
    )
    add("--max_lora_rank", type=int, default=64, metavar="N")
    add("--lora_target_modules", nargs="+", metavar="MODULE", help="such as attn_qkv; all by default")
    return parser


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    flags = parser.parse_args(argv)
    pp = flags.pipeline_parallelism_size
    tp = flags.tensor_parallelism_size
    tp = max(1, (flags.num_gpus or 1) // max(1, pp)) if tp is None else tp
    if flags.num_gpus is not None and flags.num_gpus != tp * pp:
        parser.error(f"--num_gpus is {flags.num_gpus}, but {tp} tensor and {pp} pipeline ranks need {tp * pp}")
    if flags.debug_mode:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("enginehouse").setLevel(logging.INFO)
    exporter = TensorRTLLM(flags.model_repository, load_model=False)
    try:
        exporter.export(
            flags.nemo_checkpoint,
            flags.model_type,
            tensor_parallelism_size=tp,
            pipeline_parallelism_size=pp,
            dtype=flags.dtype,
            paged_kv_cache=not flags.no_paged_kv_cache,
            remove_input_padding=not flags.disable_remove_input_padding,
            use_lora_plugin=flags.use_lora_plugin,
            max_lora_rank=flags.max_lora_rank,
            lora_target_modules=flags.lora_target_modules,
            load_model=False,
            **{name: getattr(flags, name) for name, _ in _LIMITS.values() if getattr(flags, name) is not None},
        )
    finally:
        exporter.unload_engine()
    print(f"Exported to {flags.model_repository}.")
    return 0

"""`export`, with the flags of NeMo's export script."""

import logging
from contextlib import closing
from typing import Any

from enginehouse.cli.building import describe
from enginehouse.cli.flags import Arguments, Parser
from enginehouse.cli.output import answer, note, note_unapplied
from enginehouse.cli.progress import Stages
from enginehouse.errors import invalid
from enginehouse.nemo.exporter import MODEL_TYPES, TensorRTLLM
from enginehouse.nemo.repository import MODEL, Repository

_LIMITS = {
    "max_input_len": ("-mil", "the longest prompt, in tokens (default: the model's)"),
    "max_output_len": ("-mol", "the longest output, in tokens (default: the model's)"),
    "max_batch_size": ("-mbs", "the most requests in one step (default 8)"),
    "max_num_tokens": ("-mnt", "the most tokens in one step"),
    "opt_num_tokens": ("-ont", "the number of tokens that an engine is tuned for"),
    "max_prompt_embedding_table_size": ("-mpet", "the most rows in a prompt table"),
}
# None of these changes a result.
_NOT_APPLIED = {
    "no_paged_kv_cache": ("-npkc", "the cache is always paged"),
    "disable_remove_input_padding": ("-drip", "input is never padded"),
    "multi_block_mode": ("-mbm", "it is chosen when a model is loaded"),
}
_DTYPES = ("bfloat16", "float16", "float32")


def export(parser: Parser) -> None:
    parser.handle(_export, connects=False)
    parser.usage = "%(prog)s -nc CHECKPOINT -mr FOLDER [options]"
    add = parser.add_argument
    add("-nc", "--nemo_checkpoint", required=True, metavar="PATH", help="a .nemo file, a NeMo 2 folder or a qnemo one")
    add("-mr", "--model_repository", required=True, metavar="FOLDER", help="the folder to export to")
    add("-mt", "--model_type", choices=MODEL_TYPES, help="inferred by default")
    add("-ng", "--num_gpus", type=int, metavar="N", help="ranks in all; tensor parallel unless -pps is given")
    add("-tps", "--tensor_parallelism_size", type=int, metavar="N", help="tensor parallel ranks")
    add("-pps", "--pipeline_parallelism_size", type=int, default=1, metavar="N", help="pipeline parallel ranks")
    add("-dt", "--dtype", choices=(*_DTYPES, "fp8", "int8"), default="bfloat16", help="the last two quantize")
    for name, (flag, meaning) in _LIMITS.items():
        add(flag, f"--{name}", type=int, metavar="N", help=meaning)
    for name, (flag, why) in _NOT_APPLIED.items():
        add(flag, f"--{name}", action="store_true", help=f"not applied: {why}")
    add("-dm", "--debug_mode", action="store_true", help="print the build's events in place of progress bars")
    add("--use_lora_plugin", nargs="?", const="auto", choices=(*_DTYPES, "auto"), help="enable LoRA")
    add("--max_lora_rank", type=int, metavar="N", help="with LoRA, the highest rank (default 64)")
    add("--lora_target_modules", nargs="+", metavar="MODULE", help="with LoRA, such as attn_qkv (default: all)")


def _export(arguments: Arguments) -> None:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    passed = (*_LIMITS, "model_type", "dtype", "use_lora_plugin", "max_lora_rank", "lora_target_modules")
    options: dict[str, Any] = {name: given[name] for name in passed if name in given} | _ranks(arguments)
    unapplied = {name: why for name, (_, why) in _NOT_APPLIED.items() if given[name]}
    if not arguments.use_lora_plugin:
        unapplied |= {name: "it needs --use_lora_plugin" for name in options if "lora" in name}
    note_unapplied(unapplied)
    with closing(Repository.of(arguments.model_repository)) as repository, Stages() as stages:
        if arguments.debug_mode:
            logging.basicConfig(format="%(message)s")
            logging.getLogger("enginehouse").setLevel(logging.INFO)
        else:
            repository.on_event = stages.event
            stages.show("start")
        exporter = TensorRTLLM(arguments.model_repository, load_model=False)
        exporter.export(arguments.nemo_checkpoint, load_model=False, **options)
        artifact = repository.client.get_artifact(MODEL)
    note(f"Built {describe(artifact)}")
    answer(arguments, artifact, f"Exported to {arguments.model_repository}")


def _ranks(arguments: Arguments) -> dict[str, int]:
    total, tp, pp = arguments.num_gpus, arguments.tensor_parallelism_size, arguments.pipeline_parallelism_size
    tp = max(1, (total or 1) // max(1, pp)) if tp is None else tp
    if total is not None and total != tp * pp:
        message = f"--num_gpus is {total}, but {tp} tensor and {pp} pipeline ranks need {tp * pp}."
        raise invalid("INVALID_OPTION", message)
    return {"tensor_parallelism_size": tp, "pipeline_parallelism_size": pp}

"""The `enginehouse` command. Only the chosen command's module is imported, so that help is instant."""

import argparse
import importlib
import os
import signal
import sys
from typing import NoReturn

# Each is a module here, the function in it that declares the command's arguments, and a summary.
COMMANDS = {
    "run": ("generating", "run", "build a model, load it and talk to it; needs no set-up"),
    "serve": ("serve", "serve", "build a model, load it, and serve it over gRPC and HTTP"),
    "up": ("servers", "up", "start a builder and a runtime"),
    "build": ("building", "build", "turn a checkpoint into a verified artifact"),
    "builds": ("building", "builds", "list, show, watch or cancel builds"),
    "artifacts": ("artifacts", "artifacts", "list, show, tag, label, pull or delete artifacts; collect garbage"),
    "load": ("serving", "load", "serve an artifact, or swap a served model's"),
    "update": ("serving", "update", "change some of a served model's load options or labels"),
    "rollout": ("rollout", "rollout", "promote or cancel a canary, wait for the replicas, or list versions"),
    "rollback": ("serving", "rollback", "go back to the artifact that a swap replaced"),
    "sleep": ("serving", "sleep", "have a model give back its device's memory until it is needed"),
    "wake": ("serving", "wake", "wake a sleeping model"),
    "unload": ("serving", "unload", "stop serving a model"),
    "models": ("serving", "models", "list the served models, or show one"),
    "lora": ("serving", "lora", "put, list, show, roll back or delete LoRA adapters"),
    "prompt-table": ("serving", "prompt_table", "put, list, show, roll back or delete prompt tables"),
    "generate": ("generating", "generate", "continue a prompt, or a file of prompts"),
    "chat": ("generating", "chat", "talk to a served model"),
    "embed": ("embedding", "embed", "turn texts into embeddings; needs no set-up"),
    "bench": ("benchmark", "bench", "measure throughput and latency through gRPC"),
    "export": ("exporting", "export", "build a NeMo checkpoint into a folder, with the flags of NeMo's export script"),
}
# These read their own arguments. Each is a module that replaces this process, and a summary.
PROGRAMS = {
    "builder": ("builder_service", "run the builder service"),
    "worker": ("builder_service.worker", "run a build worker for a builder's queue"),
    "runtime": ("runtime_service", "run the runtime service"),
    "verify": ("builder_service.verify", "compare an artifact with transformers on this machine"),
    "doctor": ("model_executors.doctor", "check this machine's GPU and TensorRT-LLM"),
}


def main() -> NoReturn:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # every failure reaches the user as a message anyway
    name, arguments = _choose(sys.argv[1:])
    from enginehouse.cli.output import report_failure
    from enginehouse.errors import Error

    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:  # nohup must keep working
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        status = _dispatch(name, arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        status = 128 + signal.SIGINT
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except (Error, OSError) as error:
        report_failure(error, as_json="--json" in arguments)
        status = 1
    sys.exit(status)


def command_parser(name: str) -> argparse.ArgumentParser:
    from enginehouse.cli.flags import Parser

    module, function, summary = COMMANDS[name]
    parser = Parser(prog=f"enginehouse {name}", description=f"{summary[0].upper()}{summary[1:]}.")
    getattr(importlib.import_module(f"enginehouse.cli.{module}"), function)(parser)
    return parser


def _choose(argv: list[str]) -> tuple[str, list[str]]:
    summaries = {name: entry[-1] for name, entry in {**COMMANDS, **PROGRAMS}.items()}
    if argv[:1] == ["help"]:
        argv = [*argv[1:], "--help"]
    if argv and argv[0] in summaries:
        return argv[0], argv[1:]
    parser = argparse.ArgumentParser(
        prog="enginehouse",
        usage="enginehouse COMMAND [ARGUMENTS]",
        description="Build checkpoints into verified artifacts, and serve them over gRPC.\n\ncommands:\n"
        + "\n".join(f"  {name:14}{summary}" for name, summary in summaries.items()),
        epilog='Try: enginehouse run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"',
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    known, unknown = parser.parse_known_args(argv[:1])
    if unknown and unknown[0].startswith("-"):
        parser.error(f"Name the command first, and put `{unknown[0]}` after it.")
    if unknown:
        from difflib import get_close_matches

        nearest = get_close_matches(unknown[0], summaries, n=1)
        advice = f"Did you mean `{nearest[0]}`?" if nearest else "See `enginehouse --help`."
        parser.error(f"There is no command `{unknown[0]}`. {advice}")
    print(_version() if known.version else parser.format_help().rstrip())
    sys.exit()


def _version() -> str:
    from importlib.metadata import distributions

    found = [entry for name in ("enginehouse", "enginehouse-client") for entry in distributions(name=name)]
    return f"{found[0].name} {found[0].version}" if found else "enginehouse (not installed)"


def _dispatch(name: str, arguments: list[str]) -> int:
    if name in PROGRAMS:
        from enginehouse.interpreter import module_command
        from enginehouse.launch import server_environment

        environment = server_environment()
        os.execve(sys.executable, [*module_command(PROGRAMS[name][0], environment), *arguments], environment)
    parsed = command_parser(name).parse_args(arguments)
    return int(parsed.handler(parsed) or 0)

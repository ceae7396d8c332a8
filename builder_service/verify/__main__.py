"""`enginehouse verify`: compares a published artifact with transformers, on the machine that will serve it."""

import argparse
import sys
from typing import NoReturn

import msgspec

from service_core.errors import ServiceError
from service_core.failure import Failure
from service_core.logs import start_logging
from service_core.settings import Settings, read_settings

_PROGRAM = "enginehouse verify"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=_PROGRAM,
        description="Compare an artifact with its source model under transformers, on this machine.",
        epilog="The artifact is read from the store that --home or --store names, as for the servers.",
        allow_abbrev=False,
    )
    parser.add_argument("artifact", help="name, name:tag or name@sha256:...")
    parser.add_argument("--prompt", action="append", default=[], help="A prompt; repeat it for more.")
    parser.add_argument("--max-tokens", type=int, default=16, help="Tokens to generate for each prompt.")
    parser.add_argument("--source", help="Where the source model is now, if not where it was built from.")
    parser.add_argument("--merge-lora", help="Where the adapter is, if the build merged one.")
    parser.add_argument("--backend", choices=("auto", "native", "trtllm"), default="auto")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    for flag in ("--home", "--store"):
        parser.add_argument(flag, help=argparse.SUPPRESS)
    return parser


def main() -> NoReturn:
    arguments = vars(_parser().parse_args())
    places = [f"--{name}={value}" for name in ("home", "store") if (value := arguments.pop(name))]
    settings, as_json = read_settings(Settings, _PROGRAM, places), arguments.pop("json")
    start_logging("warning")
    # Importing torch takes seconds, which `--help` and a wrong flag need not wait for.
    from builder_service.verify.published import Question, check_published

    try:
        report = check_published(settings, Question(**arguments))
    except ServiceError as error:
        if as_json:
            print(msgspec.json.encode({"error": Failure.of(error)}).decode())
        sys.exit(f"error: {error}")
    print(msgspec.json.encode(report).decode() if as_json else report)
    sys.exit(0 if report.passed else 1)


if __name__ == "__main__":
    main()

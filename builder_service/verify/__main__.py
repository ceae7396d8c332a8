"""`enginehouse verify`: compares a published artifact with transformers, on the machine that will serve it."""

import argparse
import gc
import sys
from typing import NoReturn

import msgspec

from model_executors import BACKENDS
from service_core.errors import ServiceError
from service_core.failure import Failure
from service_core.logs import start_logging
from service_core.processes.gc_tuning import relax_garbage_collection
from service_core.settings import Settings, read_settings

_PROGRAM = "enginehouse verify"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=_PROGRAM,
        description="Compare an artifact with its source model under transformers, on this machine.",
        allow_abbrev=False,
    )
    parser.add_argument("artifact", help="name, name:tag or name@sha256:...")
    parser.add_argument("--prompt", action="append", default=[], help="A prompt; repeat it for more.")
    parser.add_argument("--max-tokens", type=int, default=16, help="Tokens to generate for each prompt.")
    parser.add_argument("--source", help="Where the source model is now, if not where it was built from.")
    parser.add_argument("--merge-lora", help="Where the adapter is, if the build merged one.")
    parser.add_argument("--backend", choices=("auto", *BACKENDS), default="auto")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--home", help="The builder's state folder, whose store holds the artifact.")
    parser.add_argument("--store", help="The store, a folder or an s3:// prefix, if it is not in HOME.")
    return parser


def _say(step: str) -> None:
    print(step, file=sys.stderr, flush=True)


def main() -> NoReturn:
    arguments = vars(_parser().parse_args())
    places = [f"--{name}={value}" for name in ("home", "store") if (value := arguments.pop(name))]
    settings, as_json = read_settings(Settings, _PROGRAM, places), arguments.pop("json")
    start_logging("warning")
    try:
        store = settings.open_store()
        artifact = store.artifacts.get(arguments.pop("artifact"))
        _say(f"Verifying {artifact.reference}")
        # Importing torch takes seconds, which a wrong flag or name need not wait for.
        relax_garbage_collection()
        from builder_service.verify.published import Question, check_published

        gc.freeze()
        report = check_published(store, settings.home, artifact, Question(**arguments), _say)
    except ServiceError as error:
        if as_json:
            print(msgspec.json.encode({"error": Failure.of(error)}).decode())
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(msgspec.json.encode(report).decode() if as_json else report)
    sys.exit(0 if report.passed else 1)


if __name__ == "__main__":
    main()
